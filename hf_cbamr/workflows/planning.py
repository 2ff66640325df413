"""Plan a run's splits from its budget and its class counts, and say what they will certify."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets

from ..data.describe import cut_names
from ..data.rows import Listing
from ..data.splits import HELD_OUT_SHARE, read_column
from ..evidence.guarantee import percent
from ..metrics.budget import Budget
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

    def __call__(self, names: list[str], ranks: list[int], subjects: list[str], listing: Listing) -> float:
        budget, given = self.budget_for(names), {row.split for row in listing.rows}
        self.has_given_test = "test" in given
        if self.selects is None and "validation" in given:
            self.selects = True
        if "calibration" in given or budget.confidence is None:
            return 0.0
        free = np.flatnonzero([row.split in (None, "train") for row in listing.rows])
        if not len(free):
            return 0.0
        groups = {name: [listing.rows[row].groups[i] for row in free] for i, name in enumerate(listing.group_names)}
        sides = _sides(budget, len(names), np.array(ranks)[free], np.array(subjects)[free], groups, self.each)
        sizes, rates = sizes_and_rates(sides)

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

        if self.selects is None:
            self.selects = best(0, 1) <= _MOST_SHARE_WITH_SELECTION
        drawn = HELD_OUT_SHARE * len({"test", "validation"} - given)
        choosing = HELD_OUT_SHARE * (self.selects and "validation" not in given)
        share = best(drawn - choosing + _LEAST_CALIBRATION_SIZE, max(_SHARES) - choosing)
        if memo:
            memo.write(share)
        return round((share - drawn + choosing) * len(free) / len(ranks), 4)


def announce(splits: Mapping[str, Dataset], sources: list[str], budget: Budget, each: str | None) -> None:
    """Say what the rows of the splits `sources` will certify, and what would certify the rest."""
    rows = concatenate_datasets([splits[name] for name in sources])
    logger.info("The thresholds will be set on %s rows: %s.", f"{len(rows):,}", ", ".join(sources))
    if (confidence := budget.confidence) is None:
        logger.info("There is no calibration split, so they will be empirical and promise no rate.")
        return
    names, labels = rows.features["label"].names, np.array(read_column(rows, "label"))
    groups = {name: read_column(rows, name) for name in rows.column_names if name == each}
    sides = _sides(budget, len(names), labels, np.array(read_column(rows, "subject")), groups, each)
    sizes, rates = sizes_and_rates(sides)
    cuts = np.array([side.original_cut(constraint.cut) for side in sides for constraint in side.constraints])
    short = sorted(set(cuts[~is_kept(sizes, rates, confidence)].tolist()))
    if sound := sorted(set(cuts.tolist()) - set(short)):
        logger.info("Cut(s) %s will be certified with %s confidence.", sound, percent(confidence))
    if not short:
        return
    ways = []
    if factor := least_factor(lambda by: is_kept(sizes, by * rates, confidence).all(), 1 / rates.max()):
        ways.append(f"a rate of {percent(np.ceil(1000 * factor * rates.max()) / 1000)}")
    if factor := least_factor(lambda by: is_kept(by * sizes, rates, confidence).all(), 1e6):
        ways.append(f"about {factor * sum(map(len, splits.values())):,.0f} rows in all")
    logger.warning(
        "Cut(s) %s will not be certified (%s): too few independent rows. That would take %s. --cuts leaves cuts out, "
        "--labels a+b merges classes, and --cross_fit 5 estimates thresholds from all rows.",
        *(
            short,
            "; ".join(cut_names(names)[cut] for cut in short),
            " or ".join(ways) or "rows of each class and group",
        ),
    )


def _sides(
    budget: Budget, num_classes: int, labels: np.ndarray, subjects: np.ndarray, groups: dict[str, Any], each: str | None
) -> list[Side]:
    if each not in (None, "class", *groups):
        raise ValueError(f"--certify_each takes class or a column of --group_columns, but is {each!r}.")
    values = labels if each == "class" else each and groups[each]
    return sides_without_scores(replace(budget, rate_per="subject"), labels, num_classes, subjects, values)
