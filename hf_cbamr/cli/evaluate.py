"""Measure a ranker on labelled data, or a table of anyone's scores and labels, and write a report."""

import argparse
from pathlib import Path

from .. import workflows
from .flags import add_data_arguments, add_held_out_arguments, add_ranker_arguments, given_options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-cbamr evaluate", description=__doc__)
    add = parser.add_argument
    add("model", help="a run's folder or a Hub id, with --dataset; or a table of scores and labels")
    add("--baseline", help="a second ranker or table of the same rows, for paired intervals")
    add("--fpr", type=float, nargs="+", help="rates to report; the first sets a table's thresholds (0.01 0.003 0.03)")
    add(
        "--score_columns",
        nargs="+",
        metavar="NAME",
        help="a table's score, or one per cut (default: cut_0 ... or score)",
    )
    add("--num_resamples", type=int, help="for the bootstrap intervals (default: 1000)")
    add("--output_dir", type=Path, help="for the report and results (default: evaluation)")
    add("--overwrite", action="store_true", help="replace an earlier evaluation there")
    add("--thumbnails", action="store_true", help="show the images or texts of the highest negatives in the report")
    add_held_out_arguments(parser)
    add_data_arguments(parser)
    add_ranker_arguments(parser)
    return parser


def main(argv: list[str]) -> None:
    results = workflows.evaluate(**given_options(build_parser().parse_args(argv)))
    from ..evidence.tables import format_results

    print(format_results(results, groups=True))
