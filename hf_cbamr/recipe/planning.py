"""Plan a run's splits from its budget and its class counts, and say what they will certify."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from datasets import Dataset

from ..data.assemble import LabelledRows
from ..data.checks import fingerprints_of, subjects_of
from ..data.seen import KEPT_APART, LEARNT
from ..data.splits import is_reversed, read_column
from ..evidence.guarantee import percent
from ..inference.calibrating import refuse_without_subjects
from ..metrics.actions import highest_per_subject
from ..metrics.budget import Budget
from ..metrics.certification import TooFewRowsError, certifiable_budget
from ..metrics.constraints import Side, sides_without_scores, sizes_and_rates
from ..metrics.split_plan import is_kept, least_factor
from ..training.config import budget_for
from .memo import Memo
from .options import FitSpec
from .settings import RunOptions
from .split_plan import RowCounts, SplitPlan, choose_plan

logger = logging.getLogger(__name__)


def uses_of_splits(plan: SplitPlan, spec: FitSpec) -> dict[str, int]:
    """What becomes of each split's rows. Those with 0 set the thresholds."""
    uses = {"train": LEARNT, "calibration": 0, "test": 0 if plan.pools and not plan.has_given_test else KEPT_APART}
    uses["validation"] = LEARNT if spec.args.load_best_model_at_end or not plan.pools else 0
    return {name: use or LEARNT for name, use in uses.items()} if spec.recipe.cross_fit else uses


def plan_run(run: RunOptions, rows: LabelledRows) -> SplitPlan:
    """Plan a run of `train`. `auto` keeps an earlier run's share if it can, so that its model serves again."""
    recipe, args, is_auto = run.draft.recipe, run.draft.args, run.preset == "auto"
    if recipe.decide_per == "subject":
        refuse_without_subjects(rows.subjects, rows.listing.subject_column)
    if is_auto and args.world_size > 1:
        raise ValueError(
            "--preset auto runs in one process. Start it with `hf-cbamr train`, or with --num_processes 1."
        )
    selects: bool | None = bool(args.load_best_model_at_end) and not (recipe.cross_fit or is_auto)
    if recipe.calibration_size is not None and not recipe.cross_fit:
        if not 0 <= recipe.calibration_size < 1:
            raise ValueError(f"calibration_size is a share of the rows, such as 0.1; found {recipe.calibration_size}.")
        return SplitPlan(recipe.calibration_size, selects, pools=False)
    if selects and not run.chosen.keys() & {"load_best_model_at_end", "metric_for_best_model"}:
        selects = False if run.preset == "fast" else None  # which is too short to overfit
    confidence = None if recipe.cross_fit else recipe.confidence
    budget = budget_for(args, rows.names, confidence, allow_uncertified=recipe.allow_uncertified)
    memo = Memo.of(run.draft).with_key(rows.names, rows.ranks, rows.subjects) if is_auto else None
    # The time, not the rows, bounds what a search can learn, so it spares rows as readily as a head does.
    plan = plan_split(
        rows,
        budget,
        recipe.certify_each,
        selects,
        recipe.frozen or is_auto,
        memo.read() if memo else None,
        recipe.decide_per,
    )
    if memo:
        memo.write(plan.held_out_share)
    return plan


def plan_split(
    rows: LabelledRows,
    budget: Budget,
    each: str | None = None,
    selects: bool | None = False,
    spares_rows: bool = False,
    earlier_share: float | None = None,
    decide_per: str = "row",
) -> SplitPlan:
    """The plan for these rows. The other arguments are those of `choose_plan`."""
    listing, confidence = rows.listing, budget.confidence
    given, labels, subjects = {row.split for row in listing.rows}, np.array(rows.ranks), np.array(rows.subjects)
    labels = _labels_as_decided(labels, subjects, decide_per, rows.reverse)
    selects = True if selects is None and "validation" in given else selects
    free = np.flatnonzero([row.split in (None, "train") for row in listing.rows])
    if "calibration" in given or confidence is None or not len(free):
        return SplitPlan(0.0, selects, has_given_test="test" in given)

    def counts_among(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        groups = {name: [listing.rows[row].groups[i] for row in members] for i, name in enumerate(listing.group_names)}
        return sizes_and_rates(_sides(budget, len(rows.names), labels[members], subjects[members], groups, each))

    def keeps_all(plan: SplitPlan) -> bool:
        members = np.flatnonzero(np.isin(rows.assign(plan.calibration_size), plan.calibrating_splits))
        return len(members) > 0 and bool(is_kept(*counts_among(members), confidence).all())

    counts = RowCounts(given, len(labels), len(free), *counts_among(free), keeps_all)
    return choose_plan(counts, budget, selects, spares_rows, earlier_share)


def settle_budget(rows: Dataset, budget: Budget, each: str | None, num_rows: int, decide_per: str = "row") -> Budget:
    """The budget that the calibration `rows` will be held to, of `num_rows` in all. Raises if they cannot keep it."""
    if (confidence := budget.confidence) is None:
        logger.info("There is no calibration split, so they will be empirical and promise no rate.")
        return budget
    names, labels = rows.features["label"].names, np.array(read_column(rows, "label"))
    groups = {name: read_column(rows, name) for name in rows.column_names if name == each}
    subjects = np.array(subjects_of(rows, fingerprints_of(rows)))
    labels = _labels_as_decided(labels, subjects, decide_per, is_reversed(rows))
    sides = _sides(budget, len(names), labels, subjects, groups, each)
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


def _labels_as_decided(labels: np.ndarray, subjects: np.ndarray, decide_per: str, reverse: bool) -> np.ndarray:
    """Where subjects are graded, each row counts with its subject's highest label."""
    numbers = np.unique(subjects, return_inverse=True)[1]
    return highest_per_subject(labels, numbers, reverse)[numbers] if decide_per == "subject" else labels


def _sides(
    budget: Budget, num_classes: int, labels: np.ndarray, subjects: np.ndarray, groups: dict[str, Any], each: str | None
) -> list[Side]:
    if each not in (None, "class", *groups):
        raise ValueError(f"--certify_each takes class or a column of --group_columns, but is {each!r}.")
    values = labels if each == "class" else each and groups[each]
    return sides_without_scores(replace(budget, rate_per="subject"), labels, num_classes, subjects, values)
