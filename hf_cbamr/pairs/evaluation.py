"""Measure verification as the TPR at an FPR on pairs."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..metrics.auc import binary_auc
from ..metrics.inputs import check_rate
from ..metrics.intervals import Interval, percentile_interval
from ..metrics.operating_point import FewNegativesWarning, false_positive_budget
from .bootstrap import IdentityBootstrap
from .highest import HighestScores
from .items import Items, check_count
from .scoring import Block, PairScorer, Similarity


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


class _Negatives(NamedTuple):
    """The negative pairs to measure on. `sizes` is the number of rows with which each identity takes part."""

    blocks: Iterator[Block]
    num_pairs: int
    sizes: np.ndarray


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

    Returns:
        The `tpr` with its `interval`, the `threshold` and its `observed_fpr`, the `auc`, and the numbers of
        `positives` and `negatives`.

    Examples:
        >>> embeddings = [[1.0, 0.1], [1.0, -0.1], [0.1, 1.0], [-0.1, 1.0]]
        >>> point = evaluate_pairs(embeddings, ["ann", "ann", "bo", "bo"], fpr=0.25)
        >>> point.tpr, point.positives, point.negatives
        (1.0, 2, 4)
    """
    fpr = check_rate(fpr, "fpr")
    confidence = check_rate(confidence, "confidence")
    check_count(num_resamples, "num_resamples", 0)
    scorer = PairScorer(Items.group(embeddings, identities), similarity)
    rng = np.random.default_rng(seed)
    negatives = _choose_negatives(scorer, num_negatives, num_tuples, rng)
    allowed = false_positive_budget(fpr, negatives.num_pairs)
    if allowed == 0:
        warnings.warn(
            f"There are {negatives.num_pairs} negative pairs, fewer than the {math.ceil(1 / fpr)} that FPR {fpr:g} "
            "needs to allow one false positive. The TPR hangs on the single highest negative.",
            FewNegativesWarning,
            stacklevel=2,
        )
    positives_by_identity = scorer.positives()
    positives = np.sort(np.concatenate(list(positives_by_identity.values())))

    # One pass over the negatives serves the threshold, the AUC and the resamples.
    highest = HighestScores(allowed + 1)
    bootstrap = IdentityBootstrap(negatives.sizes, allowed, rng.spawn(1)[0])
    weighted_aucs = 0.0
    for block in negatives.blocks:
        scores = block.scores.ravel()
        highest.add(scores)
        weighted_aucs += _auc(scores, positives) * len(scores)
        if num_resamples:
            bootstrap.add(block)

    [highest_negatives] = highest.columns()
    threshold = highest.floor
    tpr = float((positives > threshold).mean())
    false_positives = int(np.count_nonzero(highest_negatives > threshold))
    interval = None
    if num_resamples:
        resampled_tprs = bootstrap.tprs(positives_by_identity, fpr, num_resamples)
        interval = percentile_interval(np.append(tpr, resampled_tprs), confidence)
    return PairOperatingPoint(
        tpr=tpr,
        fpr=fpr,
        observed_fpr=false_positives / negatives.num_pairs,
        threshold=threshold,
        auc=weighted_aucs / negatives.num_pairs,
        positives=len(positives),
        negatives=negatives.num_pairs,
        interval=interval,
    )


def _choose_negatives(
    scorer: PairScorer, num_negatives: int | None, num_tuples: int | None, rng: np.random.Generator
) -> _Negatives:
    sizes = scorer.items.sizes
    if num_negatives is not None and num_tuples is not None:
        raise ValueError("num_negatives and num_tuples are two ways to sample negative pairs: pass only one.")
    if num_negatives is not None:
        num_pairs = check_count(num_negatives, "num_negatives")
        return _Negatives(scorer.sampled_negatives(num_pairs, rng), num_pairs, sizes)
    if num_tuples is not None:
        num_pairs = check_count(num_tuples, "num_tuples") * math.comb(len(sizes), 2)
        return _Negatives(scorer.tuple_negatives(num_tuples, rng), num_pairs, np.ones_like(sizes))
    return _Negatives(scorer.all_negatives(), scorer.items.num_negatives, sizes)


def _auc(negatives: np.ndarray, positives: np.ndarray) -> float:
    # The cost of binary_auc grows with its second argument, so that one gets the shorter list.
    if len(positives) < len(negatives):
        return binary_auc(negatives, positives)
    return 1 - binary_auc(positives, negatives)
