"""Check, on a few rows, that an export scores as the trained model did."""

import warnings
from typing import Any

import numpy as np

from ..inference.ranker import Ranker

# Of the scores' size. Merging adapters, or folding a head, rounds differently.
_TOLERANCE = 2e-3


def check_weights(trained: Any, exported: Any) -> None:
    """Both are outputs for the same tensors."""
    if not _agree(trained, exported):
        raise ValueError(
            f"The export would not score as the trained model does: they differ by {_gap(trained, exported):.3g} on "
            "the same tensors. The model has parts that a plain checkpoint does not keep, such as changed layers."
        )


def check_preprocessing(trained: Any, ranker: Ranker, raw_rows: Any) -> None:
    """`trained` are the cut scores that the trainer gives `raw_rows`, which are None if it had only tensors."""
    advice = "Pass the image processor or tokenizer that matches as processing_class, or train on the raw inputs."
    if raw_rows is None:
        problem = (
            "The rows hold no raw image or text, so the ranker's preprocessing cannot be checked against training's."
        )
    elif not _agree(trained, served := ranker.score(raw_rows, progress=False)):
        problem = (
            f"The ranker's preprocessing is not that of training: scores differ by up to {_gap(trained, served):.3g}."
        )
    else:
        return
    warnings.warn(f"{problem} Its thresholds will hold, but it may rank worse. {advice}", stacklevel=4)


def _gap(first: Any, second: Any) -> float:
    return float(np.abs(np.asarray(first) - np.asarray(second)).max())


def _agree(first: Any, second: Any) -> bool:
    return _gap(first, second) <= _TOLERANCE * max(np.abs(np.asarray(first)).max(), 0.1)
