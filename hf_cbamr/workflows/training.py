"""One run of the recipe: plan, train, calibrate, evaluate, export and push."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from datasets import Dataset, DatasetDict

from ..artifacts.destination import ModelKind
from ..artifacts.staging import RANKER_FILE, SPLIT_LIST_FILE
from ..data.corrections import with_corrections
from ..data.describe import describe_cuts
from ..data.options import DataOptions
from ..data.splits import read_column, split_list, write_split_list
from ..evidence.delivery import check_prevalence
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows
from ..fitting.auto.search import Search
from ..fitting.fitting import Fit, Fitted, cross_fit, fit, fit_and_calibrate, taught_by
from ..fitting.options import NEVER_USED, WIDER_TYPES, RecipeArguments
from ..fitting.record import describe_run
from ..fitting.run_plan import plan_run, uses_of_splits
from ..fitting.runs import drop_training_state, push_run, refuse_other_runs, running
from ..fitting.settings import RunOptions
from ..fitting.unused import refuse_idle_weights, unused_in_training, warn_of_unused
from ..metrics.budget import per_cut
from ..models.processes import stopping_together
from ..planning.splits import draw_planned, record_of
from ..provenance.history import learnt_at
from ..provenance.seen import KEPT_APART, LEARNT, SeenRows
from ..provenance.splits import never_learnt, with_learnt_rows_in_train, without_shared_negatives
from ..ranker.evidence import WITHOUT_TEST, measure_ranker, write_rows
from ..ranker.exported import seen_by
from ..ranker.ranker import staged_ranker
from ..scorers.shared_scoring import on_first_process
from ..selection.teaching import with_chosen_rows
from ..signatures import workflow
from ..training.config import CBAMRConfig, budget_for
from ..training.teacher import load_teacher

logger = logging.getLogger(__name__)


@workflow(DataOptions, RecipeArguments, CBAMRConfig, without=NEVER_USED, types=WIDER_TYPES)
def train(
    dataset: Any, *, preset: Literal["auto", "fast", "accurate", "default", "paper"] | None = None, **options: Any
) -> Results | None:
    """Train a ranker, certify its thresholds, and write it with its card and report.

    Args:
        preset: A named set of these options (default: auto).

    Returns:
        The results, whose `ranker` is the new ranker. Of several processes, only the first returns them.
    """
    start, run = time.monotonic(), RunOptions.of(dataset, preset, options)
    is_auto, rows_are_new = run.preset == "auto", run.draft.recipe.rows_are_new  # which also joins the processes
    with stopping_together():
        rows, chosen_from = with_chosen_rows(run.read_rows(), run.data, rows_are_new)
        plan = plan_run(run, rows)
        splits, places = draw_planned(rows, plan, run.draft.recipe.decide_per)
        spec = run.choose_spec(splits["train"])
    refuse_other_runs(splits, spec)
    spec = spec.replace(load_best_model_at_end=False) if plan.selects is False else spec
    recipe, args, uses = spec.recipe, spec.args, uses_of_splits(plan, spec)
    refuse_idle_weights(spec)
    warn_of_unused(options, unused_in_training(spec, rows.listing.modality, is_auto))
    confidence = (
        None
        if recipe.calibration_size == 0 and "calibration" not in splits and not recipe.cross_fit
        else recipe.confidence
    )
    budget = budget_for(args, rows.names, confidence, recipe.rate_per, allow_uncertified=recipe.allow_uncertified)
    rates = per_cut(budget.fpr, len(rows.names) - 1)
    check_prevalence(recipe.prevalence, ~np.isnan(rates))
    deadline = start + 60 * (recipe.time_budget or 0)
    fitter: Fit = Search(run.chosen, deadline, fits=1 + (recipe.cross_fit or 0)) if is_auto else fit

    with running(args, RANKER_FILE, recipe.overwrite, ModelKind(rows.listing.modality, list(rows.names))):
        inherited = learnt_at(recipe.model) if recipe.pretrained else SeenRows()
        if recipe.teacher:
            teacher = load_teacher(recipe.teacher, splits["train"], args.device)
            fitter, inherited = taught_by(teacher, fitter), inherited + seen_by(teacher).learnt()
        if recipe.corrections:
            splits = with_corrections(splits, recipe.corrections, run.data.encoding)
            # The held-out rows keep the labels by which they were drawn, so corrected ones must not limit them.
            trained = set(read_column(splits["train"], "subject"))
            places = {subject: place for subject, place in places.items() if subject not in trained}
        inherited = without_shared_negatives(inherited, splits)
        splits, inherited = with_learnt_rows_in_train(splits, inherited, uses, recipe.rows_are_new)
        inherited += chosen_from
        if empty := [name for name, part in splits.items() if len(part) == 0]:
            raise ValueError(f"There are too few rows to fill the {' and '.join(empty)} split. Add rows or subjects.")
        logger.info("%s", describe_cuts(splits, rates))
        seen = inherited + record_of(splits, uses, places)
        test_rows = splits["test"] if uses["test"] == LEARNT else never_learnt(splits["test"], seen)
        if recipe.cross_fit:
            fitted, calibration_rows = cross_fit(fitter, splits, spec, budget, seen, uses, rows.seed)
        else:
            fitted, calibration_rows = fit_and_calibrate(fitter, splits, spec, budget, seen, uses)
        results = None
        with on_first_process() as is_first:
            if is_first:
                results = _measure_and_export(
                    run, fitted, calibration_rows, splits, test_rows, uses["test"] == KEPT_APART
                )
        if args.local_process_index == 0:  # each machine may have checkpoints of its own
            drop_training_state(args, options)
    if results is None:
        return None
    footer = f"The ranker and its report.html are in {args.output_dir}"
    return replace(results, footer=f"{footer}\nPushed to {push_run(args)}" if args.push_to_hub else footer)


def _measure_and_export(
    run: RunOptions,
    fitted: Fitted,
    calibration_rows: ScoredRows,
    splits: DatasetDict,
    test_rows: Dataset,
    is_apart: bool,
) -> Results:
    ranker, recipe, folder = fitted.ranker, fitted.spec.recipe, Path(fitted.spec.args.output_dir)
    test = calibration_rows if recipe.cross_fit and not is_apart else _scored(test_rows, fitted, calibration_rows)
    shared_rows = 0 if is_apart else len(test.labels)
    results = measure_ranker(
        ranker, test, shared_rows=shared_rows, prevalence=recipe.prevalence, calibration_rows=calibration_rows
    )
    extra = fitted.extra | ({WITHOUT_TEST: True} if test is calibration_rows else {})
    results = replace(results, run=describe_run(run, fitted), extra=extra)
    with staged_ranker(ranker, folder, results, overwrite=recipe.overwrite) as staging:
        write_rows(staging, results, test, thumbnails=recipe.thumbnails)
        write_split_list(split_list(splits), staging / SPLIT_LIST_FILE)
    return results


def _scored(rows: Dataset, fitted: Fitted, calibration_rows: ScoredRows) -> ScoredRows:
    """Test rows that set the thresholds have their scores already."""
    known = dict(zip(calibration_rows.ids, calibration_rows.cut_scores, strict=True))
    if not (ids := read_column(rows, "id")) or not known.keys() >= set(ids):
        return fitted.score(fitted.ranker, rows)
    return ScoredRows.from_dataset(rows, np.array([known[name] for name in ids]), fitted.ranker.labels)
