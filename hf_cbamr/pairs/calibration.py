"""Thresholds on pairs that keep their false positive rate for new identities."""

import warnings
from typing import Any

import numpy as np

from ..evidence.guarantee import percent
from ..metrics import Calibration
from ..metrics.budget import DEFAULT_FPR, Budget, distinct_rates, if_short
from ..metrics.certification import TooFewRowsError, certifiable_budget
from ..metrics.constraints import sides_without_scores
from ..metrics.operating_point import FewNegativesWarning
from ..metrics.risk import negatives_needed
from ..metrics.thresholds import set_thresholds
from .evaluation import evaluate_pairs
from .items import Items
from .scoring import PairScorer, Similarity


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

    Pairs that share an identity are dependent, so each identity is used once: there are half as many negatives as
    identities. FPR 0.01 at confidence 0.95 needs 598 identities that did not train or choose the model.

    Args:
        embeddings: Shape (N, D). Lists, arrays and tensors work.
        identities: A name or number per row.
        fpr: The share of different-identity pairs that may be accepted. With too few identities, the default rises to
            the lowest rate that they can keep, and a rate that you name raises a ValueError.
        confidence: The probability that the rate is kept. None gives the empirical threshold of all pairs, which
            promises nothing.
        similarity: A symmetric function from two (n, D) arrays to n scores. The default is cosine.
        seed: Seeds how the identities are paired off, and which row stands for each.
        allow_uncertified: With too few identities for `fpr`, return a threshold that is marked as not certified.

    Returns:
        A calibration with one cut. A pair matches if it scores strictly above `thresholds[0]`.

    Examples:
        >>> embeddings = np.random.default_rng(0).normal(size=(600, 16))
        >>> calibration = calibrate_pairs(embeddings, np.arange(600), fpr=0.01)
        >>> calibration.certified.tolist(), calibration.negatives.tolist()
        ([True], [300])
    """
    if confidence is None:
        return _empirical_calibration(embeddings, identities, fpr, similarity)

    items = Items.group(embeddings, identities, need_positives=False)
    first, second = items.disjoint_negatives(np.random.default_rng(seed))
    scores = PairScorer(items, similarity).pairs(first, second)
    asked = Budget(fpr, confidence, if_short=if_short(fpr, allow_uncertified))
    budget = pair_budget(asked, len(scores))
    with _without_warnings_about_cuts():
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
        with _without_warnings_about_cuts():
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


def identities_needed(fpr: float, confidence: float) -> int:
    """The fewest identities that can certify `fpr`: two for each independent pair."""
    return 2 * negatives_needed(fpr, confidence, 1)


def describe_shortage(num_pairs: int, fpr: float, confidence: float | None) -> str:
    needed = identities_needed(fpr, confidence or 0)
    return (
        f"A certificate uses each identity once, so there are {num_pairs:,} independent pairs of two identities. "
        f"Certifying {percent(fpr)} needs {needed:,} identities that are new to the model."
    )


def _empirical_calibration(embeddings: Any, identities: Any, fpr: float, similarity: Similarity | None) -> Calibration:
    point = evaluate_pairs(embeddings, identities, fpr, similarity=similarity, num_resamples=0)
    return Calibration(
        fpr=point.fpr,
        confidence=None,
        thresholds=np.array([point.threshold]),
        certified=np.array([False]),
        certified_fpr=np.array([np.nan]),
        negatives=np.array([point.negatives]),
        negatives_needed=None,
    )


def _without_warnings_about_cuts() -> warnings.catch_warnings:
    """The shared code warns of cuts and rows, where a user of pairs has identities."""
    return warnings.catch_warnings(action="ignore", category=FewNegativesWarning)
