"""Choose how many rows of each class to hold out, from counts alone. `train` and `plan` both ask here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.splits import HELD_OUT_SHARE, NEGATIVES
from ..metrics.budget import Budget
from ..metrics.split_plan import Demand, falling_shares, rise_of_rates, worth_of_shares

_SHARES = tuple(np.arange(20, 81, 5) / 100)
# Up to this share, training can also spare the validation rows to choose a checkpoint.
_MOST_SHARE_WITH_SELECTION = 0.35
_LEAST_CALIBRATION_SIZE, _MOST_SHARE_OF_RELEASE_2 = 0.05, 0.7
MOST_HELD_OUT = float(max(_SHARES))
# Recall grows with the logarithms of the training rows and of the rate that a threshold reaches, in about these ratios.
FOR_A_NETWORK, FOR_A_HEAD = 0.5, 0.2


def worth_for_auto(rows: int) -> float:
    """With few rows, each one teaches much. With many, the time limits what it learns."""
    return float(np.clip(FOR_A_NETWORK * (3000 / rows) ** 0.4, 0.25, 0.9))


@dataclass(frozen=True)
class SplitPlan:
    """How a run uses its rows.

    Attributes:
        calibration_size: The share of all rows that the calibration split gets.
        selects: Whether validation rows choose the checkpoint. None leaves that to the settings.
        pools: Whether the validation and test rows that are drawn may also set the thresholds.
        shares: For each class, the share of its free rows that then sets them. What lies above the last is `NEGATIVES`.
        validates: Whether a validation split is drawn.
    """

    calibration_size: float
    selects: bool | None = None
    pools: bool = True
    has_given_test: bool = False
    shares: tuple[float, ...] = ()
    validates: bool = True

    @property
    def calibrating_splits(self) -> list[str]:
        splits = ["calibration"]
        if not self.pools:
            return splits
        if not self.selects:
            splits.append("validation")
        if not self.has_given_test:
            splits.append("test")
        return [*splits, NEGATIVES]


class RowCounts(NamedTuple):
    """What a plan needs to know of the rows.

    Attributes:
        given: The splits that the source has assigned.
        rows: Their number. Those that can still be assigned are in `demand`.
        keeps_all: Whether the splits that a plan would draw certify every promise.
    """

    given: Collection[str | None]
    rows: int
    demand: Demand
    keeps_all: Callable[[SplitPlan], bool | np.bool_]


def choose_plan(
    counts: RowCounts, budget: Budget, selects: bool | None, worth: float, validates: bool = True, falls: bool = True
) -> SplitPlan:
    """Hold out the shares that certify most, and then are expected to deliver most.

    Args:
        selects: If None, validation rows choose the checkpoint only if the thresholds can spare them.
        worth: That of training rows, such as `FOR_A_NETWORK`.
        falls: Whether higher classes may give up less. An unfinished run of release 2 held out one share of all.
    """
    given = counts.given
    demand = counts.demand
    confidence = budget.confidence
    assert confidence is not None
    draws_validation = validates and "validation" not in given
    drawn_splits = int("test" not in given) + int(draws_validation)
    drawn = HELD_OUT_SHARE * drawn_splits

    def plans(selects: bool, levels: Collection[float]) -> list[SplitPlan]:
        """Those whose lowest class gives up one of the `levels`."""
        choosing = HELD_OUT_SHARE if selects and draws_validation else 0
        least = max(drawn - choosing + _LEAST_CALIBRATION_SIZE, min(_SHARES))
        most = (MOST_HELD_OUT if falls else _MOST_SHARE_OF_RELEASE_2) - choosing
        found = []
        for level in levels:
            if not least - 1e-9 <= level <= most + 1e-9:
                continue
            for shares in falling_shares(demand, level, least) if falls else [(level,) * len(demand.class_sizes)]:
                size = (shares[-1] - drawn + choosing) * int(demand.class_sizes.sum()) / counts.rows
                found.append(SplitPlan(round(size, 4), selects, True, "test" in given, shares, validates))
        return found

    def best(among: list[SplitPlan]) -> SplitPlan:
        return max(among, key=lambda plan: worth_of_shares(demand, plan.shares, confidence, worth))

    will_select = selects
    if will_select is None:
        will_select = best(plans(False, _SHARES) + plans(True, _SHARES)).shares[0] <= _MOST_SHARE_WITH_SELECTION
    options = plans(will_select, _SHARES)
    chosen = best(options)
    if budget.if_short == "allow":
        return chosen
    # The estimate can be off by a few subjects, and the run would then stop.
    larger = [one for one in options if np.greater_equal(one.shares, chosen.shares).all()]
    larger += plans(False, [level for level in _SHARES if level > options[-1].shares[0] and selects is None])
    for plan in [chosen, *larger]:
        if counts.keeps_all(plan):
            return plan
    if budget.if_short == "refuse":  # whose message then names the lowest rates
        return larger[-1]
    rises = [rise_of_rates(demand, plan.shares, confidence) for plan in larger]
    return best([plan for plan, rise in zip(larger, rises, strict=True) if rise == min(rises)])


def largest_plan(demand: Demand) -> SplitPlan:
    """The most that `auto` holds out, where no split is given."""
    shares = falling_shares(demand, MOST_HELD_OUT, min(_SHARES))[-1]
    return SplitPlan(round(shares[-1] - HELD_OUT_SHARE, 4), False, shares=shares, validates=False)
