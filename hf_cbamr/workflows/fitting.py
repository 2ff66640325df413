"""Train the model of a run: all of it, or a head on frozen features; once, or once per fold."""

import copy
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from datasets import Dataset, DatasetDict

from ..data.seen import SeenRows
from ..data.splits import assign_folds
from ..evidence.scored_rows import ScoredRows
from ..inference.calibrating import score_rows
from ..inference.ranker import Ranker
from ..inference.torch_scorer import CutScorer, ModelScorer
from ..losses import read_out
from ..training.config import CBAMRConfig
from ..training.export_check import check_weights
from ..training.frozen import FrozenBackbone, StandardizedHead
from ..training.inspection import few_rows
from ..training.last_blocks import only_last_blocks
from ..training.trainer import CBAMRTrainer
from .machine import warn_if_slow
from .presets import RecipeArguments
from .runs import resumes_release_1, run_trainer, without_upload
from .settings import build_model

logger = logging.getLogger(__name__)


class Fitted(NamedTuple):
    """`recipe` and `args` are as they were settled, `extra` goes into results.json, and `score` gives scored rows."""

    ranker: Ranker
    extra: dict[str, Any]
    steps: int
    precision: str
    recipe: RecipeArguments
    args: CBAMRConfig
    score: Callable[[Ranker, Dataset], ScoredRows] = score_rows


Fit = Callable[[DatasetDict, RecipeArguments, CBAMRConfig, SeenRows], Fitted]


def fit(splits: DatasetDict, recipe: RecipeArguments, args: CBAMRConfig, learnt: SeenRows) -> Fitted:
    """`learnt` are the rows that the model will have learnt from, for its checkpoints."""
    args = without_upload(args)
    train, validation = splits["train"], splits.get("validation")
    model, processor = build_model(recipe, args, train, whole_image=not resumes_release_1(args))
    labels, score = train.features["label"].names, score_rows
    if recipe.frozen:
        backbone = FrozenBackbone(model.to(args.device), processor, mirror=recipe.mirror)
        train, validation = backbone.features(train), validation and backbone.features(validation)
        if args.fairness:
            train.add_groups(splits["train"], args.fairness_column)
        head, score = StandardizedHead(backbone.head, train.features), backbone.score_rows  # type: ignore[assignment]
        trainer = CBAMRTrainer(head, args, dict, train, validation, labels=labels)
    else:
        args.pixel_window = None  # the processor has it
        trainer = CBAMRTrainer(model, args, None, train, validation, processor, labels=labels)
        warn_if_slow(ModelScorer(copy.deepcopy(model), processor), train, args)
    with only_last_blocks(
        model, recipe.trainable_blocks, repeats=args.augment == "none" or "text" in splits["train"].features
    ):
        fixed = {"trainable_blocks": recipe.trainable_blocks, "a teacher": bool(recipe.teacher)}
        metrics = run_trainer(trainer, splits, learnt, recipe.overwrite, fixed)
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    if recipe.frozen:
        sample = few_rows(splits["train"])
        expected = head(train.features[: len(sample)].to(args.device)).detach().cpu()
        head.fold()
        ranker = ranker_of(model, processor, labels, recipe, args)
        check_weights(read_out(args.loss, expected, len(labels), ranker.head), ranker.score(sample, progress=False))
    else:
        ranker = trainer.to_ranker()
        cast(CutScorer, ranker.scorer).mirror = recipe.mirror
    if args.device.type == "cuda":
        logger.info("Training took up to %.1f GiB of the GPU's memory.", torch.cuda.max_memory_allocated() / 2**30)
    speed = {name: metrics[name] for name in ("train_runtime", "train_samples_per_second")}
    return Fitted(ranker, speed, trainer.state.global_step, trainer.accelerator.mixed_precision, recipe, args, score)


def ranker_of(model: Any, processor: Any, labels: list[str], recipe: RecipeArguments, args: CBAMRConfig) -> Ranker:
    scorer = CutScorer(model, processor, len(labels), args.loss, args.head, mirror=recipe.mirror)
    return Ranker(scorer, None, labels=labels, loss=args.loss)


def score_out_of_fold(fit: Fit, rows: Dataset, recipe: RecipeArguments, args: CBAMRConfig, seed: int) -> ScoredRows:
    """Each row's scores from a model that trained on the other folds."""
    labels, folds = rows.features["label"].names, assign_folds(rows, recipe.cross_fit or 0, seed)
    scores = np.empty((len(rows), len(labels) - 1))
    for fold in range(folds.max() + 1):
        logger.info("Cross-fitting: fold %d of %d.", fold + 1, folds.max() + 1)
        with tempfile.TemporaryDirectory() as folder:
            own = copy.copy(args)
            own.output_dir, own.save_strategy, own.resume_from_checkpoint = folder, "no", None
            others = DatasetDict(train=rows.select(np.flatnonzero(folds != fold)))
            ranker = fit(others, replace(recipe, overwrite=False), own, SeenRows()).ranker
        scores[folds == fold] = ranker.score(rows.select(np.flatnonzero(folds == fold)))
    return ScoredRows.from_dataset(rows, scores, labels)
