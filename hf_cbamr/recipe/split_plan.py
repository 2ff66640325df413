"""Choose how many rows to hold out, from counts alone. `train` and `plan` both ask here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.splits import HELD_OUT_SHARE
from ..metrics.budget import Budget
from ..metrics.split_plan import best_share

_SHARES = tuple(np.arange(20, 71, 5) / 100)
# Up to this share, training can also spare the validation rows to choose a checkpoint.
_MOST_SHARE_WITH_SELECTION = 0.35
_LEAST_CALIBRATION_SIZE = 0.05
# Whole subjects are drawn, so a split can come out a little smaller than its share.
_SHORTFALL = 0.98
MOST_HELD_OUT = float(max(_SHARES))


@dataclass(frozen=True)
class SplitPlan:
    """How a run uses its rows.

    Attributes:
        calibration_size: The share of all rows that the calibration split gets.
        selects: Whether validation rows choose the checkpoint. None leaves that to the settings.
        pools: Whether the validation and test rows that are drawn may also set the thresholds.
        held_out_share: The share of the rows that then sets them.
    """

    calibration_size: float
    selects: bool | None = None
    pools: bool = True
    has_given_test: bool = False
    held_out_share: float | None = None

    @property
    def calibrating_splits(self) -> list[str]:
        pooled = [*["validation"] * (not self.selects), *["test"] * (not self.has_given_test)]
        return ["calibration", *(pooled if self.pools else ())]


class RowCounts(NamedTuple):
    """What a plan needs to know of the rows.

    Attributes:
        given: The splits that the source has assigned.
        free: The rows that can still be assigned, of `rows` in all.
        sizes: For each promise, the independent ones among them.
        rates: Each promise's rate.
        keeps_all: Whether the splits that a plan would draw certify every promise.
    """

    given: Collection[str | None]
    rows: int
    free: int
    sizes: np.ndarray
    rates: np.ndarray
    keeps_all: Callable[[SplitPlan], bool | np.bool_]


def choose_plan(
    counts: RowCounts, budget: Budget, selects: bool | None, spares_rows: bool, earlier_share: float | None = None
) -> SplitPlan:
    """Hold out the share of the rows that certifies most, and then is expected to deliver most.

    If `selects` is None, validation rows choose the checkpoint only if the thresholds can spare them.
    """
    given, confidence = counts.given, budget.confidence
    assert confidence is not None
    drawn = HELD_OUT_SHARE * len({"test", "validation"} - set(given))

    def best(least: float, most: float) -> float:
        shares = tuple(share for share in _SHARES if least - 1e-9 <= share <= most + 1e-9)
        return best_share(
            lambda share: _SHORTFALL * share * counts.sizes,
            counts.rates,
            confidence,
            shares,
            spares_rows,
            earlier_share,
        )

    def choosing(selects: bool) -> float:
        return HELD_OUT_SHARE * (selects and "validation" not in given)

    def plan_for(share: float, selects: bool) -> SplitPlan:
        size = round((share - drawn + choosing(selects)) * counts.free / counts.rows, 4)
        return SplitPlan(size, selects, has_given_test="test" in given, held_out_share=float(share))

    will_select = bool(best(0, 1) <= _MOST_SHARE_WITH_SELECTION if selects is None else selects)
    most = MOST_HELD_OUT - choosing(will_select)
    share = best(drawn - choosing(will_select) + _LEAST_CALIBRATION_SIZE, most)
    if budget.if_short == "allow":
        return plan_for(share, will_select)
    # The estimate can be off by a few subjects, and the run would then stop.
    plans = [plan_for(one, will_select) for one in _SHARES if share - 1e-9 <= one <= most + 1e-9]
    plans += [plan_for(one, False) for one in _SHARES if one > most + 1e-9 and selects is None]
    return next(filter(counts.keeps_all, plans), plans[-1 if budget.if_short == "refuse" else 0])
