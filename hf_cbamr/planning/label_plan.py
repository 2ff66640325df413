"""What `plan` answers: the rows that a budget needs, by the planner of `train` and the rule of `select`."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ..data.splits import NEGATIVES, divide_stratum, shares_to_draw
from ..evidence.guarantee import percent
from ..evidence.results import Printed
from ..metrics.allotment import Claims, allot, is_kept, lowest_rates
from ..metrics.budget import Budget, per_cut
from ..metrics.constraints import Counted, claims_of_counts, count_constraints
from ..metrics.from_the_top import SAMPLE_SIZE, PoolBudget
from ..metrics.risk import most_errors, negatives_needed
from ..metrics.split_plan import Demand, least_count, least_lasting_count
from ..report.table import Table, format_table, wrapped
from .split_plan import RowCounts, SplitPlan, choose_plan, largest_plan, worth_for_auto

# A threshold is useful once it is expected to spend this much of its rate.
_USEFUL_SHARE = 0.5


@dataclass(frozen=True)
class PlannedRate:
    """One promise, and the random labelled rows that `calibrate` needs to certify it alone, or to make it useful.

    With a number of rows, `errors` is what `train` would allow on its calibration rows. It is None if they are too
    few, and `lowest_rate` is then the rate that they can keep.
    """

    name: str
    rate: float
    rows_to_certify: int
    rows_to_be_useful: int
    errors: int | None = None
    lowest_rate: float | None = None


@dataclass(frozen=True, repr=False)
class LabelPlan(Printed):
    """The answer of `plan`. `str` gives the terminal's text.

    Attributes:
        rows_to_calibrate: The fewest random labelled rows with which `calibrate` certifies every promise.
        rows_to_train: The same for `train`, which also needs rows to learn from.
        splits: How `train` would divide the rows that were named.
        pool_size: The unlabelled rows that `select` needs; None if it does not serve this budget.
        labels_from_the_top: The labels that `select` needs if the model finds half of the cases.
    """

    confidence: float
    promises: list[PlannedRate]
    rows_to_calibrate: int
    rows_to_train: int
    splits: dict[str, int] | None
    pool_size: int | None
    labels_from_the_top: int | None

    @property
    def select_pays(self) -> bool:
        return self.labels_from_the_top is not None and self.labels_from_the_top <= self.rows_to_calibrate / 2

    def __str__(self) -> str:
        note = (
            "These are random labelled rows of all classes. With the fewest, a threshold spends only a small part of "
            f"its rate, and catches less. It is useful once it spends {_USEFUL_SHARE:.0%} of it."
        )
        rows = [[p.name, percent(p.rate), f"{p.rows_to_certify:,}", f"{p.rows_to_be_useful:,}"] for p in self.promises]
        title = f"Rows that set the thresholds, with {percent(self.confidence)} confidence for each promise alone"
        totals = (
            f"To certify all promises together, `calibrate` needs {self.rows_to_calibrate:,} labelled rows, and "
            f"`train` needs {self.rows_to_train:,}, because it also learns from some."
        )
        blocks = [format_table(Table(title, note, ["Promise", "Rate", "To certify", "To be useful"], rows))]
        blocks += [wrapped(totals), *([format_table(self._with_rows(self.splits))] if self.splits else [])]
        return "\n\n".join([*blocks, wrapped(self._advice_on_select())])

    def _with_rows(self, splits: dict[str, int]) -> Table:
        def outcome(one: PlannedRate) -> str:
            if one.errors is not None:
                return f"certified, and allows {one.errors:,} error(s) on the calibration rows"
            return "not certified" + (f"; these rows can keep {percent(one.lowest_rate)}" if one.lowest_rate else "")

        total, rows = sum(splits.values()), [[one.name, percent(one.rate), outcome(one)] for one in self.promises]
        note = (
            f"`train` would learn from {splits['train']:,} rows, and set the thresholds on {total - splits['train']:,}."
        )
        return Table(f"With {total:,} rows", note, ["Promise", "Rate", "Outcome"], rows)

    def _advice_on_select(self) -> str:
        if self.labels_from_the_top is None:
            return (
                "Labelling from the top does not serve this budget. It caps only false positives, over all classes "
                "together, and needs negatives to be common."
            )
        return (
            f"Labelling from the top {'pays' if self.select_pays else 'does not pay'}: given a model that finds half "
            f"of the cases and {self.pool_size:,} unlabelled rows, `select` needs about {self.labels_from_the_top:,} "
            f"labels, where a random sample needs {self.rows_to_calibrate:,}."
        )


def plan_labels(shares: np.ndarray, names: list[str], budget: Budget, rows: int | None, each_class: bool) -> LabelPlan:
    confidence = budget.confidence
    assert confidence is not None
    risk = 1 - confidence
    promises = count_constraints(budget, shares, each_class)
    claims = claims_of_counts(promises, each_class)

    def sizes_of(class_sizes: np.ndarray) -> np.ndarray:
        return np.array([class_sizes[one.classes].sum() for one in promises])

    def calibrating(class_sizes: np.ndarray, plan: SplitPlan) -> np.ndarray:
        drawn = [own.total() - own["train"] - own[NEGATIVES] for own in _split_classes(class_sizes, plan)]
        more = [_more_of(class_sizes, drawn, plan.shares[one.classes[-1]] - plan.shares[-1]) for one in promises]
        return np.array([(drawn + own)[one.classes].sum() for one, own in zip(promises, more, strict=True)])

    def demand_of(class_sizes: np.ndarray) -> Demand:
        highest = np.array([one.classes[-1] for one in promises])
        return Demand(replace(claims, sizes=sizes_of(class_sizes)), highest, class_sizes)

    def can_keep(sizes: np.ndarray) -> bool:
        return bool(is_kept(claims.with_sizes(sizes), confidence).all())

    def plan_for(total: int) -> SplitPlan:
        class_sizes = _class_sizes(shares, total)
        counts = RowCounts((), total, demand_of(class_sizes), lambda plan: can_keep(calibrating(class_sizes, plan)))
        return choose_plan(counts, budget, selects=False, worth=worth_for_auto(total), validates=False)

    def rows_needed(sizes_from: Callable[[np.ndarray], np.ndarray]) -> int:
        def least_risks(total: int) -> np.ndarray:
            return (1 - claims.rates) ** sizes_from(_class_sizes(shares, total))

        never_fewer = least_count(lambda total: least_risks(total).sum() <= risk, 1)
        always_enough = least_count(lambda total: least_risks(total).max() <= risk / len(promises), never_fewer)
        return least_lasting_count(
            lambda total: can_keep(sizes_from(_class_sizes(shares, total))), never_fewer, always_enough
        )

    largest = largest_plan(demand_of(shares))
    to_calibrate = rows_needed(sizes_of)
    to_train = rows_needed(lambda class_sizes: calibrating(class_sizes, largest))

    outcomes: list[tuple[int | None, float | None]] = [(None, None)] * len(promises)
    splits = None
    if rows is not None:
        class_sizes = _class_sizes(shares, rows)
        plan = plan_for(rows)
        splits = dict(sum(_split_classes(class_sizes, plan), Counter(train=0)))
        outcomes = _outcomes(claims.with_sizes(calibrating(class_sizes, plan)), risk)

    planned = [
        PlannedRate(
            _name_of(one, names),
            one.rate,
            math.ceil(negatives_needed(one.rate, confidence, 1) / one.size - 1e-9),
            math.ceil(_negatives_to_be_useful(one.rate, risk) / one.size),
            *outcome,
        )
        for one, outcome in zip(promises, outcomes, strict=True)
    ]
    from_the_top = (None, None) if budget.fnr or each_class else _from_the_top(shares, budget, confidence)
    return LabelPlan(confidence, planned, to_calibrate, to_train, splits, *from_the_top)


def _outcomes(claims: Claims, risk: float) -> list[tuple[int | None, float | None]]:
    """For each promise, the errors that it allows if it is certified, or else the lowest rate that it can keep."""
    lowest = lowest_rates(claims, risk)
    errors = allot(claims, risk).errors
    outcomes: list[tuple[int | None, float | None]] = []
    for rate, possible, allowed in zip(claims.rates.tolist(), lowest.tolist(), errors.tolist(), strict=True):
        if possible <= rate:
            outcomes.append((allowed, None))
        else:
            outcomes.append((None, possible if possible < 1 else None))
    return outcomes


def _class_sizes(shares: np.ndarray, total: int) -> np.ndarray:
    return np.diff(np.round(total * np.cumsum([0, *shares]))).astype(np.int64)


def _split_classes(class_sizes: np.ndarray, plan: SplitPlan) -> list[Counter[str]]:
    """For each class, the rows that each split would get."""
    total, found = int(class_sizes.sum()), []
    for size, share in zip(class_sizes.tolist(), plan.shares, strict=True):
        places = divide_stratum(range(size + 1), shares_to_draw(plan.calibration_size, ["validation"], total, total))
        drawn = Counter({name: len(own) for name, own in places.items()})
        drawn[NEGATIVES] = int(_more_of(size, drawn.total(), share - plan.shares[-1]))
        found.append(Counter(train=size - drawn.total(), **drawn))
    return found


def _more_of(sizes: Any, drawn: Any, share: float) -> np.ndarray:
    """The rows that `LabelledRows.hold_out_more` takes beyond those `drawn`, for so much more of a class."""
    return np.minimum(np.ceil(np.round(share * sizes, 9) - 0.5), np.subtract(sizes, drawn) - 1).clip(0).astype(np.int64)


@cache
def _negatives_to_be_useful(rate: float, risk: float) -> int:
    start = negatives_needed(rate, 1 - risk, 1)
    return least_count(lambda size: most_errors(size, rate, risk) + 1 >= _USEFUL_SHARE * rate * size, start)


def _from_the_top(shares: np.ndarray, budget: Budget, confidence: float) -> tuple[int | None, int | None]:
    """The smallest pool that certifies, and its labels: the sample, the errors, and half of the lowest cut's cases."""
    negatives = np.cumsum(shares)[:-1]
    pool = PoolBudget(
        per_cut(budget.fpr, len(negatives)), confidence, np.ceil(SAMPLE_SIZE * negatives - 0.5), SAMPLE_SIZE
    )
    if not pool.least_shares.all():
        return None, None
    size = pool.pool_size_for(0)
    cases = size * (1 - negatives[pool.cuts[0]])
    return SAMPLE_SIZE + size, SAMPLE_SIZE + round(cases / 2) + int((pool.errors(size) + 1).sum())


def _name_of(promise: Counted, names: list[str]) -> str:
    is_whole_side = len(promise.classes) == (len(names) - 1 - promise.cut if promise.is_miss else promise.cut + 1)
    among = "" if is_whole_side else f', among "{names[promise.classes[0]]}"'
    return f'{"misses" if promise.is_miss else "false alarms"} at "{names[promise.cut + 1]}"{among}'
