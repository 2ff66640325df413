"""Error rates per group at fixed thresholds, with exact binomial bounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .inputs import check_inputs, check_rate, check_subjects, encode, to_numpy
from .intervals import Interval


@dataclass(frozen=True)
class GroupRate:
    """One group at one cut. `group` is None for the rows whose group is missing; a rate without rows is NaN."""

    group: Any
    cut: int
    negatives: int
    positives: int
    fpr: Interval
    tpr: Interval


def binomial_bounds(hits: int, trials: int, confidence: float = 0.95) -> Interval:
    """The rate and its two-sided Clopper-Pearson bounds."""
    from scipy.special import betaincinv  # not at the top: SciPy would treble the metric's import time

    tail = (1 - check_rate(confidence, "confidence")) / 2
    low = betaincinv(hits, trials - hits + 1, tail) if hits > 0 else 0.0
    high = betaincinv(hits + 1, trials - hits, 1 - tail) if hits < trials else 1.0
    return Interval(hits / trials if trials else float("nan"), float(low), float(high))


def group_rates(
    y_true: Any, y_score: Any, thresholds: Any, groups: Any, *, subjects: Any = None, confidence: float = 0.95
) -> list[GroupRate]:
    """The FPR and TPR of each group at each cut's threshold.

    Given `subjects`, a subject counts once on each side of a cut, as flagged if any of its rows there is.
    """
    thresholds = np.atleast_1d(to_numpy(thresholds, "thresholds"))
    labels, scores = check_inputs(y_true, y_score, len(thresholds) + 1)
    subjects = check_subjects(subjects, len(labels))
    codes, names = encode(groups, len(labels), "groups")
    # A unit is a subject within a group. The unknown group comes last.
    units, unit_of = np.unique(codes % (len(names) + 1) * len(labels) + subjects, return_inverse=True)

    def count(rows: np.ndarray) -> list[int]:
        """The subjects among these rows in each group."""
        present = units[np.flatnonzero(np.bincount(unit_of[rows]))]
        return np.bincount(present // len(labels), minlength=len(names) + 1).tolist()

    counts = [
        [(count(side & flagged), count(side)) for side in (labels <= cut, labels > cut)]
        for cut, flagged in enumerate((scores > thresholds).T)
    ]
    rates = []
    for code in sorted(set(codes.tolist()), key=lambda code: (code < 0, code)):
        for cut, sides in enumerate(counts):
            negatives, positives = (trials[code] for _, trials in sides)
            fpr, tpr = (binomial_bounds(hits[code], trials[code], confidence) for hits, trials in sides)
            rates.append(GroupRate(names[code] if code >= 0 else None, cut, negatives, positives, fpr, tpr))
    return rates
