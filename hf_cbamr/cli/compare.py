"""`hf-cbamr compare`, which `recipes/compare.py` also runs."""

import argparse
from pathlib import Path
from typing import Any

from ..compare.folds import make_folds
from ..compare.frozen import FROZEN_SETTINGS
from ..compare.output import format_table, write_comparison
from ..compare.runs import Runs
from ..compare.study import Entry, grid, run_study
from ..losses import resolve_head
from ..metrics.summary import PAPER_FPRS
from ..training.machine import describe_hardware
from ..training.presets import split_settings
from ..training.trainer import CBAMRTrainer
from .train_flags import SETTINGS, as_flags, build_parser, chosen_settings, load_run, parse

DESCRIPTION = (
    "Train several losses or settings over seeds and folds, and write a table and a plot with paired intervals. "
    "Finished runs are kept in --output_dir, so the same command goes on where it stopped. The flags of "
    "`hf-cbamr train` apply to every run."
)
# Each run ends on its last step: a small validation split is too noisy to pick a checkpoint by.
_DEFAULTS = {"eval_strategy": "no", "logging_strategy": "no", "calibration_size": 0}
_FROZEN_DEFAULTS = FROZEN_SETTINGS | {"save_strategy": "no", "disable_tqdm": True}
_NOT_PER_ENTRY = {"seed", "output_dir", "calibration_size"}


def build_compare_parser() -> argparse.ArgumentParser:
    parser = build_parser("compare", DESCRIPTION)
    add = parser.add_argument_group("comparison").add_argument
    add(
        "--losses",
        nargs="+",
        metavar="LOSS[:NAME=VALUE,...]",
        help="what to compare, each with settings of its own, as in cbamr:head=shared,sigma=0.5. The first is the "
        "baseline (default: ce fh cbamr)",
    )
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="the training seeds (default: 0 1 2)")
    add("--folds", type=int, default=1, help="cross-validate and pool this many folds (default: 1, the data's split)")
    add("--frozen", action="store_true", help="embed once with the backbone, and train only a small network on top")
    add("--sweep", nargs="+", default=[], metavar="NAME=A,B", help="show each loss at every combination of these")
    add("--tune", nargs="+", default=[], metavar="NAME=A,B", help="give each loss the best of these on validation rows")
    add("--fpr", nargs="+", type=float, default=list(PAPER_FPRS), help="the rates to measure at")
    add("--split", choices=["test", "validation"], default="test", help="the rows to measure on; tune on validation")
    return parser


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or name not in SETTINGS - _NOT_PER_ENTRY:
        raise ValueError(f"{text!r} is not NAME=VALUE with the name of a training setting, such as sigma=0.1.")
    return name, value


def _grid_of(texts: list[str]) -> list[dict[str, str]]:
    return grid({name: values.split(",") for name, values in map(_assignment, texts)})


def _entries(
    parser: argparse.ArgumentParser, namespace: argparse.Namespace, base: dict[str, Any], runs: Runs
) -> list[Entry]:
    def typed(options: dict[str, str]) -> dict[str, Any]:
        return chosen_settings(parser.parse_args(as_flags(parser, options, "The comparison")))

    entries = []
    for text in namespace.losses or ([namespace.loss] if "loss" in namespace else ["ce", "fh", "cbamr"]):
        loss, _, own = text.partition(":")
        for swept in _grid_of(namespace.sweep):
            options = dict(_assignment(part) for part in own.split(",") if part) | swept
            resolve_head(loss, options.get("head", base.get("head")))
            name = " ".join([loss, *(f"{name}={value}" for name, value in options.items())])
            candidates = [base | typed(tuned | options) | {"loss": loss} for tuned in _grid_of(namespace.tune)]
            entries.append(Entry(name, candidates, runs))
    return entries


def main(argv: list[str], peers: dict[str, type[CBAMRTrainer]] | None = None) -> None:
    """`peers` adds outside objectives by name, each as a trainer that stands in for that of `fh`."""
    parser = build_compare_parser()
    namespace = parse(parser, argv)
    if unused := sorted({"seed", "overwrite", "push_to_hub", "resume_from_checkpoint"} & vars(namespace).keys()):
        raise ValueError(f"compare does not take --{unused[0]}. It takes --seeds, always resumes, and exports nothing.")
    defaults = _DEFAULTS | (_FROZEN_DEFAULTS if namespace.frozen else {})
    splits, settings = load_run(namespace, defaults)
    folder = Path(settings.get("output_dir") or Path("runs", f"{Path(namespace.dataset).absolute().stem}-compare"))
    rows, folds = make_folds(splits, namespace.folds, namespace.split_seed)

    entries = _entries(parser, namespace, settings, Runs(rows, folder / "runs", frozen=namespace.frozen))
    for name, trainer_class in (peers or {}).items():
        runs = Runs(rows, folder / "runs", frozen=namespace.frozen, trainer_class=trainer_class)
        [entry] = _entries(parser, argparse.Namespace(losses=["fh"], sweep=[], tune=namespace.tune), settings, runs)
        entries.append(Entry(name, entry.candidates, runs))
    results = run_study(entries, folds, list(dict.fromkeys(namespace.seeds)), namespace.fpr, split=namespace.split)

    args = split_settings(settings)[1]
    if args.should_save:
        record = {name: getattr(namespace, name) for name in ("dataset", "seeds", "folds", "frozen", "split")}
        record |= {"tuned": _grid_of(namespace.tune), "hardware": describe_hardware(args.device, args.world_size)}
        write_comparison(folder, results, namespace.fpr, record)
        print(f"{format_table(results, namespace.fpr)}\n\nThe table and its plot are in {folder}")
