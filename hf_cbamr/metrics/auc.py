"""Areas under ROC curves."""

from typing import Any, Literal

import numpy as np

from .inputs import check_cut_weights, check_inputs, check_rate
from .operating_point import mean_over_cuts, warn_of_undefined_cuts

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def binary_auc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """P(positive > negative) + P(tie) / 2; NaN when a side is empty."""
    if len(negatives) == 0 or len(positives) == 0:
        return float("nan")
    ordered, sought = np.sort(negatives), np.sort(positives)  # a search in order is several times faster
    doubled_wins = sum(np.searchsorted(ordered, sought, side).sum() for side in _SIDES)
    return float(doubled_wins / (2 * len(negatives) * len(positives)))


def roc_points(negatives: np.ndarray, positives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (FPR, TPR) of every distinct threshold, from (0, 0) to (1, 1)."""
    thresholds = np.unique(np.concatenate([negatives, positives]))[::-1]

    def share_above(scores: np.ndarray) -> np.ndarray:
        return np.append(1 - np.searchsorted(np.sort(scores), thresholds, "right") / len(scores), 1.0)

    return share_above(negatives), share_above(positives)


def multipartite_auc(y_true: Any, y_score: Any, *, num_classes: int | None = None) -> float:
    """The mean AUC over all pairs of classes that are present.

    With a score per cut, a pair's AUC is the mean over the cuts that lie between its two classes.
    """
    labels, scores = check_inputs(y_true, y_score, num_classes)
    present = np.unique(labels)
    if len(present) < 2:
        warn_of_undefined_cuts(np.ones(scores.shape[1], dtype=bool))
        return float("nan")

    total = 0.0
    if (scores == scores[:, :1]).all():  # A pair's AUC is then the same at every cut.
        for low in present[:-1]:
            ordered, classes = np.sort(scores[labels == low, 0]), labels[labels > low]
            wins = sum(np.searchsorted(ordered, scores[labels > low, 0], side) for side in _SIDES)
            above = present[present > low]
            total += np.sum(np.bincount(classes, wins)[above] / (2 * len(ordered) * np.bincount(classes)[above]))
        return float(total / (len(present) * (len(present) - 1) / 2))
    for cut in range(present[0], present[-1]):
        column, is_positive = scores[:, cut], labels > cut
        order = np.flatnonzero(is_positive)[np.argsort(column[is_positive])]
        positives, classes = column[order], labels[order]
        above = present[present > cut]
        sizes = np.bincount(classes)[above]
        for low in present[present <= cut]:
            ordered = np.sort(column[labels == low])
            wins = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
            total += np.sum(np.bincount(classes, wins)[above] / (2 * len(ordered) * sizes * (above - low)))
    return float(total / (len(present) * (len(present) - 1) / 2))


def _area_up_to(negatives: np.ndarray, positives: np.ndarray, max_fpr: float) -> float:
    if len(negatives) == 0 or len(positives) == 0:
        return float("nan")
    fpr, tpr = roc_points(negatives, positives)
    stop = np.searchsorted(fpr, max_fpr, "right")
    last = np.interp(max_fpr, fpr[stop - 1 : stop + 1], tpr[stop - 1 : stop + 1])
    return float(np.trapezoid(np.append(tpr[:stop], last), np.append(fpr[:stop], max_fpr)))


def partial_auc(
    y_true: Any,
    y_score: Any,
    max_fpr: float,
    *,
    standardized: bool = False,
    cut_weights: Any = None,
    num_classes: int | None = None,
) -> float:
    """The area under the ROC curve from FPR 0 to `max_fpr`, averaged over the cuts.

    With `standardized`, McClish's correction maps chance to 0.5 and a perfect score to 1, as in scikit-learn.
    """
    max_fpr = check_rate(max_fpr, "max_fpr")
    labels, scores = check_inputs(y_true, y_score, num_classes)
    weights = check_cut_weights(cut_weights, scores.shape[1])
    areas = np.array([_area_up_to(s[labels <= cut], s[labels > cut], max_fpr) for cut, s in enumerate(scores.T)])
    warn_of_undefined_cuts(np.isnan(areas))
    area, chance = float(mean_over_cuts(areas, weights)), max_fpr**2 / 2
    return (1 + (area - chance) / (max_fpr - chance)) / 2 if standardized else area
