"""Thresholds whose true false positive rate stays within a budget (Tong, Feng and Li, 2018)."""

import bisect
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from .inputs import check_inputs, check_rate, check_scores, check_subjects
from .operating_point import FewNegativesWarning, false_positive_budget, kth_largest

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Calibration:
    """The result of `calibrate`. Arrays have one entry per cut.

    Attributes:
        fpr: The requested false positive rate.
        confidence: The probability that every cut keeps its `certified_fpr`; None for empirical thresholds.
        thresholds: A row is flagged when it scores strictly more. Infinite at a cut without negatives.
        certified: Whether the cut is certified at `fpr`.
        certified_fpr: The rate that the threshold keeps: `fpr`, or a higher one where it is not certified.
            NaN for empirical thresholds.
        negatives: The number of independent negatives (subjects, where they were given).
        negatives_needed: The number that a cut needs to be certified; None for empirical thresholds.
    """

    fpr: float
    confidence: float | None
    thresholds: np.ndarray
    certified: np.ndarray
    certified_fpr: np.ndarray
    negatives: np.ndarray
    negatives_needed: int | None

    def flags(self, y_score: Any) -> np.ndarray:
        """Whether each row passes each cut, shape (N, cuts)."""
        scores = check_scores(y_score)
        if scores.shape[1] not in (1, len(self.thresholds)):
            raise ValueError(f"y_score has {scores.shape[1]} columns, but there are {len(self.thresholds)} cuts.")
        return scores > self.thresholds

    def grades(self, y_score: Any) -> np.ndarray:
        """The number of cuts passed before the first that is not.

        A grade above k then implies the flag at cut k, so grades keep each cut's guarantee.
        """
        return np.logical_and.accumulate(self.flags(y_score), axis=1).sum(axis=1)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: an infinite threshold and an unknown rate become null."""
        return {
            "format_version": FORMAT_VERSION,
            "fpr": self.fpr,
            "confidence": self.confidence,
            "thresholds": [None if math.isinf(value) else value for value in self.thresholds.tolist()],
            "certified": self.certified.tolist(),
            "certified_fpr": [None if math.isnan(value) else value for value in self.certified_fpr.tolist()],
            "negatives": self.negatives.tolist(),
            "negatives_needed": self.negatives_needed,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Calibration":
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"These thresholds have format version {stored['format_version']}, and this hf-cbamr reads up to "
                f"{FORMAT_VERSION}. Upgrade hf-cbamr."
            )
        return cls(
            fpr=stored["fpr"],
            confidence=stored["confidence"],
            thresholds=np.array([math.inf if value is None else value for value in stored["thresholds"]], dtype=float),
            certified=np.array(stored["certified"], dtype=bool),
            certified_fpr=np.array(stored["certified_fpr"], dtype=float),
            negatives=np.array(stored["negatives"], dtype=np.int64),
            negatives_needed=stored["negatives_needed"],
        )


def negatives_needed(fpr: float, confidence: float, num_cuts: int) -> int:
    """The fewest independent negatives with which a cut can be certified."""
    return math.ceil(math.log((1 - confidence) / num_cuts) / math.log1p(-fpr))


def _certified_budget(fpr: float, num_negatives: int, risk: float) -> int:
    """The largest count c with BinomialCDF(c; n, fpr) <= risk, for an n at which there is one."""
    from scipy.special import bdtr  # not at the top: SciPy would treble the metric's import time

    return bisect.bisect_right(range(1, num_negatives), risk, key=lambda count: bdtr(count, num_negatives, fpr))


def highest_per_subject(scores: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    present, index = np.unique(subjects, return_inverse=True)
    highest = np.full(len(present), -np.inf)
    np.maximum.at(highest, index, scores)
    return highest


def calibrate(
    y_true: Any,
    y_score: Any,
    fpr: float = 0.01,
    confidence: float | None = 0.95,
    subjects: Any = None,
    *,
    num_classes: int | None = None,
) -> Calibration:
    """A threshold per cut, such that with probability `confidence` no cut's true FPR exceeds `fpr`.

    The rows must come from the population to be scored, and must not have trained or chosen the model.
    A cut with too few negatives gets its highest negative as threshold, is marked not certified, and warns.

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: One shared score, shape (N,), or a score per cut, shape (N, M - 1).
        fpr: The false positive rate to keep.
        confidence: Holds for all cuts at once. None gives empirical thresholds, which promise nothing.
        subjects: An id per row. A subject counts once, by its highest-scoring negative, and the rate is then the
            share of subjects with any false positive.
        num_classes: M, for when a shared score is given and the highest classes are absent.
    """
    fpr = check_rate(fpr, "fpr")
    labels, scores = check_inputs(y_true, y_score, num_classes)
    if infinite := np.count_nonzero(np.isinf(scores).any(axis=1)):
        raise ValueError(f"y_score is infinite in {infinite} row(s), and a threshold must be finite. Clip the scores.")
    subjects = check_subjects(subjects, len(labels))
    negatives = [highest_per_subject(s[labels <= cut], subjects[labels <= cut]) for cut, s in enumerate(scores.T)]
    counts = np.array([len(cut) for cut in negatives])

    if confidence is None:
        needed, certified, certified_fpr = None, np.zeros(len(counts), dtype=bool), np.full(len(counts), np.nan)
        budgets = [false_positive_budget(fpr, count) for count in counts.tolist()]
    else:
        confidence = check_rate(confidence, "confidence")
        risk = (1 - confidence) / len(counts)
        needed = negatives_needed(fpr, confidence, len(counts))
        certified = counts >= needed
        budgets = [_certified_budget(fpr, count, risk) if count >= needed else 0 for count in counts.tolist()]
        with np.errstate(divide="ignore"):
            certified_fpr = np.where(certified, fpr, 1 - risk ** (1 / counts))
        if not certified.all():
            warnings.warn(
                f"Cut(s) {np.flatnonzero(~certified).tolist()} are not certified: they have "
                f"{counts[~certified].tolist()} independent negatives, and FPR {fpr:g} at confidence {confidence:g} "
                f"needs {needed}. They keep FPR {certified_fpr[~certified].round(4).tolist()} instead. Calibrate on "
                "more negatives or at a higher rate.",
                FewNegativesWarning,
                stacklevel=2,
            )

    thresholds = [kth_largest(cut, c + 1) if len(cut) else np.inf for cut, c in zip(negatives, budgets, strict=True)]
    return Calibration(fpr, confidence, np.array(thresholds), certified, certified_fpr, counts, needed)
