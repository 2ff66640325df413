"""Plan a run's splits from its budget and its class counts, and say what they will certify."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset

from ..data.checks import fingerprints_of, subjects_of
from ..data.rows import Listing
from ..data.splits import HELD_OUT_SHARE, read_column
from ..evidence.guarantee import percent
from ..metrics.budget import Budget
from ..metrics.certification import TooFewRowsError, certifiable_budget
from ..metrics.constraints import Side, sides_without_scores, sizes_and_rates
from ..metrics.split_plan import best_share, is_kept, least_factor
from .auto.memo import Memo

logger = logging.getLogger(__name__)

_SHARES = tuple(np.arange(20, 71, 5) / 100)
# Up to this share, training can also spare the validation rows to choose a checkpoint.
_MOST_SHARE_WITH_SELECTION = 0.35
_LEAST_CALIBRATION_SIZE = 0.05
# Whole subjects are drawn, so a split can come out a little smaller than its share.
_SHORTFALL = 0.98


@dataclass
class SplitPlan:
    """Called by the loader with the rows, it returns `calibration_size` and settles what the other splits are for.

    `selects` is whether validation rows choose the checkpoint; None leaves that to the plan. With a `memo`, the
    share of an earlier run on these rows is kept where it can be, so that its model serves again.
    """

    budget_for: Callable[[list[str]], Budget]
    each: str | None
    selects: bool | None
    frozen: bool = False
    memo: Memo | None = None
    has_given_test: bool = False

    def __call__(
        self,
        names: list[str],
        ranks: list[int],
        subjects: list[str],
        listing: Listing,
        draw: Callable[[float], list[str]],
    ) -> float:
        budget, given = self.budget_for(names), {row.split for row in listing.rows}
        self.has_given_test = "test" in given
        if self.selects is None and "validation" in given:
            self.selects = True
        if "calibration" in given or budget.confidence is None:
            return 0.0
        free = np.flatnonzero([row.split in (None, "train") for row in listing.rows])
        if not len(free):
            return 0.0

        def sides_among(rows: np.ndarray) -> list[Side]:
            groups = {name: [listing.rows[row].groups[i] for row in rows] for i, name in enumerate(listing.group_names)}
            return _sides(budget, len(names), np.array(ranks)[rows], np.array(subjects)[rows], groups, self.each)

        sizes, rates = sizes_and_rates(sides_among(free))
        memo = self.memo and self.memo.about(names, ranks, subjects)
        earlier = memo.read() if memo else None

        def best(least: float, most: float) -> float:
            shares = tuple(share for share in _SHARES if least - 1e-9 <= share <= most + 1e-9)
            return best_share(
                lambda share: _SHORTFALL * share * sizes,
                rates,
                budget.confidence or 0,
                shares,
                self.frozen,
                earlier,
            )

        drawn = HELD_OUT_SHARE * len({"test", "validation"} - given)

        def choosing(selects: bool | None) -> float:
            return HELD_OUT_SHARE * bool(selects and "validation" not in given)

        def size_of(share: float, selects: bool | None) -> float:
            return round((share - drawn + choosing(selects)) * len(free) / len(ranks), 4)

        def certifies_all(share: float, selects: bool | None) -> bool:
            setting = ["calibration", *([] if selects else ["validation"]), *([] if self.has_given_test else ["test"])]
            rows = np.flatnonzero(np.isin(draw(size_of(share, selects)), setting))
            return len(rows) > 0 and bool(is_kept(*sizes_and_rates(sides_among(rows)), budget.confidence or 0).all())

        may_give_up_selection = self.selects is None
        if self.selects is None:
            self.selects = best(0, 1) <= _MOST_SHARE_WITH_SELECTION
        most = max(_SHARES) - choosing(self.selects)
        share = best(drawn - choosing(self.selects) + _LEAST_CALIBRATION_SIZE, most)
        if budget.if_short != "allow":  # The estimate can be off by a few subjects, and the run would then stop.
            plans = [(one, self.selects) for one in _SHARES if share - 1e-9 <= one <= most + 1e-9]
            plans += [(one, False) for one in _SHARES if one > most + 1e-9 and may_give_up_selection]
            otherwise = plans[-1 if budget.if_short == "refuse" else 0]  # a refusal names the lowest rates
            share, self.selects = next((plan for plan in plans if certifies_all(*plan)), otherwise)
        if memo:
            memo.write(share)
        return size_of(share, self.selects)


def settle_budget(rows: Dataset, budget: Budget, each: str | None, num_rows: int) -> Budget:
    """The budget that the calibration `rows` will be held to, of `num_rows` in all. Raises if they cannot keep it."""
    if (confidence := budget.confidence) is None:
        logger.info("There is no calibration split, so they will be empirical and promise no rate.")
        return budget
    names, labels = rows.features["label"].names, np.array(read_column(rows, "label"))
    groups = {name: read_column(rows, name) for name in rows.column_names if name == each}
    sides = _sides(budget, len(names), labels, np.array(subjects_of(rows, fingerprints_of(rows))), groups, each)
    sizes, rates = sizes_and_rates(sides)
    if is_kept(sizes, rates, confidence).all():
        logger.info("Every cut will be certified with %s confidence.", percent(confidence))
        return budget
    factor = least_factor(lambda by: is_kept(by * sizes, rates, confidence).all(), 1e6)
    advice = f"These rates would take about {factor * num_rows:,.0f} rows in all. " if factor else ""
    advice += (
        "--cuts leaves cuts out, --labels a+b merges classes, and --cross_fit 5 estimates thresholds from all rows."
    )
    if budget.if_short == "allow":
        logger.warning("Some cuts will not be certified: there are too few independent rows. %s", advice)
    try:
        return certifiable_budget(budget, sides)
    except TooFewRowsError as error:
        raise ValueError(f"{error.with_flags('--target_', names)} {advice}") from None


def _sides(
    budget: Budget, num_classes: int, labels: np.ndarray, subjects: np.ndarray, groups: dict[str, Any], each: str | None
) -> list[Side]:
    if each not in (None, "class", *groups):
        raise ValueError(f"--certify_each takes class or a column of --group_columns, but is {each!r}.")
    values = labels if each == "class" else each and groups[each]
    return sides_without_scores(replace(budget, rate_per="subject"), labels, num_classes, subjects, values)
