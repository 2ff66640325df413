"""One run of the recipe: train, calibrate, evaluate, export and push."""

import copy
import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import DatasetDict

from ..artifacts.staging import RANKER_FILE, SPLIT_LIST_FILE, to_json
from ..data.benchmarks import BENCHMARKS
from ..data.describe import describe_cuts
from ..data.options import DataOptions
from ..data.splits import read_column, write_split_list
from ..evidence.measure import measure
from ..evidence.results import Results, RunInfo
from ..inference.calibrating import calibrate_ranker, score_rows
from ..inference.ranker import Ranker, staged_ranker
from ..inference.torch_scorer import ModelScorer
from ..losses import resolve_head
from ..metrics.budget import Budget
from ..metrics.calibration import negatives_needed
from ..training.config import CBAMRConfig
from ..training.frozen import FrozenBackbone, StandardizedHead
from ..training.trainer import CBAMRTrainer
from .machine import describe_hardware, warn_if_slow
from .parsing import as_flags
from .presets import RecipeArguments, split_settings
from .release import public_name, write_rows
from .runs import check_run, push_run, run_trainer, without_upload
from .settings import build_model, default_folder, load_run

logger = logging.getLogger(__name__)

_RECORDED_SETTINGS = (
    *("loss", "target_fpr", "optim", "learning_rate", "weight_decay", "num_train_epochs"),
    *("per_device_train_batch_size", "seed", "bf16", "fairness"),
)
_CBAMR_SETTINGS = ("sigma", "rank_by", "cache_size", "pointwise_weight")


def train(dataset: Any, *, preset: str = "default", **options: Any) -> Results | None:
    """`hf-cbamr train`: train, calibrate, evaluate, export and push. Only the first process returns results."""
    flags = {"preset": None if preset == "default" else preset, **options, "hub_token": None}
    data = DataOptions.take(dataset, options)
    command = shlex.join(["hf-cbamr", "train", "--dataset", data.name, *as_flags(flags)])
    splits, settings = load_run(data, preset, options)
    recipe, args = split_settings({"output_dir": default_folder(data, preset)} | settings)
    budget = Budget(args.target_fpr, recipe.confidence if "calibration" in splits else None)
    check_run(args, RANKER_FILE, recipe.overwrite)
    if empty := [name for name, rows in splits.items() if len(rows) == 0]:
        raise ValueError(f"There are too few rows to fill the {' and '.join(empty)} split. Add rows or subjects.")
    _announce(splits, budget)
    ranker, speed, steps = _fit(splits, recipe, args)
    if not args.should_save:
        return None

    calibrate_ranker(ranker, score_rows(ranker, splits.get("calibration", splits["validation"])), budget)
    names = _RECORDED_SETTINGS + (_CBAMR_SETTINGS if args.loss == "cbamr" else ())
    recorded = {name: getattr(getattr(args, name), "value", getattr(args, name)) for name in names}
    recorded |= {"head": ranker.head, "image_size": recipe.image_size, "steps": steps}
    run = RunInfo(
        command,
        public_name(data.name),
        public_name(recipe.model),
        recipe.pretrained,
        terms=BENCHMARKS[data.name].terms if data.name in BENCHMARKS else None,
        hardware=describe_hardware(args.device, args.world_size),
        settings=to_json({name: value for name, value in recorded.items() if value is not None}),
    )
    test = score_rows(ranker, splits["test"])
    results = replace(measure(test, ranker.calibration), run=run, extra=speed)
    with staged_ranker(ranker, Path(args.output_dir), results, overwrite=recipe.overwrite) as staging:
        write_rows(staging, results, test, thumbnails=recipe.thumbnails)
        write_split_list(splits, staging / SPLIT_LIST_FILE)
    footer = f"The ranker and its report.html are in {args.output_dir}"
    return replace(results, footer=f"{footer}\nPushed to {push_run(args)}" if args.push_to_hub else footer)


def _announce(splits: DatasetDict, budget: Budget) -> None:
    logger.info("%s", describe_cuts(splits, budget.fpr))
    if budget.confidence is None:
        logger.info("There is no calibration split, so the thresholds will be empirical and promise no rate.")
        return
    labels, subjects = (read_column(splits["calibration"], column) for column in ("label", "subject"))
    cuts = range(len(splits["train"].features["label"].names) - 1)
    needed = negatives_needed(budget.fpr, budget.confidence, len(cuts))
    negatives = [
        len({subject for label, subject in zip(labels, subjects, strict=True) if label <= cut}) for cut in cuts
    ]
    if short := [cut for cut in cuts if negatives[cut] < needed]:
        logger.warning(
            "Cut(s) %s will not be certified at FPR %g, which takes %d independent calibration negatives. Raise "
            "--calibration_size or --target_fpr to change that.",
            *(short, budget.fpr, needed),
        )


def _fit(splits: DatasetDict, recipe: RecipeArguments, args: CBAMRConfig) -> tuple[Ranker, dict[str, float], int]:
    """The trained ranker, how fast it trained, and for how many steps."""
    args = without_upload(args)
    # Batch normalisation cannot train on a single row.
    args.dataloader_drop_last |= len(splits["train"]) % args.train_batch_size == 1 and len(splits["train"]) > 1
    model, processor = build_model(recipe, args, splits["train"])
    labels = splits["train"].features["label"].names
    if recipe.frozen:
        backbone = FrozenBackbone(model.to(args.device), processor, splits["train"])
        with args.main_process_first():
            train, validation = backbone.features(splits["train"]), backbone.features(splits["validation"])
        head = StandardizedHead(backbone.head, train.features)
        trainer = CBAMRTrainer(head, args, dict, train, validation, labels=labels)
    else:
        trainer = CBAMRTrainer(model, args, None, splits["train"], splits["validation"], processor, labels=labels)
        warn_if_slow(ModelScorer(copy.deepcopy(model), processor), splits["train"], args)
    metrics = run_trainer(trainer, splits, recipe.overwrite)
    if recipe.frozen:
        head.fold()
        ranker = Ranker(model, processor, labels=labels, loss=args.loss, head=resolve_head(args.loss, args.head))
    else:
        ranker = trainer.to_ranker()
    speed = {name: metrics[name] for name in ("train_runtime", "train_samples_per_second")}
    return ranker, speed, trainer.state.global_step
