"""Verification as TPR at an FPR on pairs: measurement, intervals by identity, and thresholds that hold."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..evidence.guarantee import percent
from ..metrics import Calibration
from ..metrics.auc import binary_auc
from ..metrics.budget import DEFAULT_FPR, Budget, distinct_rates, if_short
from ..metrics.certification import TooFewRowsError, certifiable_budget
from ..metrics.constraints import sides_without_scores
from ..metrics.inputs import check_rate
from ..metrics.intervals import Interval, percentile_interval
from ..metrics.operating_point import FewNegativesWarning, false_positive_budget, kth_largest
from ..metrics.risk import negatives_needed
from ..metrics.thresholds import set_thresholds
from .items import Items, check_count
from .scoring import Block, PairScorer, Similarity

# Resamples see the negatives thinned to this many false positives, which places their FPR to about 1% of itself.
_RESAMPLED_FALSE_POSITIVES = 10_000
_TAIL_SIZE = 5 * _RESAMPLED_FALSE_POSITIVES


@dataclass(frozen=True)
class PairOperatingPoint:
    """The result of `evaluate_pairs`.

    Attributes:
        tpr: The share of same-identity pairs scoring strictly above the threshold.
        fpr: The requested false positive rate.
        observed_fpr: The share of negative pairs above the threshold; never above `fpr`.
        threshold: The lowest threshold that keeps `fpr` on these pairs. It promises nothing about new identities.
        auc: The area under the pairs' ROC curve.
        positives: The number of same-identity pairs.
        negatives: The number of different-identity pairs that were scored.
        interval: The bootstrap interval of `tpr` over identities; None without resamples.
    """

    tpr: float
    fpr: float
    observed_fpr: float
    threshold: float
    auc: float
    positives: int
    negatives: int
    interval: Interval | None


class _Highest:
    """Keeps at least the `count` highest scores of a stream, each with its entries of the other columns."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.floor = -np.inf
        self.added = 0
        self.parts: list[list[np.ndarray]] = []

    def add(self, scores: np.ndarray, *columns: np.ndarray) -> None:
        kept = np.flatnonzero(scores > self.floor)
        self.parts.append([column.flat[kept] for column in (scores, *columns)])
        self.added += len(kept)
        if self.added > self.count // 2:
            self.columns()

    def columns(self) -> list[np.ndarray]:
        columns = [np.concatenate(parts) for parts in zip(*self.parts, strict=True)]
        self.parts = []
        self.added = 0
        if len(columns[0]) >= self.count:
            self.floor = kth_largest(columns[0], self.count)
            kept = columns[0] >= self.floor
            columns = [column[kept] for column in columns]
        self.parts = [columns]
        return columns


def evaluate_pairs(
    embeddings: Any,
    identities: Any,
    fpr: float = 0.01,
    *,
    similarity: Similarity | None = None,
    num_negatives: int | None = None,
    num_tuples: int | None = None,
    confidence: float = 0.95,
    num_resamples: int = 1000,
    seed: int = 0,
) -> PairOperatingPoint:
    """`tpr_at_fpr` over all pairs of rows, without ever holding them all. Same-identity pairs are the positives.

    Args:
        embeddings: Shape (N, D). Lists, arrays and tensors work.
        identities: A name or number per row.
        fpr: The share of different-identity pairs that may be accepted.
        similarity: A symmetric function from two (n, D) arrays to n scores. The default is cosine.
        num_negatives: Score only this many negative pairs, drawn uniformly with replacement.
        num_tuples: Or score the pairs inside this many tuples of one random row per identity, which weights all
            pairs of identities equally.
        confidence: The level of the interval.
        num_resamples: Bootstrap resamples of whole identities; 0 skips the interval.
        seed: Seeds the sampled pairs and the resamples.
    """
    fpr = check_rate(fpr, "fpr")
    confidence = check_rate(confidence, "confidence")
    check_count(num_resamples, "num_resamples", 0)
    items = Items.group(embeddings, identities)
    rng = np.random.default_rng(seed)
    scorer = PairScorer(items, similarity)
    sizes = items.sizes
    if num_negatives is not None and num_tuples is not None:
        raise ValueError("num_negatives and num_tuples are two ways to sample negative pairs: pass only one.")
    if num_negatives is not None:
        count = check_count(num_negatives, "num_negatives")
        blocks = scorer.sampled_negatives(num_negatives, rng)
    elif num_tuples is not None:
        count = check_count(num_tuples, "num_tuples") * math.comb(len(sizes), 2)
        sizes = np.ones_like(sizes)
        blocks = scorer.tuple_negatives(num_tuples, rng)
    else:
        count = items.num_negatives
        blocks = scorer.all_negatives()

    budget = false_positive_budget(fpr, count)
    if budget == 0:
        warnings.warn(
            f"There are {count} negative pairs, fewer than the {math.ceil(1 / fpr)} that FPR {fpr:g} needs to allow "
            "one false positive. The TPR hangs on the single highest negative.",
            FewNegativesWarning,
            stacklevel=2,
        )
    by_identity = scorer.positives()
    positives = np.sort(np.concatenate(list(by_identity.values())))
    bootstrap = _IdentityBootstrap(sizes, min(1.0, _RESAMPLED_FALSE_POSITIVES / (budget + 1)), rng.spawn(1)[0])
    highest, auc = _Highest(budget + 1), 0.0
    for block in blocks:
        scores = block[0].ravel()
        highest.add(scores)
        # The cost of binary_auc grows with its second argument, so that one gets the shorter list.
        block_auc = binary_auc(scores, positives) if len(positives) < len(scores) else 1 - binary_auc(positives, scores)
        auc += block_auc * len(scores)
        if num_resamples:
            bootstrap.add(block)

    [top] = highest.columns()
    threshold = highest.floor
    tpr = float((positives > threshold).mean())
    interval = None
    if num_resamples:
        interval = percentile_interval(np.append(tpr, bootstrap.tprs(by_identity, fpr, num_resamples)), confidence)
    observed_fpr = int(np.count_nonzero(top > threshold)) / count
    return PairOperatingPoint(tpr, fpr, observed_fpr, threshold, auc / count, len(positives), count, interval)


class _IdentityBootstrap:
    """Resamples whole identities. One drawn w times brings its positives w times, and w w' times its negatives with
    one drawn w' times. Each resample sets its own threshold, for which the highest negatives are enough.
    """

    def __init__(self, sizes: np.ndarray, share: float, rng: np.random.Generator) -> None:
        self.sizes = sizes
        self.share = share
        self.rng = rng
        self.tail = _Highest(_TAIL_SIZE)
        self.seen = 0

    def add(self, block: Block) -> None:
        columns = list(block)
        if self.share < 1:
            drawn = self.rng.integers(block[0].size, size=self.rng.binomial(block[0].size, self.share))
            columns = [column.flat[drawn] for column in columns]
        self.tail.add(*columns)
        self.seen += columns[0].size

    def tprs(self, positives: dict[int, np.ndarray], fpr: float, num_resamples: int) -> np.ndarray:
        scores, first, second = self.tail.columns()
        order = np.argsort(-scores, kind="stable")[:_TAIL_SIZE]
        scores = scores[order]
        first = first[order]
        second = second[order]
        count = len(self.sizes)
        owners = np.array(list(positives))
        scale = self.seen / self._num_negatives(np.ones(count, dtype=np.int64))

        thresholds = np.full(num_resamples, np.nan)
        weights = np.zeros((len(owners), num_resamples), dtype=np.int32)
        for resample in range(num_resamples):
            draws = np.bincount(self.rng.integers(count, size=count), minlength=count)
            negatives = round(scale * self._num_negatives(draws))
            if negatives:
                budget = false_positive_budget(fpr, negatives)
                position = int(np.searchsorted(np.cumsum(draws[first] * draws[second]), budget, "right"))
                thresholds[resample] = scores[min(position, len(scores) - 1)]
                weights[:, resample] = draws[owners]

        flagged, total = np.zeros((2, num_resamples))
        for own, drawn in zip(positives.values(), weights, strict=True):
            flagged += drawn * (len(own) - np.searchsorted(own, thresholds, "right"))
            total += drawn * float(len(own))
        # A resample without positives or without negatives has no TPR.
        return np.divide(flagged, total, out=np.full(num_resamples, np.nan), where=total > 0)

    def _num_negatives(self, draws: np.ndarray) -> int:
        rows = draws * self.sizes
        return int(rows.sum() ** 2 - (rows**2).sum()) // 2


def calibrate_pairs(
    embeddings: Any,
    identities: Any,
    fpr: float = DEFAULT_FPR,
    confidence: float | None = 0.95,
    *,
    similarity: Similarity | None = None,
    seed: int = 0,
    allow_uncertified: bool = False,
) -> Calibration:
    """A threshold that, with probability `confidence`, accepts at most `fpr` of the pairs of two new identities.

    Pairs that share an identity are dependent, so each identity is used once: `calibrate` gets half as many negatives
    as there are identities. FPR 0.01 at confidence 0.95 needs 598 identities that did not train or choose the model.
    With fewer, the default rate rises to the lowest that they can keep. A rate that you name raises a ValueError,
    unless `allow_uncertified` accepts a threshold that is marked so.
    `confidence=None` gives the empirical threshold of all pairs, which promises nothing.
    """
    if confidence is None:
        point = evaluate_pairs(embeddings, identities, fpr, similarity=similarity, num_resamples=0)
        thresholds = np.array([point.threshold])
        negatives = np.array([point.negatives])
        return Calibration(point.fpr, None, thresholds, np.array([False]), np.array([np.nan]), negatives, None)

    items = Items.group(embeddings, identities, need_positives=False)
    scores = PairScorer(items, similarity).pairs(*items.disjoint_negatives(np.random.default_rng(seed)))
    budget = pair_budget(Budget(fpr, confidence, if_short=if_short(fpr, allow_uncertified)), len(scores))
    with warnings.catch_warnings(action="ignore", category=FewNegativesWarning):  # which speaks of cuts and rows
        calibration = set_thresholds(budget, np.zeros(len(scores)), scores)
    if not calibration.certified[0]:
        shortage = describe_shortage(len(scores), fpr, confidence)
        warnings.warn(f"The threshold is not certified. {shortage}", FewNegativesWarning, stacklevel=2)
    return calibration


def pair_budget(budget: Budget, num_pairs: int) -> Budget:
    """The budget that so many independent negative pairs will be held to. Raises if they cannot keep it."""
    sides = sides_without_scores(budget, np.zeros(num_pairs, dtype=int), 2, None, None)
    [wanted] = distinct_rates(budget.fpr)
    try:
        with warnings.catch_warnings(action="ignore", category=FewNegativesWarning):  # which speaks of cuts and rows
            possible = certifiable_budget(budget, sides)
    except TooFewRowsError as error:
        raise TooFewRowsError(describe_shortage(num_pairs, wanted, budget.confidence), error.rates) from None
    [rate] = distinct_rates(possible.fpr)
    if rate > wanted:
        warnings.warn(
            f"{describe_shortage(num_pairs, wanted, budget.confidence)} As no rate was named, the lowest that they can "
            f"certify is taken: {percent(rate)}.",
            FewNegativesWarning,
            stacklevel=3,
        )
    return possible


def describe_shortage(num_pairs: int, fpr: float, confidence: float | None) -> str:
    needed = 2 * negatives_needed(fpr, confidence or 0, 1)
    return (
        f"A certificate uses each identity once, so there are {num_pairs:,} independent pairs of two identities. "
        f"Certifying {percent(fpr)} needs {needed:,} identities that are new to the model."
    )
