"""One run of the recipe: plan, train, calibrate, evaluate, export and push."""

import logging
import shlex
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets

from ..artifacts.redaction import public_command, public_name
from ..artifacts.staging import RANKER_FILE, SPLIT_LIST_FILE, to_json
from ..data.benchmarks import BENCHMARKS
from ..data.corrections import with_corrections
from ..data.describe import describe_cuts
from ..data.options import DataOptions
from ..data.seen import KEPT_APART, LEARNT, SeenRows
from ..data.splits import is_reversed, modality_of_data, split_list, subject_column_of, write_split_list
from ..evidence.delivery import check_prevalence
from ..evidence.results import Results, RunInfo
from ..inference.calibrating import calibrate_ranker, give_thresholds, rows_for_thresholds
from ..inference.exported import record_rows, seen_by
from ..inference.overlap import Overlap
from ..inference.ranker import Ranker, staged_ranker
from ..metrics.budget import Budget, per_cut
from ..training.config import CBAMRConfig, budget_for, lowest_fpr
from ..training.history import learnt_at
from ..training.teacher import load_teacher, with_teacher_scores
from .auto.memo import Memo
from .auto.search import Search
from .fitting import Fit, Fitted, fit, score_out_of_fold
from .machine import describe_hardware
from .parsing import as_flags
from .planning import SplitPlan, settle_budget
from .presets import RecipeArguments, preset_settings, split_settings
from .release import WITHOUT_TEST, measure_ranker, write_rows
from .runs import drop_training_state, push_run, resumes_release_1, resumes_unchecked_run, running
from .settings import check_names, default_folder, load_run
from .unused import unused_in_training, warn_of_unused

logger = logging.getLogger(__name__)

_RECORDED_SETTINGS = (
    *("loss", "target_fpr", "target_fnr", "cuts", "optim", "learning_rate", "weight_decay", "num_train_epochs"),
    *("per_device_train_batch_size", "seed", "fairness", "pixel_window"),
)
_CBAMR_SETTINGS = ("sigma", "rank_by", "cache_size", "pointwise_weight")
_ASKS_FOR_SELECTION = {"load_best_model_at_end", "metric_for_best_model"}


def train(dataset: Any, *, preset: str = "default", **options: Any) -> Results | None:
    """`hf-cbamr train`: train, calibrate, evaluate, export and push. Only the first process returns results."""
    start, preset = time.monotonic(), "auto" if preset == "default" and options.get("time_budget") else preset
    flags = {"preset": None if preset == "default" else preset, **options, "hub_token": None}
    data = DataOptions.take(dataset, options)
    command = shlex.join(["hf-cbamr", "train", "--dataset", data.name, *as_flags(flags)])
    splits, recipe, args, uses, memo = _plan(data, preset, {"output_dir": default_folder(data, preset)} | options)
    modality = modality_of_data(splits["train"])
    warn_of_unused(options, unused_in_training(recipe, args, modality, is_auto=memo is not None))
    recipe.mirror &= modality == "image"
    labels = splits["train"].features["label"].names
    is_empirical = recipe.calibration_size == 0 and "calibration" not in splits and not recipe.cross_fit
    budget = budget_for(
        args,
        labels,
        None if is_empirical else recipe.confidence,
        recipe.rate_per,
        allow_uncertified=recipe.allow_uncertified,
    )
    check_prevalence(recipe.prevalence, ~np.isnan(per_cut(budget.fpr, len(labels) - 1)))
    deadline = start + 60 * (recipe.time_budget or 0)
    fitter: Fit = Search(options, memo, deadline, fits=1 + (recipe.cross_fit or 0)) if memo else fit

    with running(args, RANKER_FILE, recipe.overwrite):
        teacher = load_teacher(recipe.teacher, splits["train"], args.device) if recipe.teacher else None
        inherited = learnt_at(recipe.model) if recipe.pretrained else SeenRows()
        inherited += seen_by(teacher).learnt() if teacher else SeenRows()  # it shows in the teacher's scores
        splits = with_corrections(splits, recipe.corrections) if recipe.corrections else splits
        splits = _with_learnt_rows_in_train(splits, inherited, uses, recipe.rows_are_new)
        if empty := [name for name, rows in splits.items() if len(rows) == 0]:
            raise ValueError(f"There are too few rows to fill the {' and '.join(empty)} split. Add rows or subjects.")
        logger.info("%s", describe_cuts(splits, lowest_fpr(args), per_cut(budget.fpr, len(labels) - 1)))
        seen = sum((SeenRows.of(rows, name, uses[name]) for name, rows in splits.items()), inherited)
        test_rows = splits["test"] if uses["test"] == LEARNT else _never_learnt(splits["test"], seen)
        fitter = _taught_by(teacher, fitter) if teacher else fitter
        if recipe.cross_fit:
            fitted, setting = _cross_fit(fitter, splits, recipe, args, budget, seen, uses, data.split_seed)
        else:
            fitted, setting = _fit_and_calibrate(fitter, splits, recipe, args, budget, seen, uses)
        if not args.should_save:
            return None

        ranker, is_apart = fitted.ranker, uses["test"] == KEPT_APART
        ranker.manifest = replace(
            ranker.manifest, reverse=is_reversed(rows := splits["test"]), subject_column=subject_column_of(rows)
        )
        test = setting if recipe.cross_fit and not is_apart else fitted.score(ranker, test_rows)
        shared_rows = 0 if is_apart else len(test.labels)
        results = measure_ranker(
            ranker, test, shared_rows=shared_rows, prevalence=recipe.prevalence, calibration_rows=setting
        )
        extra = fitted.extra | ({WITHOUT_TEST: True} if test is setting else {})
        results = replace(results, run=_describe_run(command, data, fitted), extra=extra)
        with staged_ranker(ranker, Path(args.output_dir), results, overwrite=recipe.overwrite) as staging:
            write_rows(staging, results, test, thumbnails=recipe.thumbnails)
            write_split_list(split_list(splits), staging / SPLIT_LIST_FILE)
        drop_training_state(args, options)
        footer = f"The ranker and its report.html are in {args.output_dir}"
        return replace(results, footer=f"{footer}\nPushed to {push_run(args)}" if args.push_to_hub else footer)


def _plan(
    data: DataOptions, preset: str, chosen: dict[str, Any]
) -> tuple[DatasetDict, RecipeArguments, CBAMRConfig, dict[str, int], Memo | None]:
    """The splits, the settings, what becomes of each split's rows, and for a search its memo."""
    check_names(chosen)
    with warnings.catch_warnings(action="ignore"):  # the final settings warn
        recipe, args = split_settings(preset_settings(preset, "image", chosen))
    is_release_1 = resumes_release_1(args)
    if is_release_1 and recipe.calibration_size is None:
        return _plan(data, preset, chosen | {"calibration_size": 0.1})
    if resumes_unchecked_run(args) and not recipe.allow_uncertified:
        return _plan(data, preset, chosen | {"allow_uncertified": True})

    selects: bool | None = bool(args.load_best_model_at_end) and not recipe.cross_fit
    is_planned = recipe.calibration_size is None or bool(recipe.cross_fit)
    if selects and is_planned and not chosen.keys() & _ASKS_FOR_SELECTION:
        selects = False if preset == "fast" else None  # which is too short to overfit
    confidence = None if recipe.cross_fit else recipe.confidence
    memo = (
        Memo.for_options({"time_budget": recipe.time_budget} | chosen, args.device.type) if preset == "auto" else None
    )
    if memo and args.world_size > 1:
        raise ValueError(
            "--preset auto runs in one process. Start it with `hf-cbamr train`, or with --num_processes 1."
        )
    # The time, not the rows, bounds what a search can learn, so it spares rows as readily as a head does.
    selects, spares_rows = False if memo else selects, recipe.frozen or bool(memo)
    plan = SplitPlan(
        partial(budget_for, args, confidence=confidence, allow_uncertified=recipe.allow_uncertified),
        recipe.certify_each,
        selects,
        spares_rows,
        memo,
    )
    splits, settings = load_run(
        data,
        preset,
        chosen,
        calibration_size=plan if is_planned else recipe.calibration_size,
        link_copies=not is_release_1,
        keeps_batch=is_release_1,
        keep_leaks=True,
    )
    recipe, args = split_settings(settings | ({"load_best_model_at_end": False} if plan.selects is False else {}))
    # With a given --calibration_size, only those rows set thresholds.
    uses = {"train": LEARNT, "calibration": 0, "test": 0 if is_planned and not plan.has_given_test else KEPT_APART}
    uses["validation"] = LEARNT if args.load_best_model_at_end or not is_planned else 0
    if recipe.cross_fit:
        uses = {name: use or LEARNT for name, use in uses.items()}
    return splits, recipe, args, uses, memo


def _taught_by(teacher: Ranker, fitter: Fit) -> Fit:
    def fit_student(splits: DatasetDict, *others: Any) -> Fitted:
        return fitter(DatasetDict(splits | {"train": with_teacher_scores(splits["train"], teacher)}), *others)

    return fit_student


def _with_learnt_rows_in_train(
    splits: DatasetDict, inherited: SeenRows, uses: dict[str, int], rows_are_new: bool
) -> DatasetDict:
    """What the base model or the teacher has learnt can neither set thresholds nor test them."""
    if not (len(inherited) or inherited.is_lost):
        return splits
    kept, moved = DatasetDict(splits), {}
    for name in sorted(splits.keys() - {"train"}):
        is_barred = inherited.used_as(LEARNT)
        if name == "validation" and uses[name] == LEARNT:  # rows that chose that model may choose this one
            is_barred &= ~inherited.in_split(name)
        (overlap := Overlap.of(inherited, splits[name])).basis(rows_are_new)
        if (is_learnt := overlap.among(is_barred)).any():
            moved[name], kept[name] = (splits[name].select(np.flatnonzero(one)) for one in (is_learnt, ~is_learnt))
    if not moved:
        return splits
    setting = [name for name in kept if not uses[name]]
    if any(len(kept[name]) for name in setting):  # these splits are pooled, so any but the test may go
        kept = DatasetDict({n: rows for n, rows in kept.items() if len(rows) or n == "test" or n not in setting})
    if emptied := [name for name in moved if name in kept and not len(kept[name])]:
        raise ValueError(
            f"The base model or the teacher has already learnt from every row in: {', '.join(emptied)}. "
            "Split the data as its run did, or add rows that it has not met."
        )
    counts = ", ".join(f"{len(rows):,} from {name}" for name, rows in moved.items())
    advice = " The first run's --split_seed would keep its held-out rows." if moved.keys() != {"validation"} else ""
    warnings.warn(
        "The base model or the teacher has already learnt from some held-out rows, so they were moved to train: "
        f"{counts}.{advice}",
        stacklevel=3,
    )
    return DatasetDict(kept | {"train": concatenate_datasets([splits["train"], *moved.values()])})


def _never_learnt(test: Dataset, seen: SeenRows) -> Dataset:
    """A given test split can share subjects or inputs with the rows that train."""
    is_learnt = Overlap.of(seen, test).among(seen.used_as(LEARNT))
    if is_learnt.all():
        raise ValueError(
            "The given splits leak: every test row shares a subject or an input with the rows that train or choose the "
            "model. Pool the rows, to have them split by subject."
        )
    if is_learnt.any():
        warnings.warn(
            f"The given splits leak: {is_learnt.sum():,} test rows share a subject or an input with the rows that "
            "train or choose the model, and are left out of every figure.",
            stacklevel=3,
        )
    return test.select(np.flatnonzero(~is_learnt))


def _fit_and_calibrate(
    fit: Fit,
    splits: DatasetDict,
    recipe: RecipeArguments,
    args: CBAMRConfig,
    budget: Budget,
    seen: SeenRows,
    uses: dict[str, int],
) -> tuple[Fitted, Any]:
    sources = [name for name in splits if not uses[name]] or ["validation"]
    rows = concatenate_datasets([splits[name] for name in (splits if budget.confidence else sources)])
    is_usable = rows_for_thresholds(Overlap.of(seen, rows), budget, quiet=True)
    logger.info("The thresholds will be set on %s rows: %s.", f"{is_usable.sum():,}", ", ".join(sources))
    budget = settle_budget(rows.select(np.flatnonzero(is_usable)), budget, recipe.certify_each, len(rows))
    fitted = fit(splits, recipe, args, seen.learnt())
    if not args.should_save:
        return fitted, None
    record_rows(fitted.ranker, seen)
    return fitted, calibrate_ranker(
        fitted.ranker, rows, budget, each=recipe.certify_each, quiet=True, rows_are_new=True, score=fitted.score
    )


def _cross_fit(
    fit: Fit,
    splits: DatasetDict,
    recipe: RecipeArguments,
    args: CBAMRConfig,
    budget: Budget,
    seen: SeenRows,
    uses: dict[str, int],
    seed: int,
) -> tuple[Fitted, Any]:
    rows = concatenate_datasets([splits[name] for name in splits if uses[name] == LEARNT])
    logger.info("The thresholds will be estimated from all %s training rows, and not certified.", f"{len(rows):,}")
    scored = score_out_of_fold(fit, rows, recipe, args, seed)
    fitted = fit(DatasetDict(train=rows), recipe, args, seen.learnt())
    record_rows(fitted.ranker, seen)
    give_thresholds(fitted.ranker, scored, budget, "cross-fitted", recipe.certify_each)
    return fitted, scored


def _describe_run(command: str, data: DataOptions, fitted: Fitted) -> RunInfo:
    recipe, args = fitted.recipe, fitted.args
    names = _RECORDED_SETTINGS + (_CBAMR_SETTINGS if args.loss == "cbamr" else ())
    recorded = {name: getattr(getattr(args, name), "value", getattr(args, name)) for name in names}
    recorded |= {"head": fitted.ranker.head, "image_size": recipe.image_size, "steps": fitted.steps}
    recorded |= {"trainable_blocks": recipe.trainable_blocks, "teacher": recipe.teacher and public_name(recipe.teacher)}
    recorded |= {name: fitted.precision == name for name in ("bf16", "fp16")}
    names_of = {
        "--dataset": public_name(data.name),
        "--model": public_name(recipe.model),
        "--teacher": recorded["teacher"],
    }
    return RunInfo(
        public_command(command, names_of),
        names_of["--dataset"],
        names_of["--model"],
        recipe.pretrained,
        terms=BENCHMARKS[data.name].terms if data.name in BENCHMARKS else None,
        hardware=describe_hardware(args.device, args.world_size),
        settings=to_json({name: value for name, value in recorded.items() if value is not None}),
    )
