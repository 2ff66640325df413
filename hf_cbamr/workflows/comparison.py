"""Compare losses or settings over seeds and folds."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.writing import writing_to
from ..data.options import DataOptions
from ..data.splits import modality_of_data
from ..losses import resolve_head
from ..metrics.budget import per_cut
from ..metrics.summary import PAPER_FPRS
from ..training.config import budget_for
from ..training.trainer import CBAMRTrainer
from .comparing.folds import make_folds
from .comparing.output import refuse_others_files, write_comparison
from .comparing.runs import Runs
from .comparing.study import Entry, grid, run_study
from .machine import describe_hardware
from .parsing import typed_settings
from .presets import split_settings
from .settings import SETTINGS, default_folder, load_run
from .unused import unused_in_training, warn_of_unused

# Each run ends on its last step: a small validation split is too noisy to pick a checkpoint by.
_DEFAULTS = {"eval_strategy": "no", "logging_strategy": "no", "calibration_size": 0}
_FOR_RANKERS = (
    *("calibration_size", "confidence", "target_fnr", "certify_each", "rate_per", "cross_fit", "prevalence"),
    *("corrections", "thumbnails", "mirror", "teacher", "allow_uncertified", "rows_are_new"),
)
_NOT_PER_ENTRY = {"seed", "output_dir", "calibration_size", "frozen", "mirror", "teacher", "time_budget"}


def compare(
    dataset: Any,
    *,
    preset: str = "default",
    losses: Sequence[str] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    folds: int = 1,
    sweep: Sequence[str] = (),
    tune: Sequence[str] = (),
    fpr: Sequence[float] = PAPER_FPRS,
    split: str = "test",
    _peers: Mapping[str, type[CBAMRTrainer]] | None = None,
    **options: Any,
) -> str | None:
    """`hf-cbamr compare`: write a table and a plot with paired intervals. The first process returns the table."""
    if unused := sorted({"seed", "overwrite", "push_to_hub", "resume_from_checkpoint"} & options.keys()):
        raise ValueError(f"compare does not take --{unused[0]}. It takes --seeds, always resumes, and exports nothing.")
    if preset == "auto":
        raise ValueError("--preset auto chooses by the clock, so its runs are not alike. Compare with another preset.")
    data, frozen = DataOptions.take(dataset, options), options.get("frozen", False)
    splits, settings = load_run(data, preset, _DEFAULTS | options)
    if data.group_columns and not any("fairness" in text for text in (*options, *(losses or ()), *sweep, *tune)):
        warn_of_unused(["group_columns"], {"without --fairness": ["group_columns"]})
    for_rankers = {"in a comparison, which sets no thresholds": _FOR_RANKERS}
    warn_of_unused(
        options, for_rankers | unused_in_training(*split_settings(settings), modality_of_data(splits["train"]))
    )
    folder = Path(settings.get("output_dir") or default_folder(data, "compare"))
    rows, parts = make_folds(splits, folds, data.split_seed)

    def candidates(loss: str, own: dict[str, str]) -> list[dict[str, Any]]:
        resolve_head(loss, own.get("head", settings.get("head")))
        return [settings | typed_settings(tuned | own) | {"loss": loss} for tuned in _grid_of(tune)]

    if "loss" in options and losses:
        warn_of_unused(options, {"beside --losses": ["loss"]})
    entries, runs = [], Runs(rows, folder / "runs")
    for text in losses or ([options["loss"]] if "loss" in options else ["ce", "fh", "cbamr"]):
        loss, _, assignments = text.partition(":")
        for swept in _grid_of(sweep):
            own = dict(_assignment(part) for part in assignments.split(",") if part)
            if both := sorted(own.keys() & swept.keys()):
                raise ValueError(f"{both[0]} is set in --losses {text} and in --sweep. Give it in one of them.")
            own |= swept
            ignored = unused_in_training(*split_settings(settings), modality_of_data(rows))
            warn_of_unused({*own, *_grid_of(tune)[0]}, ignored)
            name = " ".join([loss, *(f"{name}={value}" for name, value in own.items())])
            entries.append(Entry(name, candidates(loss, own), runs))
    # A benchmark's outside objectives, each as a trainer that stands in for that of `fh`.
    for name, trainer_class in (_peers or {}).items():
        entries.append(Entry(name, candidates("fh", {}), Runs(rows, folder / "runs", trainer_class)))
    args, labels = split_settings(settings)[1], runs.label_names
    is_on = ~np.isnan(per_cut(budget_for(args, labels, None).fpr, len(labels) - 1))
    with writing_to(folder) if args.should_save else nullcontext(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* will have no effect with")  # the losses share one set of settings
        refuse_others_files(folder)
        results = run_study(entries, parts, list(dict.fromkeys(seeds)), fpr, split=split, cut_weights=is_on)
        record = {"dataset": data.name, "seeds": seeds, "folds": folds, "frozen": frozen, "split": split}
        record |= {"tuned": _grid_of(tune), "hardware": describe_hardware(args.device, args.world_size)}
        return write_comparison(folder, results, fpr, record) if args.should_save else None


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or name not in SETTINGS - _NOT_PER_ENTRY:
        raise ValueError(f"{text!r} is not NAME=VALUE with the name of a training setting, such as sigma=0.1.")
    return name, value


def _grid_of(texts: Sequence[str]) -> list[dict[str, str]]:
    return grid({name: values.split(",") for name, values in map(_assignment, texts)})
