"""`hf-cbamr train`, which `recipes/train.py` also runs."""

import shlex
from pathlib import Path

from ..data.benchmarks import BENCHMARKS
from ..hub.release import format_results
from ..training.presets import split_settings
from ..training.run import Provenance, check_run, push_run, run_recipe
from .train_flags import build_parser, load_run, parse

DESCRIPTION = "Train a ranker, set its thresholds, evaluate it, and export it with a card and a report."


def main(argv: list[str]) -> None:
    namespace = parse(build_parser("train", DESCRIPTION), argv)
    splits, settings = load_run(namespace)
    settings.setdefault(
        "output_dir", str(Path("runs", f"{Path(namespace.dataset).absolute().stem}-{namespace.preset}"))
    )
    recipe, args = split_settings(settings)
    check_run(recipe, args)

    benchmark = BENCHMARKS.get(namespace.dataset)
    command = shlex.join(["hf-cbamr", "train", *argv])
    results = run_recipe(
        splits, recipe, args, Provenance(command, namespace.dataset, benchmark.terms if benchmark else None)
    )
    if results is not None:
        print(f"{format_results(results)}\n\nThe ranker and its report.html are in {args.output_dir}")
        if args.push_to_hub:
            print(f"Pushed to {push_run(args)}")
