"""One run of the recipe: train, calibrate, evaluate, export and push."""

import copy
import hashlib
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from transformers import set_seed

from ..data.describe import describe_cuts
from ..data.splits import read_column, write_split_list
from ..hub.evaluation import score_rows
from ..hub.push import check_credentials, push_folder
from ..hub.release import RunInfo, is_finished, write_release
from ..hub.staging import SPLIT_LIST_FILE
from ..losses import output_names, resolve_head
from ..metrics.calibration import negatives_needed
from ..metrics.inputs import check_rate
from ..metrics.summary import PAPER_FPRS
from ..models.loading import load_model
from .checkpoints import last_whole_checkpoint
from .config import CBAMRConfig
from .machine import describe_hardware, warn_if_slow
from .presets import RecipeArguments
from .trainer import CBAMRTrainer

logger = logging.getLogger(__name__)

_RECORDED_SETTINGS = (
    *("loss", "target_fpr", "optim", "learning_rate", "weight_decay", "num_train_epochs"),
    *("per_device_train_batch_size", "seed", "bf16", "fairness"),
)
_CBAMR_SETTINGS = ("sigma", "rank_by", "cache_size", "pointwise_weight")


@dataclass(frozen=True)
class Provenance:
    """What the model card says of a run's origin."""

    command: str
    dataset: str
    terms: str | None = None


def modality_of_data(dataset: Dataset) -> str:
    return "image" if "image" in dataset.column_names else "text"


def digest_of(splits: Mapping[str, Dataset]) -> str:
    """Changes when a row is added, removed, relabelled or moved to another split."""
    rows = [
        (name, [read_column(splits[name], column) for column in ("id", "label", "subject")]) for name in sorted(splits)
    ]
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def build_model(recipe: RecipeArguments, args: CBAMRConfig, train: Dataset) -> tuple[Any, Any]:
    """The model with a seeded new head for the objective, and its processor."""
    set_seed(args.seed)
    names = output_names(args.loss, train.features["label"].names, resolve_head(args.loss, args.head))
    return load_model(
        recipe.model,
        modality=modality_of_data(train),
        output_names=names,
        image_size=recipe.image_size,
        pretrained=recipe.pretrained,
    )


def check_run(recipe: RecipeArguments, args: CBAMRConfig) -> None:
    """Refuse now what would otherwise fail, or destroy a result, only after training."""
    check_rate(recipe.confidence, "confidence")
    folder = args.output_dir
    if is_finished(folder) and not recipe.overwrite:
        raise FileExistsError(f"{folder} holds a finished run. Choose another --output_dir, or add --overwrite.")
    if last_whole_checkpoint(folder) and not (args.resume_from_checkpoint or recipe.overwrite):
        raise FileExistsError(
            f"{folder} holds checkpoints of an unfinished run. Add --resume_from_checkpoint to go on with it, or "
            "--overwrite to start again."
        )
    if args.push_to_hub:
        if args.hub_revision:
            raise ValueError("A ranker is pushed to the main branch. Leave out --hub_revision.")
        check_credentials(_repo_id(args), args.hub_token, private=args.hub_private_repo)


def _repo_id(args: CBAMRConfig) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


def _announce(splits: DatasetDict, recipe: RecipeArguments, args: CBAMRConfig) -> None:
    logger.info("%s", describe_cuts(splits, args.target_fpr))
    if "calibration" not in splits:
        logger.info("There is no calibration split, so the thresholds will be empirical and promise no rate.")
        return
    labels, subjects = (read_column(splits["calibration"], column) for column in ("label", "subject"))
    cuts = range(len(splits["train"].features["label"].names) - 1)
    needed = negatives_needed(args.target_fpr, recipe.confidence, len(cuts))
    negatives = [
        len({subject for label, subject in zip(labels, subjects, strict=True) if label <= cut}) for cut in cuts
    ]
    if short := [cut for cut in cuts if negatives[cut] < needed]:
        logger.warning(
            "Cut(s) %s will not be certified at FPR %g, which takes %d independent calibration negatives. Raise "
            "--calibration_size or --target_fpr to change that.",
            *(short, args.target_fpr, needed),
        )


def _train(splits: DatasetDict, recipe: RecipeArguments, args: CBAMRConfig) -> tuple[CBAMRTrainer, dict[str, float]]:
    args = copy.copy(args)
    args.push_to_hub = False  # Trainer would upload checkpoints and pickles; the clean export is pushed instead
    # Batch normalisation cannot train on a single row.
    args.dataloader_drop_last |= len(splits["train"]) % args.train_batch_size == 1 and len(splits["train"]) > 1
    model, processor = build_model(recipe, args, splits["train"])
    labels = splits["train"].features["label"].names
    trainer = CBAMRTrainer(model, args, None, splits["train"], splits["validation"], processor, labels=labels)
    # With other splits, a resumed model might have trained on its calibration or test rows.
    trainer.data_signature = {"the splits' digest": digest_of(splits)}

    checkpoint = args.resume_from_checkpoint
    if checkpoint == "latest":
        checkpoint = last_whole_checkpoint(args.output_dir)
        logger.info("Resuming from %s.", checkpoint or "the start, as there is no whole checkpoint")
    elif not checkpoint and recipe.overwrite and args.should_save:
        for stale in Path(args.output_dir).glob("checkpoint-[0-9]*"):
            shutil.rmtree(stale)
    warn_if_slow(trainer)
    return trainer, trainer.train(checkpoint).metrics


def run_recipe(
    splits: DatasetDict, recipe: RecipeArguments, args: CBAMRConfig, provenance: Provenance
) -> dict[str, Any] | None:
    """Leave the exported ranker and its evidence in `args.output_dir`. Only the first process returns results."""
    if empty := [name for name, rows in splits.items() if len(rows) == 0]:
        raise ValueError(f"There are too few rows to fill the {' and '.join(empty)} split. Add rows or subjects.")
    _announce(splits, recipe, args)
    trainer, training = _train(splits, recipe, args)
    if not trainer.is_world_process_zero():
        return None

    if "calibration" in splits:
        ranker = trainer.to_ranker(splits["calibration"], confidence=recipe.confidence)
    else:
        ranker = trainer.to_ranker(splits["validation"], confidence=None)
    names = _RECORDED_SETTINGS + (_CBAMR_SETTINGS if args.loss == "cbamr" else ())
    settings = {name: getattr(getattr(args, name), "value", getattr(args, name)) for name in names}
    settings |= {"head": ranker.head, "image_size": recipe.image_size, "steps": trainer.state.global_step}
    run = RunInfo(
        command=provenance.command,
        dataset=provenance.dataset,
        base_model=recipe.model,
        pretrained=recipe.pretrained,
        terms=provenance.terms,
        hardware=describe_hardware(args.device, args.world_size),
        fprs=sorted({*PAPER_FPRS, args.target_fpr}),
        settings={name: value for name, value in settings.items() if value is not None},
        extra_results={name: training[name] for name in ("train_runtime", "train_samples_per_second")},
    )
    test = score_rows(ranker, splits["test"])
    results = write_release(
        args.output_dir, ranker, test=test, run=run, thumbnails=recipe.thumbnails, overwrite=recipe.overwrite
    )
    write_split_list(splits, Path(args.output_dir, SPLIT_LIST_FILE))
    return results


def push_run(args: CBAMRConfig) -> str:
    return push_folder(args.output_dir, _repo_id(args), token=args.hub_token, private=args.hub_private_repo)
