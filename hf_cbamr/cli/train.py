"""Train a ranker, set its thresholds, evaluate it, and export it with a card and a report."""

from .. import workflows
from .train_flags import build_parser, parse


def main(argv: list[str]) -> None:
    if results := workflows.train(**parse(build_parser("train", __doc__), argv)):
        print(results)
