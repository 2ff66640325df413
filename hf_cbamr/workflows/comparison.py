"""Compare losses or settings over seeds and folds."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..artifacts.writing import writing_to
from ..data.options import DataOptions
from ..fitting.flags import SETTINGS, typed_settings
from ..fitting.options import NEVER_USED, OF_THE_RANKER, WIDER_TYPES, RecipeArguments
from ..fitting.settings import RunOptions
from ..fitting.unused import unused_in_training, warn_of_unused
from ..losses import resolve_head
from ..metrics.budget import per_cut
from ..metrics.summary import PAPER_FPRS
from ..models.devices import describe_hardware
from ..research.comparing.folds import make_folds
from ..research.comparing.output import Comparison, refuse_others_files, write_comparison
from ..research.comparing.runs import Runs
from ..research.comparing.study import Entry, grid, run_study
from ..signatures import workflow
from ..training.config import CBAMRConfig, budget_for
from ..training.trainer import CBAMRTrainer

# Each run ends on its last step: a small validation split is too noisy to pick a checkpoint by.
_DEFAULTS = {"eval_strategy": "no", "logging_strategy": "no"}
_NOT_TAKEN = (*NEVER_USED, *OF_THE_RANKER, "seed", "cross_fit", "mirror", "teacher", "time_budget")
_NOT_PER_ENTRY = {*_NOT_TAKEN, "output_dir", "frozen", "max_train_samples", "num_threads"}


@workflow(DataOptions, RecipeArguments, CBAMRConfig, without=_NOT_TAKEN, types=WIDER_TYPES)
def compare(
    dataset: Any,
    *,
    preset: Literal["fast", "accurate", "default", "paper"] = "default",
    losses: Sequence[str] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    folds: int = 1,
    sweep: Sequence[str] = (),
    tune: Sequence[str] = (),
    fpr: Sequence[float] = PAPER_FPRS,
    split: Literal["test", "validation"] = "test",
    _peers: Mapping[str, type[CBAMRTrainer]] | None = None,
    **options: Any,
) -> Comparison | None:
    """Train several losses or settings over seeds and folds, and write a table and a plot with paired intervals.

    Finished runs are kept in --output_dir, so the same command goes on where it stopped.

    Args:
        preset: The settings that every run starts from. `auto` chooses by the clock, so its runs would not be alike.
        losses: What to compare, each with settings of its own, as in cbamr:head=shared,sigma=0.5. The first is the
            baseline (default: ce fh cbamr).
        seeds: The training seeds.
        folds: Cross-validate and pool this many folds. One fold is the data's own split.
        sweep: Show each loss at every combination of these, written as NAME=A,B.
        tune: Give each loss the combination of these that is best on validation rows, written as NAME=A,B.
        fpr: The rates to measure at.
        split: The rows to measure on. Use validation while you are still choosing.

    Returns:
        The comparison. Of several processes, only the first returns it.
    """
    data = (run := RunOptions.of(dataset, preset, _DEFAULTS | options, kind="compare")).data
    splits = (labelled := run.read_rows()).draw_splits(0.0)
    spec = run.choose_spec(splits["train"])
    if data.groups and not any("fairness" in text for text in (*options, *(losses or ()), *sweep, *tune)):
        warn_of_unused(["group_columns"], {"without --fairness": ["group_columns"]})
    warn_of_unused(options, unused := unused_in_training(spec, labelled.listing.modality))
    settings, folder = dict(spec.settings), Path(spec.args.output_dir)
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
            warn_of_unused({*own, *_grid_of(tune)[0]}, unused)
            name = " ".join([loss, *(f"{name}={value}" for name, value in own.items())])
            entries.append(Entry(name, candidates(loss, own), runs))
    # A benchmark's outside objectives, each as a trainer that stands in for that of `fh`.
    for name, trainer_class in (_peers or {}).items():
        entries.append(Entry(name, candidates("fh", {}), Runs(rows, folder / "runs", trainer_class)))
    args, labels = spec.args, runs.label_names
    is_on = ~np.isnan(per_cut(budget_for(args, labels, None).fpr, len(labels) - 1))
    with writing_to(folder) if args.should_save else nullcontext(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* will have no effect with")  # the losses share one set of settings
        refuse_others_files(folder)
        results = run_study(entries, parts, list(dict.fromkeys(seeds)), fpr, split=split, cut_weights=is_on)
        record = {"dataset": data.name, "seeds": seeds, "folds": folds, "frozen": spec.recipe.frozen, "split": split}
        record |= {"tuned": _grid_of(tune), "hardware": describe_hardware(args.device, args.world_size)}
        return write_comparison(folder, results, fpr, record) if args.should_save else None


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or name not in SETTINGS - _NOT_PER_ENTRY:
        raise ValueError(f"{text!r} is not NAME=VALUE with the name of a training setting, such as sigma=0.1.")
    return name, value


def _grid_of(texts: Sequence[str]) -> list[dict[str, str]]:
    return grid({name: values.split(",") for name, values in map(_assignment, texts)})
