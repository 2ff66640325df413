"""Plan the splits of a run from its options, and say what becomes of each."""

from typing import Any

from ..data.assemble import LabelledRows
from ..data.splits import NEGATIVES
from ..planning.split_plan import FOR_A_HEAD, FOR_A_NETWORK, SplitPlan, worth_for_auto
from ..planning.splits import plan_split
from ..provenance.seen import KEPT_APART, LEARNT
from ..ranker.calibrating import refuse_without_subjects
from ..training.config import budget_for
from .options import FitSpec
from .settings import RunOptions


def uses_of_splits(plan: SplitPlan, spec: FitSpec) -> dict[str, int]:
    """What becomes of each split's rows. Those with 0 set the thresholds."""
    uses = {
        "train": LEARNT,
        "calibration": 0,
        NEGATIVES: 0,
        "test": 0 if plan.pools and not plan.has_given_test else KEPT_APART,
    }
    uses["validation"] = LEARNT if spec.args.load_best_model_at_end or not plan.pools else 0
    return {name: use or LEARNT for name, use in uses.items()} if spec.recipe.cross_fit else uses


def plan_run(run: RunOptions, rows: LabelledRows) -> SplitPlan:
    """Plan a run of `train`."""
    recipe, args, is_auto = run.draft.recipe, run.draft.args, run.preset == "auto"
    if recipe.decide_per == "subject":
        refuse_without_subjects(rows.subjects, rows.listing.subject_column)
    selects: bool | None = bool(args.load_best_model_at_end) and not (recipe.cross_fit or is_auto)
    if recipe.calibration_size is not None and not recipe.cross_fit:
        if not 0 <= recipe.calibration_size < 1:
            raise ValueError(f"calibration_size is a share of the rows, such as 0.1; found {recipe.calibration_size}.")
        return SplitPlan(
            recipe.calibration_size, selects, pools=False, validates=not is_auto or not recipe.calibration_size
        )
    if selects and not run.chosen.keys() & {"load_best_model_at_end", "metric_for_best_model"}:
        selects = False if run.preset == "fast" else None  # which is too short to overfit
    confidence, falls = None if recipe.cross_fit else recipe.confidence, run.conventions.staircase
    budget = budget_for(args, rows.names, confidence, allow_uncertified=recipe.allow_uncertified)
    worth = worth_for_auto(len(rows.ranks)) if is_auto else FOR_A_NETWORK
    worth = FOR_A_HEAD if recipe.frozen or (is_auto and not falls) else worth
    how: dict[str, Any] = {"each": recipe.certify_each, "decide_per": recipe.decide_per, "falls": falls}
    # `auto` sets training rows aside for its choices, and needs no validation split.
    return plan_split(rows, budget, selects=selects, worth=worth, validates=not (is_auto and falls), **how)
