"""Set a ranker's thresholds again, on new data or at a new rate, without training."""

import argparse
from pathlib import Path

from .. import workflows
from .flags import add_data_arguments, add_ranker_arguments, add_split_argument, given_options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-cbamr calibrate", description=__doc__)
    add = parser.add_argument
    add("ranker", help="a run's folder or a Hub id")
    add("--fpr", type=float, help="the false positive rate to keep (default: the ranker's, or 0.01)")
    promise = parser.add_mutually_exclusive_group().add_argument
    promise("--confidence", type=float, help="that the rate holds at all cuts (default: the ranker's, or 0.95)")
    promise("--empirical", action="store_true", help="keep the rate on these rows only, with no guarantee")
    add("--output_dir", type=Path, help="where to write the new ranker (default: in place, which needs --overwrite)")
    add("--overwrite", action="store_true", help="replace the ranker that is there, with its card and report")
    add_split_argument(parser)
    add_data_arguments(parser)
    add_ranker_arguments(parser)
    return parser


def main(argv: list[str]) -> None:
    print(workflows.calibrate(**given_options(build_parser().parse_args(argv))))
