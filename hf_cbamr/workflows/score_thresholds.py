"""`hf-cbamr calibrate` on a table of anyone's scores."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.staging import REPORT_FILE, RESULTS_FILE, marker_in, write_json
from ..artifacts.writing import staged_files
from ..evidence.measure import measure
from ..evidence.page import write_report
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows
from ..metrics.budget import Budget
from ..metrics.calibration import Calibration
from ..metrics.read_outs import fit_guess_thresholds

CALIBRATION_FILE = "calibration.json"


def calibrate_scores(
    table: str | os.PathLike[str],
    rows: ScoredRows,
    budget: Budget,
    folder: Path,
    *,
    each: str | None,
    prevalence: float | Sequence[float] | None,
    reverse: bool,
    overwrite: bool,
) -> Results:
    if (folder / marker_in(folder)).exists():
        raise ValueError(f"{folder} holds a ranker and the evidence of its run. Choose another --output_dir.")
    with staged_files(folder, CALIBRATION_FILE, overwrite=overwrite) as staging:
        calibration = rows.calibrate(budget, each)
        if _were_float32(rows.cut_scores):
            calibration = _for_float32(calibration)
        options: dict[str, Any] = {"guess_thresholds": fit_guess_thresholds(rows.labels, rows.cut_scores)}
        results = measure(
            rows, calibration, shared_rows=len(rows.labels), prevalence=prevalence, reverse=reverse, **options
        )
        write_report(staging / REPORT_FILE, results, rows, title=Path(table).name)
        write_json(staging / RESULTS_FILE, results.to_dict())
        write_json(staging / CALIBRATION_FILE, calibration.to_dict())
    return replace(results, footer=f"Wrote the thresholds to {folder / CALIBRATION_FILE}, beside {REPORT_FILE}.")


def _were_float32(scores: np.ndarray) -> bool:
    """Whether the scores have no more digits than a float32 is written with."""
    sample = scores.ravel()[:: scores.size // 1000 + 1]
    with np.errstate(over="ignore"):
        return bool((sample.astype(np.float32).astype(str).astype(float) == sample).all())


def _for_float32(calibration: Calibration) -> Calibration:
    """A float32 that is written as 0.1 lies above 0.1, and would pass a threshold that it ties with."""

    def raised(thresholds: np.ndarray) -> np.ndarray:
        return np.maximum(thresholds, thresholds.astype(np.float32))

    return replace(
        calibration,
        thresholds=raised(calibration.thresholds),
        borrowed=None if calibration.borrowed is None else raised(calibration.borrowed),
        misses=calibration.misses and _for_float32(calibration.misses),
    )
