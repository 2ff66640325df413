"""Each command: parse its flags, call its workflow, and print what that returns."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from .. import workflows
from .flags import given_options, parser_for

ALARM_STATUS = 3


def _call(workflow: Callable[..., Any], argv: list[str]) -> Any:
    options = given_options(parser_for(workflow).parse_intermixed_args(argv))
    positional = [options.pop("ranker"), *options.pop("inputs")] if "inputs" in options else []
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return workflow(*positional, **options)
    from ..models.devices import start_processes
    from ..scorers.shared_scoring import on_first_process

    start_processes()
    with on_first_process() as is_first:
        if is_first:
            return workflow(*positional, **options)
    raise SystemExit(0)


def plan(argv: list[str]) -> None:
    print(_call(workflows.plan, argv))


def select(argv: list[str]) -> None:
    print(_call(workflows.select, argv))


def train(argv: list[str], preset: str | None = None) -> None:
    from .train_flags import SHORT_HELP, parse_training

    if {"-h", "--help"} & set(argv):
        print(SHORT_HELP.format(preset=preset or "auto"))
        raise SystemExit(0)
    options = parse_training(workflows.train, argv)
    if "time_budget" not in options:  # which only auto has
        options.setdefault("preset", preset)
    if results := workflows.train(**options):
        print(results)


def compare(argv: list[str]) -> None:
    from .train_flags import parse_training

    if comparison := workflows.compare(**parse_training(workflows.compare, argv)):
        print(comparison)


def calibrate(argv: list[str]) -> None:
    print(_call(workflows.calibrate, argv))


def evaluate(argv: list[str]) -> None:
    print(results := _call(workflows.evaluate, argv))
    if "--require_better" in argv and not results.gate.is_better:
        raise SystemExit(ALARM_STATUS)


def audit(argv: list[str]) -> None:
    print(_call(workflows.audit, argv))


def export(argv: list[str]) -> None:
    print(_call(workflows.export, argv))


def predict(argv: list[str]) -> None:
    _call(workflows.predict, argv)


def serve(argv: list[str]) -> None:
    _call(workflows.serve, argv)


def monitor(argv: list[str]) -> None:
    run = _call(workflows.monitor, argv)
    counts = f"{run['rows']:,} new inputs, {run['audited']:,} new labels."
    print(*(f"ALARM: {alarm}" for alarm in run["alarms"]), counts, *run["notes"], sep="\n")
    if run["alarms"]:
        raise SystemExit(ALARM_STATUS)


def push(argv: list[str]) -> None:
    from ..artifacts.push import push_space
    from ..evaluate_module import NAME, space_files

    parser = argparse.ArgumentParser(
        prog="hf-cbamr push",
        usage="%(prog)s FOLDER REPO_ID [--public]\n       %(prog)s --metric REPO_ID [--public]",
        description="Upload a ranker or a verifier with its card, or the metric as a Space, to the Hugging Face Hub.",
        epilog="The token comes from `hf auth login` or HF_TOKEN.",
    )
    add = parser.add_argument
    add("folder", nargs="?", help="A finished run. Its checkpoints, predictions and report stay on this machine.")
    add("repo_id", nargs="?", help="owner/name, which is created if it does not exist.")
    add("--metric", metavar="REPO_ID", help="Upload the tpr_at_fpr module for `evaluate.load(REPO_ID)` instead.")
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--public", dest="private", action="store_false", default=None, help="Create it public (default: private).")
    shown("--private", action="store_true", default=None, help="Also refuse a repository that exists and is public.")
    arguments = parser.parse_intermixed_args(argv)
    if not (arguments.folder is None if arguments.metric else arguments.repo_id):
        parser.error("give either a folder and a repository, or --metric with a repository")
    if arguments.metric:
        url = push_space(space_files(), f"{NAME}.py", arguments.metric, private=arguments.private)
    else:
        url = workflows.push(arguments.folder, arguments.repo_id, private=arguments.private)
    print(f"Pushed to {url}")


def register_metric(argv: list[str]) -> None:
    from .. import evaluate_module

    summary = evaluate_module.register_metric.__doc__
    argparse.ArgumentParser("hf-cbamr register-metric", description=summary).parse_args(argv)
    evaluate_module.register_metric()
    print('evaluate.load("tpr_at_fpr") now works from any folder.')
