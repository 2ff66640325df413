"""Bring a record of seen rows of an earlier format up to date."""

from typing import Any

import numpy as np

from ..data.splits import RECORDED_SPLITS
from .names import LearntNames
from .sketch_hashes import NUM_HASHES


def migrate_record(stored: dict[str, Any], version: int) -> tuple[dict[str, Any], np.ndarray]:
    """A file's arrays with those that its format lacks, and whether each row lacks the mark of a later calibration."""
    is_unmarked = np.zeros(len(stored["splits"]), dtype=bool)
    if version < 2:  # which holds the sketches themselves
        stored = stored | {
            "hashes": np.empty((0, NUM_HASHES), dtype=np.uint64),
            "scales": np.empty(0, dtype=np.uint8),
            "places": np.empty((0, 2)),
            "is_lost": False,
        }
    if version < 3:
        stored = LearntNames().to_arrays() | stored
        # A run's own calibration rows come before its test rows, and later ones were put at the end.
        is_calibration = stored["splits"] == RECORDED_SPLITS.index("calibration")
        is_unmarked = np.logical_and.accumulate(is_calibration[::-1])[::-1]
    return stored, is_unmarked
