"""Set thresholds whose true error rates stay within a budget. docs/guarantee.md has the argument."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .budget import DEFAULT_FPR, Budget, distinct_rates, if_short
from .calibration import Calibration, cuts_in_use
from .certification import certifiable_budget
from .constraints import Side, sizes_and_rates, split_into_sides
from .inputs import check_inputs, mirrored_scores
from .operating_point import FewNegativesWarning, false_positive_budget
from .orders import Grant, OtherScores, choose_thresholds
from .risk import MAX_ORDERS, Allowance, negatives_needed, share_by_need
from .staircase import Staircase


def calibrate(
    y_true: Any,
    y_score: Any,
    fpr: float | Sequence[float | None] | None = DEFAULT_FPR,
    confidence: float | None = 0.95,
    subjects: Any = None,
    *,
    num_classes: int | None = None,
    fnr: float | Sequence[float | None] | None = None,
    grading: str = "nested",
    groups: Any = None,
    rate_per: str = "subject",
    allow_uncertified: bool = False,
) -> Calibration:
    """Thresholds such that with probability `confidence` no cut's true FPR exceeds `fpr`.

    The rows must come from the population to be scored, and must not have trained or chosen the model.
    If they are too few for a rate that you name, a ValueError gives the rates that they can keep.

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: One shared score, shape (N,), or a score per cut, shape (N, M - 1).
        fpr: The false positive rate to keep, or one per cut. None switches a cut off. By default each cut gets 0.01,
            or else the lowest rate that it can keep, with a warning.
        confidence: Holds for all promises at once. None gives empirical thresholds, which promise nothing.
        subjects: An id per row. A subject counts once, by its highest-scoring negative, and the rate is then the
            share of subjects with any false positive.
        num_classes: M, for when a shared score is given and the highest classes are absent.
        fnr: Also cap the share of each cut's positives that `grade_bounds` rules out.
        grading: With "nested", a cut may also pass what the higher cuts find, so a weak cut does not erase them. With
            "chained", each cut has one threshold on its own score, and a grade stops at the first that fails.
        groups: A value per row, to keep the rates within each group. Pass `y_true` to keep them for each class.
        rate_per: With "row", a subject counts by one negative drawn at random, and the rate is that of rows, with
            subjects weighted equally.
        allow_uncertified: Give a cut with too few negatives its highest one as threshold, and mark it not certified.
    """
    budget = Budget(fpr, confidence, fnr, grading, rate_per, if_short=if_short(fpr, False))  # type: ignore[arg-type]
    if allow_uncertified:
        budget = replace(budget, if_short="allow")
    return set_thresholds(budget, y_true, y_score, subjects=subjects, groups=groups, num_classes=num_classes)


def set_thresholds(
    budget: Budget,
    y_true: Any,
    y_score: Any,
    *,
    subjects: Any = None,
    groups: Any = None,
    repeats: np.ndarray | None = None,
    num_classes: int | None = None,
    other_scores: OtherScores | None = None,
    staircase: Staircase | None = None,
) -> Calibration:
    """Calibrate to a `Budget`.

    `repeats` counts each input's earlier occurrences: a repeat can be an error, but is no evidence. `other_scores`
    chooses the order of a cut that has too few negatives to compare orders on them.
    """
    labels, scores = check_inputs(y_true, y_score, num_classes, needs_every_class=True)
    if infinite := np.count_nonzero(np.isinf(scores).any(axis=1)):
        raise ValueError(f"y_score is infinite in {infinite} row(s), and a threshold must be finite. Clip the scores.")
    sides = split_into_sides(budget, labels, scores, subjects, groups, repeats, staircase)
    if (settled := certifiable_budget(budget, sides)) is not budget:
        budget, sides = settled, split_into_sides(settled, labels, scores, subjects, groups, repeats, staircase)
    nests = budget.grading == "nested" and bool((scores != scores[:, :1]).any())  # one shared score is nested as it is
    allowance, made, start = _allowance(sides, budget.confidence, nests), [], 0
    for side in sides:
        own = Allowance(*(values[start : start + len(side.constraints)] for values in allowance))
        start += len(side.constraints)
        other = other_scores and (_mirror(other_scores, scores.shape[1]) if side.is_mirrored else other_scores)
        made.append(_calibrate_side(side, own, budget, nests, other))
        if budget.confidence is not None:
            rate = distinct_rates(side.rates or sides[-1].rates)[0]
            made[-1] = replace(made[-1], negatives_needed=negatives_needed(rate, budget.confidence, len(allowance[0])))
        _warn_if_short(made[-1], side.is_mirrored)
    made[0] = replace(made[0], asked=budget.asked)
    if len(made) == 1:
        return made[0]
    alarms_kept, misses_kept = (side.certified | ~cuts_in_use(side) for side in made)
    both = replace(made[0], misses=made[1])
    return replace(both, certified=alarms_kept & misses_kept[::-1] & cuts_in_use(both))


def _allowance(sides: list[Side], confidence: float | None, nests: bool) -> Allowance:
    sizes, rates = sizes_and_rates(sides)
    can_borrow = [nests and one.cut < side.constraints[-1].cut for side in sides for one in side.constraints]
    max_orders = np.where(can_borrow, MAX_ORDERS, 1)
    if confidence is not None:
        return share_by_need(sizes, rates, 1 - confidence, max_orders)
    errors = [false_positive_budget(rate, size) for size, rate in zip(sizes.tolist(), rates.tolist(), strict=True)]
    return Allowance(np.array(errors), np.full(len(sizes), np.nan), max_orders)


def _mirror(other_scores: OtherScores, num_cuts: int) -> OtherScores:
    def mirrored(classes: range, most: int) -> np.ndarray:
        return mirrored_scores(other_scores(range(num_cuts + 1 - classes.stop, num_cuts + 1 - classes.start), most))

    return mirrored


def _calibrate_side(
    side: Side, allowance: Allowance, budget: Budget, nests: bool, other_scores: OtherScores | None
) -> Calibration:
    num_cuts = side.scores.shape[1]
    grants: dict[int, list[Grant]] = {}
    kept, negatives = np.full(num_cuts, np.nan), np.zeros(num_cuts, dtype=np.int64)
    certified = np.zeros(num_cuts, dtype=bool)
    for constraint, errors, rate, orders in zip(side.constraints, *allowance, strict=True):
        cut = constraint.cut
        grants.setdefault(cut, []).append(Grant(constraint, int(errors), int(orders)))
        kept[cut] = np.fmax(kept[cut], rate)
        negatives[cut] = min(grant.constraint.size for grant in grants[cut])
        certified[cut] = kept[cut] <= constraint.rate
    bounds, compared = choose_thresholds(side, grants, nests, other_scores)
    thresholds = bounds.diagonal().copy()
    np.fill_diagonal(bounds, np.inf)
    how: dict[str, Any] = {"grading": budget.grading, "rate_per": budget.rate_per, "each": side.each}
    if np.isfinite(bounds).any():
        how |= {"borrowed": bounds, "orders": compared}
    return Calibration(side.rates, budget.confidence, thresholds, certified, kept, negatives, None, **how)


def _warn_if_short(side: Calibration, is_mirrored: bool) -> None:
    short = np.flatnonzero(cuts_in_use(side) & ~side.certified)
    if side.confidence is not None and len(short):
        rows, rate = ("positives", "FNR") if is_mirrored else ("negatives", "FPR")
        cuts = len(side.certified) - 1 - short if is_mirrored else short
        warnings.warn(
            f"Cut(s) {cuts.tolist()} are not certified: they have "
            f"{side.negatives[short].tolist()} independent {rows}{f' in some {side.each}' if side.each else ''}, and "
            f"this {rate} at confidence {side.confidence:g} needs {side.negatives_needed} of them. They keep "
            f"{rate} {side.certified_fpr[short].round(4).tolist()} instead. Calibrate on more {rows} or at a "
            "higher rate.",
            FewNegativesWarning,
            stacklevel=4,
        )
