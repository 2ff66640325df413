"""Set thresholds whose true error rates stay within a budget. docs/guarantee.md has the argument."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .auc import binary_auc
from .budget import Budget, Rates, mirrored, per_cut
from .calibration import Calibration, cuts_in_use
from .inputs import check_inputs, check_subjects, encode
from .operating_point import FewNegativesWarning, false_positive_budget, kth_largest
from .risk import Allowance, negatives_needed, share_by_need, share_equally

# A higher cut's score that ranks worse than this would only use up a lower cut's false positives.
_LEAST_AUC_TO_BORROW = 0.6
_ROUNDING = 4 * np.finfo(float).eps


def calibrate(
    y_true: Any,
    y_score: Any,
    fpr: float | Sequence[float | None] | None = 0.01,
    confidence: float | None = 0.95,
    subjects: Any = None,
    *,
    num_classes: int | None = None,
    fnr: float | Sequence[float | None] | None = None,
    grading: str = "chained",
    groups: Any = None,
    rate_per: str = "subject",
) -> Calibration:
    """A threshold per cut, such that with probability `confidence` no cut's true FPR exceeds `fpr`.

    The rows must come from the population to be scored, and must not have trained or chosen the model.
    A cut with too few negatives gets its highest negative as threshold, is marked not certified, and warns.
    One rate with no other option shares the risk equally among the cuts; otherwise scarce cuts get more of it.

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: One shared score, shape (N,), or a score per cut, shape (N, M - 1).
        fpr: The false positive rate to keep, or one per cut. None switches a cut off.
        confidence: Holds for all promises at once. None gives empirical thresholds, which promise nothing.
        subjects: An id per row. A subject counts once, by its highest-scoring negative, and the rate is then the
            share of subjects with any false positive.
        num_classes: M, for when a shared score is given and the highest classes are absent.
        fnr: Also cap the share of each cut's positives that `grade_bounds` rules out.
        grading: With "chained", a grade stops at the first cut whose own score fails. With "nested", a cut also passes
            what the higher cuts find, so a weak cut does not erase them.
        groups: A value per row, to keep the rates within each group. Pass `y_true` to keep them for each class.
        rate_per: With "row", a subject counts by one negative drawn at random, and the rate is that of rows, with
            subjects weighted equally.
    """
    budget = Budget(fpr, confidence, fnr, grading, rate_per)  # type: ignore[arg-type]
    return set_thresholds(budget, y_true, y_score, subjects=subjects, groups=groups, num_classes=num_classes)


@dataclass(frozen=True)
class _Side:
    """The rows as one kind of error sees them. For misses, the scores are negated and the order is reversed."""

    rates: Rates
    labels: np.ndarray
    scores: np.ndarray
    subjects: np.ndarray
    events: np.ndarray  # Rows that share one make at most one error together. A repeat has its own.


@dataclass(frozen=True)
class Promise:
    """One rate, among the negatives of one cut in one group."""

    side: int
    cut: int
    rate: float
    rows: np.ndarray
    size: int


def set_thresholds(
    budget: Budget,
    y_true: Any,
    y_score: Any,
    *,
    subjects: Any = None,
    groups: Any = None,
    repeats: np.ndarray | None = None,
    num_classes: int | None = None,
) -> Calibration:
    """`repeats` counts each input's earlier occurrences: a repeat can be an error, but is no evidence."""
    labels, scores = check_inputs(y_true, y_score, num_classes)
    if infinite := np.count_nonzero(np.isinf(scores).any(axis=1)):
        raise ValueError(f"y_score is infinite in {infinite} row(s), and a threshold must be finite. Clip the scores.")
    sides, promises, each = _prepare(budget, labels, scores, subjects, groups, repeats)
    sizes, rates = np.array([p.size for p in promises]), np.array([p.rate for p in promises])
    if budget.confidence is None:
        errors = [false_positive_budget(p.rate, p.size) for p in promises]
        allowance, needed = Allowance(np.array(errors), np.full(len(sizes), np.nan)), None
    else:
        is_plain = isinstance(budget.fpr, float) and budget == Budget(budget.fpr, budget.confidence) and each is None
        allowance = (share_equally if is_plain else share_by_need)(sizes, rates, 1 - budget.confidence)
        needed = negatives_needed(rates.min(), budget.confidence, len(promises))

    made = []
    for number, side in enumerate(sides):
        own = [(p, errors, kept) for p, errors, kept in zip(promises, *allowance, strict=True) if p.side == number]
        made.append(replace(_calibrate_side(side, own, budget), negatives_needed=needed, each=each))
        _warn_if_short(made[-1], is_mirrored=number == 1)
    if len(made) == 1:
        return made[0]
    alarms_kept, misses_kept = (side.certified | ~cuts_in_use(side) for side in made)
    both = replace(made[0], misses=made[1])
    return replace(both, certified=alarms_kept & misses_kept[::-1] & cuts_in_use(both))


def list_promises(budget: Budget, labels: np.ndarray, num_classes: int, subjects: Any, groups: Any) -> list[Promise]:
    """What calibrating on such rows would have to keep. It takes no scores."""
    return _prepare(budget, labels, np.broadcast_to(0.0, (len(labels), num_classes - 1)), subjects, groups, None)[1]


def _prepare(
    budget: Budget, labels: np.ndarray, scores: np.ndarray, subjects: Any, groups: Any, repeats: np.ndarray | None
) -> tuple[list[_Side], list[Promise], str | None]:
    subjects = check_subjects(subjects, len(labels))
    events = subjects if repeats is None else subjects + repeats * len(labels)
    sides = [_Side(budget.fpr, labels, scores, subjects, events)]
    if budget.fnr is not None:
        per_cut(budget.fnr, scores.shape[1], "fnr")
        sides.append(_Side(mirrored(budget.fnr), scores.shape[1] - labels, -scores[:, ::-1], subjects, events))
    codes, each = np.zeros(len(labels), dtype=int), None
    if groups is not None:
        codes, names = encode(groups, len(labels), "groups")
        each = "class" if -1 not in codes and [names[code] for code in codes] == labels.tolist() else "group"
    promises = [p for number, side in enumerate(sides) for p in _promises(number, side, codes, each, budget.rate_per)]
    return sides, promises, each


def _promises(number: int, side: _Side, groups: np.ndarray, each: str | None, rate_per: str) -> list[Promise]:
    promises = []
    # A fixed seed: the draw only has to be blind to the scores.
    shuffled = np.random.default_rng(0).permutation(len(groups)) if rate_per == "row" else np.arange(len(groups))
    for cut, rate in enumerate(per_cut(side.rates, side.scores.shape[1]).tolist()):
        negatives = shuffled[side.labels[shuffled] <= cut]
        values, wanted = (side.labels, range(cut + 1)) if each == "class" else (groups, np.unique(groups))
        for value in () if np.isnan(rate) else wanted:
            rows = negatives[values[negatives] == value]
            if rate_per == "row":
                rows = rows[np.unique(side.events[rows], return_index=True)[1]]
            size = len(np.unique(side.subjects[rows][side.events[rows] < len(groups)]))
            promises.append(Promise(number, cut, rate, rows, size))
    return promises


def _calibrate_side(side: _Side, granted: list[tuple[Promise, Any, Any]], budget: Budget) -> Calibration:
    num_cuts = side.scores.shape[1]
    by_cut: dict[int, list[tuple[Promise, int]]] = {}
    kept, negatives = np.full(num_cuts, np.nan), np.zeros(num_cuts, dtype=np.int64)
    certified = np.zeros(num_cuts, dtype=bool)
    for promise, errors, rate in granted:
        cut, is_first = promise.cut, promise.cut not in by_cut
        by_cut.setdefault(cut, []).append((promise, int(errors)))
        kept[cut] = np.fmax(kept[cut], rate)
        negatives[cut] = promise.size if is_first else min(negatives[cut], promise.size)
        certified[cut] = kept[cut] <= promise.rate

    # One shared score is nested as it is.
    nests = budget.grading == "nested" and bool((side.scores != side.scores[:, :1]).any())
    bounds = np.full((num_cuts, num_cuts), np.inf)
    for cut, own in by_cut.items():
        for higher in (other for other in by_cut if nests and other > cut):
            bounds[cut, higher] = _bound_on_threshold(side, cut, higher, by_cut[higher])
        bounds[cut] = _stop_at_allowance(side, cut, bounds[cut], own)
    thresholds = bounds.diagonal().copy()
    np.fill_diagonal(bounds, np.inf)
    borrowed = bounds if np.isfinite(bounds).any() else None
    how = {"grading": budget.grading, "borrowed": borrowed, "rate_per": budget.rate_per}
    return Calibration(side.rates, budget.confidence, thresholds, certified, kept, negatives, None, **how)  # type: ignore[arg-type]


def _bound_on_threshold(side: _Side, cut: int, higher: int, allowed: list[tuple[Promise, int]]) -> float:
    """At most the threshold of `higher`, from subjects with no negative at `cut`. Infinite if its score is useless."""
    is_free = ~np.isin(side.subjects, side.subjects[side.labels <= cut])
    scores, is_positive = side.scores[:, higher], side.labels[is_free] > higher
    if not is_positive.any():
        return np.inf
    if binary_auc(scores[is_free][~is_positive], scores[is_free][is_positive]) < _LEAST_AUC_TO_BORROW:
        return np.inf
    bound = scores[is_free].min()  # With too few rows between the cuts, all that this score could flag is borrowed.
    for promise, errors in allowed:
        rows = promise.rows[is_free[promise.rows]]
        highest = highest_per_subject(scores[rows], side.events[rows])
        if errors < len(highest):
            bound = max(bound, kth_largest(highest, errors + 1))
    return float(bound)


def _stop_at_allowance(side: _Side, cut: int, bounds: np.ndarray, allowed: list[tuple[Promise, int]]) -> np.ndarray:
    """Rank first the rows above a higher cut's bound, by their excess, then the others by the cut's own score.

    Returns a threshold for each score, which together flag as much of that order as every promise allows.
    """
    stops = []
    for promise, errors in allowed:
        if promise.size:
            scores = side.scores[promise.rows]
            excess = (scores - bounds).max(axis=1)
            values = np.where(is_borrowed := excess > 0, excess, scores[:, cut])
            order = np.lexsort((-values, ~is_borrowed))
            first_of_event = np.sort(np.unique(side.events[promise.rows][order], return_index=True)[1])
            stop = order[first_of_event[errors]]
            stops.append((is_borrowed[stop], values[stop]))
    stops_early, value = max(stops, default=(True, np.inf))
    if stops_early:  # Rounding must not lower a threshold below the row that set it.
        return bounds + value + _ROUNDING * (np.abs(bounds) + value)
    return np.where(np.arange(len(bounds)) == cut, value, bounds)


def highest_per_subject(scores: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    present, index = np.unique(subjects, return_inverse=True)
    highest = np.full(len(present), -np.inf)
    np.maximum.at(highest, index, scores)
    return highest


def _warn_if_short(side: Calibration, is_mirrored: bool) -> None:
    short = np.flatnonzero(cuts_in_use(side) & ~side.certified)
    if side.confidence is not None and len(short):
        rows, rate = ("positives", "FNR") if is_mirrored else ("negatives", "FPR")
        cuts = len(side.certified) - 1 - short if is_mirrored else short
        warnings.warn(
            f"Cut(s) {cuts.tolist()} are not certified: they have "
            f"{side.negatives[short].tolist()} independent {rows}{f' in some {side.each}' if side.each else ''}, and "
            f"this {rate} at confidence {side.confidence:g} needs {side.negatives_needed}. They keep {rate} "
            f"{side.certified_fpr[short].round(4).tolist()} instead. Calibrate on more {rows} or at a higher rate.",
            FewNegativesWarning,
            stacklevel=4,
        )
