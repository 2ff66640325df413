"""Choose each cut's thresholds from a few fixed orders of the inputs. docs/guarantee.md has the argument.

An order is a bound on each higher cut's score. Inputs above a bound come first, by their greatest excess, and the
others follow by the cut's own score. With infinite bounds, that is the own score alone.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .auc import binary_auc
from .constraints import RateConstraint, Side
from .operating_point import kth_largest
from .risk import MAX_ORDERS, errors_per_order

# The scores of at most so many rows of these classes, which are independent of the calibration rows.
OtherScores = Callable[[range, int], np.ndarray]

# A higher cut's score that ranks worse than this would only use up a lower cut's false positives.
_LEAST_AUC_TO_BORROW = 0.6
_ROUNDING = 4 * np.finfo(float).eps
# Of a cut's errors: what cautious bounds would use, were its negatives to score like the rows just above them.
_CAUTIOUS_SHARE = 0.4
# Of the free rows: borrowing fewer than this can add little to a cut's own score.
_LEAST_SHARE_TO_LEAD = 0.1
_MAX_OTHER_NEGATIVES, _MAX_OTHER_POSITIVES = 1000, 200
_AUC_OF_MEMORISED_ROWS, _LEAST_OTHER_NEGATIVES = 0.65, 100


class Grant(NamedTuple):
    """A constraint with the errors that it may make in the first of so many orders."""

    constraint: RateConstraint
    errors: int
    orders: int


def choose_thresholds(
    side: Side, grants: Mapping[int, list[Grant]], nests: bool, other_scores: OtherScores | None
) -> tuple[np.ndarray, np.ndarray]:
    """A threshold for each cut (row) on each score (column), and the number of orders that each cut compared."""
    num_cuts, candidates = side.scores.shape[1], {}
    for cut, own in grants.items():
        orders = _menu(side, cut, grants, other_scores) if nests else [np.full(num_cuts, np.inf)]
        errors = [errors_per_order(one.size, one.rate, first, planned, len(orders)) for one, first, planned in own]
        constraints = [grant.constraint for grant in own]
        candidates[cut] = [
            _stop_within_all(side, constraints, *pair) for pair in zip(orders, zip(*errors, strict=True), strict=True)
        ]
    thresholds, compared = np.full((num_cuts, num_cuts), np.inf), np.zeros(num_cuts, dtype=np.int64)
    for (cut, options), chosen in zip(candidates.items(), _best_combination(side, candidates), strict=True):
        thresholds[cut], compared[cut] = options[chosen], len(options)
    return thresholds, compared


def _menu(side: Side, cut: int, grants: Mapping[int, list[Grant]], other: OtherScores | None) -> list[np.ndarray]:
    """The orders that `cut` can afford. They must not depend on its negatives, so only free subjects shape them."""
    is_free = ~np.isin(side.subjects, side.subjects[side.labels <= cut])
    constraint, errors, _ = min(grants[cut], key=lambda grant: (grant.errors + 1) / (grant.constraint.size + 1))
    own, full, cautious = np.full((3, side.scores.shape[1]), np.inf)
    for higher in (one for one in grants if one > cut):
        max_rate = _CAUTIOUS_SHARE * (errors + 1) / (constraint.size + 1)
        full[higher], cautious[higher] = _bounds_on(side, cut, higher, grants[higher], is_free, max_rate)
    excess = _excess(side.scores, full)[is_free]
    if not len(reach := excess[excess > 0]):
        return [own]
    # The first order gets most of the risk.
    first = [full, own] if len(reach) > _LEAST_SHARE_TO_LEAD * len(excess) else [own, full]
    orders = [*first, full + np.median(reach), cautious]
    if (count := min(grant.orders for grant in grants[cut])) > 1:
        return orders[:count]
    if other is None or not constraint.size or _is_memorised(side, cut, is_free, other):
        return [cautious]
    negatives = other(range(cut + 1), _MAX_OTHER_NEGATIVES)
    # A model memorises a rare class, whose rows then flatter the own score. They can still show that borrowing fails.
    if len(negatives) < _LEAST_OTHER_NEGATIVES and not (len(negatives) and _excess(negatives, full).max() > 0):
        return [cautious]
    labels, scores = side.labels[is_free], side.scores[is_free]
    gains = sum(
        _recall_weights(labels, one) * (one == cut or scores[:, one] > full[one]) for one in grants if one >= cut
    )
    chances = [_chance_of_flag(scores, negatives, constraint, errors, one) for one in orders]
    return [orders[np.argmax([np.sum(gains * chance) for chance in chances])]]


def _bounds_on(
    side: Side, cut: int, higher: int, grants: list[Grant], is_free: np.ndarray, max_rate: float
) -> tuple[float, float]:
    """About the threshold of `higher`, and a bound that also passes at most `max_rate` of the rows between the cuts.

    Both are infinite if that score is useless.
    """
    scores, is_positive = side.scores[:, higher], side.labels > higher
    between, above = scores[is_free & ~is_positive], scores[is_free & is_positive]
    if not len(above) or binary_auc(between, above) < _LEAST_AUC_TO_BORROW:
        return np.inf, np.inf
    full = cautious = scores[is_free].min()  # With too few rows between the cuts, all is borrowed.
    for constraint, errors, _ in grants:
        rows = constraint.rows[is_free[constraint.rows]]
        highest = _highest_per_event(scores[rows], side.events[rows])
        if errors < len(highest):
            full = max(full, kth_largest(highest, errors + 1))
        if len(highest):
            cautious = max(cautious, kth_largest(highest, int(max_rate * len(highest)) + 1))
    return full, max(full, cautious)


def _is_memorised(side: Side, cut: int, is_free: np.ndarray, other_scores: OtherScores) -> bool:
    """Whether other rows of the class above `cut` outscore free ones, so that they would flatter its own score."""
    others = other_scores(range(cut + 1, cut + 2), _MAX_OTHER_POSITIVES)
    free = side.scores[is_free & (side.labels == cut + 1), cut]
    return len(others) > 0 and binary_auc(free, others[:, cut]) > _AUC_OF_MEMORISED_ROWS


def _chance_of_flag(
    scores: np.ndarray, other_negatives: np.ndarray, constraint: RateConstraint, errors: int, bounds: np.ndarray
) -> np.ndarray:
    """How likely an order is to flag each row of `scores`, as other rows predict where the real negatives stop it."""
    from scipy.special import gammaincinv

    rates = gammaincinv(errors + 1, np.linspace(0.1, 0.9, 4)) / len(constraint.rows)  # at which the stop may land
    events = np.arange(len(other_negatives))
    counts = np.minimum(rates * len(events), len(events) - 1).astype(int)
    stops = [_stop(other_negatives, events, constraint.cut, bounds, count) for count in counts]
    # One real negative among the borrowed rows would shut out the own score, and the other rows may show none.
    stops.append(np.maximum(bounds, stops[0]) if np.isfinite(bounds).any() else stops[0])
    return np.mean([_excess(scores, stop) > 0 for stop in stops], axis=0)


def _stop_within_all(
    side: Side, constraints: list[RateConstraint], bounds: np.ndarray, errors: Sequence[int]
) -> np.ndarray:
    """Thresholds that flag as much of an order as every constraint allows."""
    stops = [
        _stop(side.scores[one.rows], side.events[one.rows], one.cut, bounds, n)
        for one, n in zip(constraints, errors, strict=True)
        if one.size
    ]
    return np.max(stops, axis=0) if stops else np.full_like(bounds, np.inf)


def _stop(negatives: np.ndarray, events: np.ndarray, cut: int, bounds: np.ndarray, errors: int) -> np.ndarray:
    """A threshold on each score, which together flag all that precedes error number `errors` + 1 in the order."""
    excess = _excess(negatives, bounds)
    if len(borrowed := _highest_per_event(excess[excess > 0], events[excess > 0])) > errors:
        rise = kth_largest(borrowed, errors + 1)
        return bounds + rise + _ROUNDING * (np.abs(bounds) + rise)  # never rounded below the row that set it
    thresholds = bounds.copy()
    thresholds[cut] = kth_largest(
        _highest_per_event(np.where(excess > 0, np.inf, negatives[:, cut]), events), errors + 1
    )
    return thresholds


def _best_combination(side: Side, candidates: Mapping[int, list[np.ndarray]]) -> list[int]:
    """A candidate for each cut, such that no other at any one cut gives the grades more recall on these rows."""
    if all(len(options) == 1 for options in candidates.values()):
        return [0] * len(candidates)
    flags = [[_excess(side.scores, thresholds) > 0 for thresholds in options] for options in candidates.values()]
    weights = [_recall_weights(side.labels, cut) for cut in candidates]

    def gains(choice: Sequence[int]) -> list[np.ndarray]:
        """For each cut, the recall that each row adds from there on if it passes it."""
        found = [weights[-1]]
        for place in range(len(flags) - 1, 0, -1):
            found.append(weights[place - 1] + flags[place][choice[place]] * found[-1])
        return found[::-1]

    # One cut's change can be worthless until its neighbours change too, so the search starts from the best of a kind.
    alike = [[min(kind, len(own) - 1) for own in flags] for kind in range(MAX_ORDERS)]
    # Rounded, so that the order of the rows breaks no tie.
    choice = max(alike, key=lambda picks: round(gains(picks)[0][flags[0][picks[0]]].sum(), 10))
    previous = None
    while choice != previous:
        previous = choice.copy()
        has_passed = np.ones(len(side.labels), dtype=bool)
        for place, gain in enumerate(gains(previous)):
            recalls = [round(gain[has_passed & option].sum(), 10) for option in flags[place]]
            if max(recalls) > recalls[choice[place]]:
                choice[place] = int(np.argmax(recalls))
            has_passed &= flags[place][choice[place]]
    return choice


def _recall_weights(labels: np.ndarray, cut: int) -> np.ndarray:
    return (labels > cut) / max(1, int(np.sum(labels > cut)))


def _excess(scores: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How far each row lies above the bound that it exceeds most."""
    excess = np.full(len(scores), -np.inf)
    for column in np.flatnonzero(bounds < np.inf):
        np.maximum(excess, scores[:, column] - bounds[column], out=excess)
    return excess


def _highest_per_event(values: np.ndarray, events: np.ndarray) -> np.ndarray:
    highest = np.full(events.max(initial=0) + 1, -np.inf)
    np.maximum.at(highest, events, values)
    return highest[highest > -np.inf]
