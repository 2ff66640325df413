"""Flat metric dictionaries, as the Trainer logs them and `results.json` stores them."""

from collections.abc import Iterable
from typing import Any

from .auc import multipartite_auc
from .inputs import check_labels, check_scores
from .operating_point import tpr_at_fpr
from .read_outs import cut_scores

PAPER_FPRS = (0.003, 0.01, 0.03)


def tpr_key(fpr: float) -> str:
    return f"tpr@{fpr:g}"


def compute_metrics(prediction: Any, fprs: Iterable[float] = PAPER_FPRS) -> dict[str, float]:
    """For a `Trainer`: `tpr@0.003`, `tpr@0.01`, `tpr@0.03` and `auc`, from an output per class."""
    logits, labels = prediction[0], prediction[1]
    if (scores := getattr(prediction, "cut_scores", None)) is None:
        scores = check_scores(logits[0] if isinstance(logits, tuple) else logits)
        if check_labels(labels).max() < scores.shape[1]:  # With more classes than outputs, these are cuts already.
            scores = cut_scores(scores)
    return summarize(
        labels, scores, fprs, per_cut=False, num_classes=scores.shape[1] + 1 if scores.shape[1] > 1 else None
    )


def summarize(
    y_true: Any,
    y_score: Any,
    fprs: Iterable[float] = PAPER_FPRS,
    *,
    per_cut: bool = True,
    cut_weights: Any = None,
    num_classes: int | None = None,
) -> dict[str, float]:
    """`tpr@0.01` and, if `per_cut`, `tpr@0.01_cut_0`, ... for each rate; then `auc`."""
    summary = {}
    for fpr in fprs:
        point = tpr_at_fpr(y_true, y_score, fpr, cut_weights=cut_weights, num_classes=num_classes)
        summary[tpr_key(fpr)] = point.tpr
        if per_cut:
            summary |= {f"{tpr_key(fpr)}_cut_{cut}": float(tpr) for cut, tpr in enumerate(point.cut_tpr)}
    return summary | {"auc": multipartite_auc(y_true, y_score, num_classes=num_classes)}
