"""Plan a run's splits from its budget and its class counts, and say what they will certify."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from datasets import DatasetDict

from ..data.assemble import LabelledRows
from ..data.splits import NEGATIVES, read_column
from ..evidence.guarantee import percent
from ..metrics.actions import labels_as_decided
from ..metrics.allotment import is_kept
from ..metrics.budget import Budget
from ..metrics.certification import TooFewRowsError, certifiable_budget
from ..metrics.constraints import Side, claims_of, sides_without_scores
from ..metrics.split_plan import Demand, least_factor
from ..metrics.staircase import Staircase
from ..provenance.seen import LEARNT, SeenRows
from ..provenance.usable import UsableRows
from .split_plan import FOR_A_NETWORK, RowCounts, SplitPlan, choose_plan

logger = logging.getLogger(__name__)

Places = Mapping[str, tuple[float, float]]


def plan_split(
    rows: LabelledRows,
    budget: Budget,
    each: str | None = None,
    selects: bool | None = False,
    worth: float = FOR_A_NETWORK,
    decide_per: str = "row",
    **how: bool,
) -> SplitPlan:
    """The plan for these rows. The other arguments are those of `choose_plan`."""
    listing, confidence, num_classes = rows.listing, budget.confidence, len(rows.names)
    given, subjects = {row.split for row in listing.rows}, np.array(rows.subjects)
    labels = labels_as_decided(np.array(rows.ranks), subjects, decide_per, rows.reverse)
    selects = True if selects is None and "validation" in given else selects
    free = np.flatnonzero([row.split in (None, "train") for row in listing.rows])
    if "calibration" in given or confidence is None or not len(free):
        return SplitPlan(0.0, selects, has_given_test="test" in given, validates=how.get("validates", True))

    def sides_among(members: np.ndarray, staircase: Staircase | None = None) -> list[Side]:
        groups = {name: [listing.rows[row].groups[i] for row in members] for i, name in enumerate(listing.group_names)}
        return _sides(budget, num_classes, labels[members], subjects[members], groups, each, staircase)

    def keeps_all(plan: SplitPlan) -> bool:
        assigned, places = rows.hold_out_more(rows.assign(plan.calibration_size, plan.validates), plan.shares, labels)
        if not len(members := np.flatnonzero(np.isin(assigned, plan.calibrating_splits))):
            return False
        positions, shares = np.array([places.get(subject, (0, 1)) for subject in rows.subjects]).T
        staircase = Staircase.of(positions, shares, labels, num_classes).select(members)
        return bool(is_kept(claims_of(sides_among(members, staircase)), confidence).all())

    sides = sides_among(free)
    highest = np.array([one.highest for side in sides for one in side.constraints])
    demand = Demand(claims_of(sides), highest, np.bincount(labels[free], minlength=num_classes))
    return choose_plan(RowCounts(given, len(labels), demand, keeps_all), budget, selects, worth, **how)


def draw_planned(rows: LabelledRows, plan: SplitPlan, decide_per: str = "row") -> tuple[DatasetDict, Places]:
    """The splits, leaks of given ones included, and where each subject lies in their staircase."""
    labels = labels_as_decided(np.array(rows.ranks), np.array(rows.subjects), decide_per, rows.reverse)
    assigned, places = rows.hold_out_more(rows.assign(plan.calibration_size, plan.validates), plan.shares, labels)
    expected = ["validation"] * plan.validates + ["calibration"] * bool(plan.calibration_size)
    return rows.as_splits(assigned, expected), places


def record_of(splits: DatasetDict, uses: Mapping[str, int], places: Places) -> SeenRows:
    records = []
    for name, rows in splits.items():
        own = np.array([places.get(subject, (0, 0)) for subject in read_column(rows, "subject")], dtype=float)
        own[:, 0] *= name == NEGATIVES  # a row may have been moved from there
        records.append(replace(SeenRows.of(rows, name, uses[name] or LEARNT * (name == NEGATIVES)), places=own))
    return sum(records, SeenRows())


def settle_budget(usable: UsableRows, budget: Budget, each: str | None, decide_per: str) -> Budget:
    """The budget that the usable rows will be held to. Raises if they cannot keep it."""
    if (confidence := budget.confidence) is None:
        logger.info("There is no calibration split, so they will be empirical and promise no rate.")
        return budget
    everyone = usable.overlap.rows
    members = np.flatnonzero(usable.is_new & usable.is_evidence)
    names = everyone.dataset.features["label"].names
    labels = np.array(read_column(everyone.dataset, "label"))
    labels = labels_as_decided(labels, everyone.subject_numbers, decide_per, everyone.origin.reverse)[members]
    groups = {
        name: read_column(everyone.dataset.select(members), name) for name in everyone.dataset.features if name == each
    }
    subjects = everyone.subject_numbers[members]
    sides = _sides(budget, len(names), labels, subjects, groups, each, usable.staircase_of(members))
    claims = claims_of(sides)
    if is_kept(claims, confidence).all():
        logger.info("Every cut will be certified with %s confidence.", percent(confidence))
        return budget
    factor = least_factor(lambda by: is_kept(claims.with_sizes(by * claims.sizes), confidence).all(), 1e6)
    advice = f"These rates would take about {factor * len(everyone):,.0f} rows in all. " if factor else ""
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
    budget: Budget,
    num_classes: int,
    labels: np.ndarray,
    subjects: np.ndarray,
    groups: dict[str, Any],
    each: str | None,
    staircase: Staircase | None,
) -> list[Side]:
    if each not in (None, "class", *groups):
        raise ValueError(f"--certify_each takes class or a column of --group_columns, but is {each!r}.")
    values = labels if each == "class" else each and groups[each]
    return sides_without_scores(replace(budget, rate_per="subject"), labels, num_classes, subjects, values, staircase)
