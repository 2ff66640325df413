"""Check, on a few rows, that an export scores as the trained model did."""

import warnings
from typing import Any

import numpy as np

from ..ranker.ranker import Ranker

# Of the scores' size. Merging adapters, or folding a head, rounds differently.
_TOLERANCE = 2e-3
# A difference that is this small beside the scores' spread, as from another interpolation, hardly changes their order.
_MOST_SHARE_OF_SPREAD = 0.2


def check_weights(trained: Any, exported: Any) -> None:
    """Both are outputs for the same tensors."""
    if not _agree(trained, exported):
        raise ValueError(
            f"The export would not score as the trained model does: they differ by {_gap(trained, exported):.3g} on "
            "the same tensors. The model has parts that a plain checkpoint does not keep, such as changed layers."
        )


def check_preprocessing(trained: Any, ranker: Ranker, raw_rows: Any, *, is_named: bool) -> None:
    """Stop unless the ranker reads inputs as training did.

    Args:
        trained: The cut scores that the trainer gives `raw_rows`.
        raw_rows: None if the rows are only tensors, or are transformed at random.
        is_named: The user passed the processor, and so vouches for what cannot be compared.
    """
    advice = "Pass the image processor or tokenizer that matches as processing_class, or train on the raw inputs."
    if raw_rows is None:
        if not is_named and ranker.scorer.modality == "image":  # token ids can only be the model's own
            raise ValueError(
                "The rows are tensors or are transformed at random, so the ranker's preprocessing cannot be checked "
                f"against training's. {advice}"
            )
        return
    served = ranker.score(raw_rows, progress=False)
    if not _agree(trained, served):
        problem = (
            f"The ranker's preprocessing is not that of training: scores differ by up to {_gap(trained, served):.3g}."
        )
        if np.abs(np.asarray(trained) - served).mean() > _MOST_SHARE_OF_SPREAD * np.asarray(trained).std(axis=0).mean():
            raise ValueError(f"{problem} {advice}")
        warnings.warn(f"{problem} That is little beside their spread, and the thresholds will hold.", stacklevel=4)


def _gap(first: Any, second: Any) -> float:
    return float(np.abs(np.asarray(first) - np.asarray(second)).max())


def _agree(first: Any, second: Any) -> bool:
    return _gap(first, second) <= _TOLERANCE * max(np.abs(np.asarray(first)).max(), 0.1)
