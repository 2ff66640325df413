"""A baseline for nested grading: every cut spends its allowance first on what the higher cuts find."""

from dataclasses import replace

import numpy as np

from hf_cbamr import calibrate
from hf_cbamr.metrics import Calibration
from hf_cbamr.metrics.auc import binary_auc
from hf_cbamr.metrics.risk import share_by_need

LEAST_AUC = 0.6
ROUNDING = 4 * np.finfo(float).eps


def borrow_first(labels: np.ndarray, scores: np.ndarray, fpr: float, subjects: np.ndarray) -> Calibration:
    """It has one order per cut: the rows above a higher cut's bound, by their excess, and then its own score."""
    cuts = scores.shape[1]
    _, subjects = np.unique(subjects, return_inverse=True)
    chained = calibrate(
        labels, scores, fpr, subjects=subjects, num_classes=cuts + 1, grading="chained", allow_uncertified=True
    )
    allowed = share_by_need(chained.negatives, np.full(cuts, fpr), 0.05).errors
    thresholds = chained.thresholds.copy()
    borrowed = np.full((cuts, cuts), np.inf)

    def by_subject(values: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Each subject's highest value, in descending order."""
        order = np.flatnonzero(among)[np.argsort(-values[among], kind="stable")]
        _, first_of_subject = np.unique(subjects[order], return_index=True)
        return values[order[np.sort(first_of_subject)]]

    for cut in np.flatnonzero(chained.negatives):
        is_negative = labels <= cut
        is_free = ~np.isin(subjects, subjects[is_negative])
        for higher in range(cut + 1, cuts):
            column = scores[:, higher]
            is_between = is_free & (labels <= higher)
            is_above = is_free & (labels > higher)
            if is_above.any() and not binary_auc(column[is_between], column[is_above]) < LEAST_AUC:
                between = by_subject(column, is_between)
                has_enough = allowed[higher] < len(between)
                borrowed[cut, higher] = between[allowed[higher]] if has_enough else column[is_free].min()
        excess = (scores - borrowed[cut]).max(axis=1)
        borrowing = by_subject(excess, is_negative & (excess > 0))
        if len(borrowing) > allowed[cut]:  # What is borrowed alone spends the allowance, so its bounds rise.
            rise = borrowing[allowed[cut]]
            thresholds[cut] = np.inf
            borrowed[cut] = borrowed[cut] + rise + ROUNDING * (np.abs(borrowed[cut]) + rise)
        else:
            borrowed_first = np.where(excess > 0, np.inf, scores[:, cut])
            thresholds[cut] = by_subject(borrowed_first, is_negative)[allowed[cut]]
    return replace(chained, thresholds=thresholds, borrowed=borrowed, grading="nested")
