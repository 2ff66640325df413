"""One run of the similarity recipe: split by identity, train, set the threshold, measure and export."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch import nn
from transformers import TrainingArguments, set_seed

from ..artifacts.redaction import public_name
from ..artifacts.staging import VERIFIER_FILE
from ..data.splits import read_column
from ..fitting.migrations import migrate_checkpoint
from ..fitting.runs import drop_training_state, push_run, run_trainer, running, without_upload
from ..metrics.budget import DEFAULT_FPR, Budget, distinct_rates, if_short
from ..metrics.calibration import Calibration, with_basis
from ..metrics.certification import advice_as_flags, decide_basis
from ..metrics.inputs import check_rate
from ..metrics.risk import negatives_needed
from ..metrics.summary import tpr_key
from ..models.loading import load_model
from ..models.preprocessing import AUGMENTATIONS
from ..models.processors import fit_processor, keep_crop
from ..pairs.calibration import calibrate_pairs, pair_budget
from ..pairs.evaluation import evaluate_pairs
from ..pairs.identities import load_identities, locate
from ..pairs.items import Items, check_count
from ..pairs.scoring import PairScorer
from ..pairs.trainer import PairTrainer, dimension_names
from ..pairs.verifier import Verifier, describe_evidence, export
from ..pairs.whitening import whiten
from ..provenance.history import learnt_at, rows_of
from ..provenance.overlap import Overlap
from ..provenance.seen import LEARNT, SeenRows
from ..ranker.exported import record_rows
from ..training.config import option
from ..training.frozen import FrozenBackbone
from ..training.last_blocks import only_last_blocks

RESULTS_VERSION = 1
DEFAULT_MODEL = "timm/resnet18.a1_in1k"
DEFAULT_IMAGE_SIZE = 112
_SAVING = ("save_strategy", "save_steps", "save_total_limit")


@dataclass
class RunArguments(TrainingArguments):
    """`TrainingArguments` with defaults for a small set of identities, and what a run needs beside them."""

    dataset: str | None = option(None, "orl, or a folder or archive with one folder of images per identity.")
    data_dir: str | None = option(None, "Where the ORL faces are. By default $HF_CBAMR_DATA/orl.")
    validation_size: float = option(0.2, "The share of identities for choosing settings.")
    test_size: float = option(0.3, "The share of identities for the reported figures.")
    calibration_size: float | None = option(
        None,
        "The share of identities that alone sets the threshold; with 0 it is only empirical. By default the test "
        "identities set it, with as many more as its rate needs.",
    )
    split_seed: int = option(42, "The seed of the splits, apart from training's.")
    skip_unreadable: bool = option(False, "Leave out and count unreadable images.")
    model: str = option(DEFAULT_MODEL, "A Hub id, a folder or a timm architecture.")
    pretrained: bool = option(True, "Start from the model's published weights.")
    frozen: bool = option(False, "Train only the head, on features that are computed once. This is the default.")
    trainable_blocks: int | None = option(None, "Train this many of the backbone's last blocks too.")
    finetune: bool = option(False, "Train all of the backbone too. Few identities overfit it.")
    image_size: int | None = option(None, "The input's side in pixels: 112 for the default model, else its own.")
    embedding_dim: int = option(512, "The width of the embedding.")
    target_fpr: float = option(DEFAULT_FPR, "The false positive rate to train, calibrate and report for.")
    confidence: float = option(0.95, "The confidence of the guarantee.")
    allow_uncertified: bool = option(False, "Go on if there are too few identities for the rate.")
    rows_are_new: bool = option(
        False, "Vouch that the base model, if it is a verifier, has not learnt these identities."
    )
    items_per_identity: int = option(4, "How many images of one identity enter a batch together.")
    augment: str = option("light", "The augmentation of images, if the backbone trains.", choices=list(AUGMENTATIONS))
    overwrite: bool = option(False, "Replace a finished run in --output_dir.")

    num_train_epochs: float = option(10.0, "The number of passes over the training images.")
    per_device_train_batch_size: int = option(40, "The images in each process's batch.")
    learning_rate: float = option(1e-3, "The peak learning rate of AdamW.")
    warmup_steps: float = option(0.15, "The number of warm-up steps, or below 1 their share of all steps.")

    def __post_init__(self) -> None:
        if self.dataset is None or self.output_dir is None:
            raise ValueError("Name the data with --dataset and the run's folder with --output_dir.")
        self._if_short = if_short(self.target_fpr, self.allow_uncertified)
        self.target_fpr = check_rate(self.target_fpr, "--target_fpr")
        self.confidence = check_rate(self.confidence, "--confidence")
        check_count(self.embedding_dim, "--embedding_dim", 2)
        if self.frozen + self.finetune + (self.trainable_blocks is not None) > 1:
            raise ValueError("--frozen, --trainable_blocks and --finetune each say how much to train. Give one.")
        self.frozen = not self.finetune and self.trainable_blocks is None
        if not (self.pretrained or self.finetune):
            raise ValueError("A backbone with random weights has to be trained: add --finetune to --no_pretrained.")
        self.image_size = self.image_size or (DEFAULT_IMAGE_SIZE if self.model == DEFAULT_MODEL else None)
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()


def train_and_export(args: RunArguments, loss: nn.Module, loss_settings: dict[str, Any]) -> None:
    """Leave a verifier, its card and results.json in `output_dir`."""
    with running(args, VERIFIER_FILE, args.overwrite):
        _train_and_export(args, loss, loss_settings)


def _train_and_export(args: RunArguments, loss: nn.Module, loss_settings: dict[str, Any]) -> None:
    splits = _load_splits(args)
    inherited = learnt_at(args.model) if args.pretrained else SeenRows()
    _refuse_learnt_identities(args, splits, inherited)
    learnt = inherited + rows_of(splits["train"], "train") + rows_of(splits["validation"], "validation")
    identities = {split: read_column(rows, "label") for split, rows in splits.items()}
    counts = {split: len(set(labels)) for split, labels in identities.items()}
    sources = _splits_for_threshold(args, splits)
    with advice_as_flags("--target_", ["other", "same"]):
        budget = Budget(args.target_fpr, args.confidence if sources else None, if_short=args._if_short)
        budget = pair_budget(budget, sum(counts[name] for name in sources) // 2)
    if args.should_save:
        print("Identities: " + ", ".join(f"{count:,} {split}" for split, count in counts.items()) + ".")

    verifier, backbone = untrained_verifier(args, splits["train"])
    untrained = verifier.embed(splits["test"]) if args.should_save else None
    _train(verifier, backbone, splits, learnt, args, loss)
    if not args.should_save:
        return

    embeddings = {split: verifier.embed(rows) for split, rows in splits.items() if split != "train"}
    # Validation identities may have chosen the settings, so a threshold from them is never called certified.
    setting = sources or ["validation"]
    calibration = _calibrate(
        np.concatenate([embeddings[name] for name in setting]),
        np.concatenate([identities[name] for name in setting]),
        budget,
        args,
    )
    verifier.calibration = with_basis(calibration, decide_basis(has_full_record=learnt.is_complete))
    record_rows(verifier, learnt)

    results: dict[str, Any] = {"format_version": RESULTS_VERSION, "fpr": args.target_fpr, "identities": counts}
    results |= _figures("validation", embeddings["validation"], identities["validation"], args.target_fpr)
    results |= _figures("test", embeddings["test"], identities["test"], args.target_fpr)
    results |= _figures("untrained", untrained, identities["test"], args.target_fpr)
    results |= _rates_at(calibration.thresholds[0], Items.group(embeddings["test"], identities["test"]))
    results["shares_test"] = "test" in sources
    results["settings"] = _settings(args) | loss_settings
    folder = Path(args.output_dir)
    export(verifier, folder, results, overwrite=args.overwrite)
    drop_training_state(args, [name for name in _SAVING if getattr(args, name) != getattr(RunArguments, name)])
    print(describe_evidence(results, verifier.calibration), f"Saved to {folder}.", sep="\n")
    if args.push_to_hub:
        print(push_run(args))


def _refuse_learnt_identities(args: RunArguments, splits: DatasetDict, inherited: SeenRows) -> None:
    if not (len(inherited) or inherited.is_lost):
        return
    for split in splits.keys() & {"calibration", "test"}:
        overlap = Overlap.of(inherited, splits[split], rows_are_new=args.rows_are_new)
        overlap.basis()
        if overlap.among(inherited.used_as(LEARNT)).any():
            raise ValueError(f"{args.model} has learnt from {split} identities. Use its run's --split_seed and sizes.")


def _splits_for_threshold(args: RunArguments, splits: DatasetDict) -> list[str]:
    """The test identities help to set the threshold, unless the user has named a share for that."""
    names = ["calibration", "test"] if args.calibration_size is None else ["calibration"]
    return [name for name in names if name in splits]


def _train(
    verifier: Verifier,
    backbone: FrozenBackbone,
    splits: DatasetDict,
    learnt: SeenRows,
    args: RunArguments,
    loss: nn.Module,
) -> None:
    if not (args.finetune or Path(args.model, VERIFIER_FILE).is_file()):
        whiten(backbone.head, backbone.features(splits["train"]))
    if args.frozen:
        features = {split: backbone.features(splits[split]) for split in ("train", "validation")}
        trainer = build_trainer(backbone.head, features, args, loss, data_collator=dict)
    else:
        trainer = build_trainer(
            verifier.model, splits, args, loss, processing_class=verifier.processor, augment=args.augment
        )
    with only_last_blocks(verifier.model, args.trainable_blocks, repeats=args.augment == "none"):
        run_trainer(trainer, splits, learnt, args.overwrite, {"trainable_blocks": args.trainable_blocks})
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)


def _calibrate(embeddings: np.ndarray, identities: np.ndarray, budget: Budget, args: RunArguments) -> Calibration:
    [rate] = distinct_rates(budget.fpr)
    calibration = calibrate_pairs(
        embeddings, identities, rate, budget.confidence, allow_uncertified=args.allow_uncertified
    )
    if rate == args.target_fpr:
        return calibration
    # A stricter threshold keeps the promise too, and is nearer to the default rate.
    empirical = calibrate_pairs(embeddings, identities, args.target_fpr, None).thresholds
    return replace(calibration, thresholds=np.maximum(calibration.thresholds, empirical))


def _figures(name: str, embeddings: Any, identities: list[Any], fpr: float) -> dict[str, float]:
    point = evaluate_pairs(embeddings, identities, fpr)
    assert point.interval is not None
    tpr, low, high = point.interval
    key = f"{name}_{tpr_key(fpr)}"
    return {key: tpr, f"{key}_low": low, f"{key}_high": high, f"{name}_auc": point.auc}


def _load_splits(args: RunArguments) -> DatasetDict:
    """By default, training gives up identities to the threshold only if that makes its rate certifiable."""
    sizes = {"validation_size": args.validation_size, "test_size": args.test_size}
    source = locate(str(args.dataset), args.data_dir)
    load = partial(load_identities, source, seed=args.split_seed, skip_unreadable=args.skip_unreadable, **sizes)
    splits = load(calibration_size=args.calibration_size or 0.0)
    counts = {split: len(set(read_column(rows, "label"))) for split, rows in splits.items()}
    missing = 2 * negatives_needed(args.target_fpr, args.confidence, 1) - counts["test"]
    if args.calibration_size is not None or not 0 < missing <= counts["train"] / 2:
        return splits
    with warnings.catch_warnings(action="ignore"):  # the first load has warned
        return load(calibration_size=missing / sum(counts.values()))


def untrained_verifier(args: RunArguments, rows: Dataset) -> tuple[Verifier, FrozenBackbone]:
    """The model that training starts from, and its backbone."""
    set_seed(args.seed)
    model, processor = load_model(
        args.model,
        modality="image",
        output_names=dimension_names(args.embedding_dim),
        image_size=args.image_size,
        pretrained=args.pretrained,
    )
    whole_image = migrate_checkpoint(args.output_dir, args.resume_from_checkpoint).whole_image
    processor = fit_processor(processor, rows, None, whole_image=whole_image, model=model)
    if not whole_image:
        keep_crop(processor)
    backbone = FrozenBackbone(model.to(args.device), processor)
    head = backbone.head
    if not Path(args.model, VERIFIER_FILE).is_file():  # whose head is already trained
        # An orthogonal head that is wide enough keeps every cosine, so training starts from the backbone's embedding.
        nn.init.orthogonal_(head.weight)
        if head.bias is not None:
            nn.init.zeros_(head.bias)
    return Verifier(model, processor), backbone


def build_trainer(
    model: nn.Module, splits: Mapping[str, Any], args: RunArguments, loss: nn.Module, **options: Any
) -> PairTrainer:
    options |= {"loss": loss, "target_fpr": args.target_fpr, "items_per_identity": args.items_per_identity}
    return PairTrainer(
        model, without_upload(args), train_dataset=splits["train"], eval_dataset=splits["validation"], **options
    )


def _rates_at(threshold: float, items: Items) -> dict[str, float]:
    scorer = PairScorer(items, None)
    accepted = sum(int(np.count_nonzero(scores > threshold)) for scores in scorer.positives().values())
    false = sum(int(np.count_nonzero(scores > threshold)) for scores, _, _ in scorer.all_negatives())
    return {"test_threshold_tpr": accepted / items.num_positives, "test_threshold_fpr": false / items.num_negatives}


def _settings(args: RunArguments) -> dict[str, Any]:
    """What shaped the run. results.json is uploaded, so it gets no local paths."""
    private = ("data_dir", "overwrite")
    names = [*RunArguments.__annotations__, "seed", "max_steps"]
    settings = {name: getattr(args, name) for name in names if name not in private}
    return settings | {name: public_name(settings[name]) for name in ("dataset", "model")}
