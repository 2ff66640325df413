"""One run of the similarity recipe: split by identity, train, set the threshold, measure and export."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, DatasetDict
from torch import nn
from transformers import set_seed

from ..artifacts.staging import VERIFIER_FILE
from ..data.splits import read_column
from ..fitting.migrations import migrate_checkpoint
from ..fitting.runs import drop_training_state, push_run, run_trainer, running, without_upload
from ..metrics.budget import Budget, distinct_rates
from ..metrics.calibration import Calibration, with_basis
from ..metrics.certification import advice_as_flags, decide_basis
from ..metrics.summary import tpr_key
from ..models.loading import load_model
from ..models.processors import fit_processor, keep_crop
from ..pairs.calibration import calibrate_pairs, identities_needed, pair_budget
from ..pairs.evaluation import evaluate_pairs
from ..pairs.identities import load_identities, locate
from ..pairs.items import Items
from ..pairs.scoring import PairScorer
from ..pairs.trainer import PairTrainer, dimension_names
from ..pairs.verifier import Verifier, describe_evidence, export
from ..pairs.whitening import whiten
from ..provenance.history import learnt_at, rows_of
from ..provenance.overlap import Overlap
from ..provenance.seen import LEARNT, SeenRows
from ..ranker.exported import record_rows
from ..training.frozen import FrozenBackbone
from ..training.last_blocks import only_last_blocks
from .similarity_options import RunArguments

RESULTS_VERSION = 1


class _Embedded(NamedTuple):
    embeddings: np.ndarray
    identities: list[int]


def train_and_export(args: RunArguments, loss: nn.Module, loss_settings: dict[str, Any]) -> None:
    """Leave a verifier, its card and results.json in `output_dir`."""
    with running(args, VERIFIER_FILE, args.overwrite):
        _train_and_export(args, loss, loss_settings)


def _train_and_export(args: RunArguments, loss: nn.Module, loss_settings: dict[str, Any]) -> None:
    splits = _load_splits(args)
    inherited = learnt_at(args.model) if args.pretrained else SeenRows()
    _refuse_learnt_identities(args, splits, inherited)
    learnt = inherited + rows_of(splits["train"], "train") + rows_of(splits["validation"], "validation")
    counts = _count_identities(splits)
    sources = _splits_for_threshold(args, splits)
    budget = _plan_budget(args, sources, counts)
    if args.should_save:
        print("Identities: " + ", ".join(f"{count:,} {split}" for split, count in counts.items()) + ".")

    verifier, backbone = untrained_verifier(args, splits["train"])
    untrained = _embed(verifier, splits["test"]) if args.should_save else None
    _train(verifier, backbone, splits, learnt, args, loss)
    if untrained is None:  # Only the first process measures and saves.
        return

    held_out = {split: _embed(verifier, rows) for split, rows in splits.items() if split != "train"}
    # Validation identities may have chosen the settings, so a threshold from them is never called certified.
    calibration = _calibrate([held_out[split] for split in sources or ["validation"]], budget, args)
    verifier.calibration = with_basis(calibration, decide_basis(has_full_record=learnt.is_complete))
    record_rows(verifier, learnt)

    results = {
        "format_version": RESULTS_VERSION,
        "fpr": args.target_fpr,
        "identities": counts,
        **_figures("validation", held_out["validation"], args.target_fpr),
        **_figures("test", held_out["test"], args.target_fpr),
        **_figures("untrained", untrained, args.target_fpr),
        **_rates_at(calibration.thresholds[0], held_out["test"]),
        "shares_test": "test" in sources,
        "settings": args.public_settings() | loss_settings,
    }
    _save(verifier, results, args)


def _count_identities(splits: DatasetDict) -> dict[str, int]:
    return {split: len(set(read_column(rows, "label"))) for split, rows in splits.items()}


def _plan_budget(args: RunArguments, sources: list[str], counts: dict[str, int]) -> Budget:
    """Raises before training if the splits in `sources` have too few identities for the rate."""
    confidence = args.confidence if sources else None
    num_pairs = sum(counts[split] for split in sources) // 2
    with advice_as_flags("--target_", ["other", "same"]):
        return pair_budget(Budget(args.target_fpr, confidence, if_short=args.if_short), num_pairs)


def _embed(verifier: Verifier, rows: Dataset) -> _Embedded:
    return _Embedded(verifier.embed(rows), read_column(rows, "label"))


def _save(verifier: Verifier, results: dict[str, Any], args: RunArguments) -> None:
    folder = Path(args.output_dir)
    export(verifier, folder, results, overwrite=args.overwrite)
    drop_training_state(args, args.chosen_saving_options())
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
    if not (args.finetune or _starts_from_a_verifier(args)):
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


def _calibrate(splits: list[_Embedded], budget: Budget, args: RunArguments) -> Calibration:
    embeddings = np.concatenate([split.embeddings for split in splits])
    identities = np.concatenate([split.identities for split in splits])
    [rate] = distinct_rates(budget.fpr)
    calibration = calibrate_pairs(
        embeddings, identities, rate, budget.confidence, allow_uncertified=args.allow_uncertified
    )
    if rate == args.target_fpr:
        return calibration
    # A stricter threshold keeps the promise too, and is nearer to the default rate.
    empirical = calibrate_pairs(embeddings, identities, args.target_fpr, None).thresholds
    return replace(calibration, thresholds=np.maximum(calibration.thresholds, empirical))


def _figures(name: str, rows: _Embedded, fpr: float) -> dict[str, float]:
    point = evaluate_pairs(rows.embeddings, rows.identities, fpr)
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
    counts = _count_identities(splits)
    missing = identities_needed(args.target_fpr, args.confidence) - counts["test"]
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
    if not _starts_from_a_verifier(args):
        # An orthogonal head that is wide enough keeps every cosine, so training starts from the backbone's embedding.
        nn.init.orthogonal_(head.weight)
        if head.bias is not None:
            nn.init.zeros_(head.bias)
    return Verifier(model, processor), backbone


def _starts_from_a_verifier(args: RunArguments) -> bool:
    """If so, the head is already trained."""
    return Path(args.model, VERIFIER_FILE).is_file()


def build_trainer(
    model: nn.Module, splits: Mapping[str, Any], args: RunArguments, loss: nn.Module, **options: Any
) -> PairTrainer:
    options |= {"loss": loss, "target_fpr": args.target_fpr, "items_per_identity": args.items_per_identity}
    return PairTrainer(
        model, without_upload(args), train_dataset=splits["train"], eval_dataset=splits["validation"], **options
    )


def _rates_at(threshold: float, test: _Embedded) -> dict[str, float]:
    items = Items.group(test.embeddings, test.identities)
    scorer = PairScorer(items, similarity=None)
    true_positives = sum(int(np.count_nonzero(scores > threshold)) for scores in scorer.positives().values())
    false_positives = sum(int(np.count_nonzero(block.scores > threshold)) for block in scorer.all_negatives())
    return {
        "test_threshold_tpr": true_positives / items.num_positives,
        "test_threshold_fpr": false_positives / items.num_negatives,
    }
