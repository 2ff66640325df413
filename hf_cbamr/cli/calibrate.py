"""Set thresholds without training: for a ranker, any transformers or timm classifier, or a table of scores."""

import argparse
from pathlib import Path

from .. import workflows
from .flags import add_data_arguments, add_held_out_arguments, add_ranker_arguments, given_options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-cbamr calibrate", description=__doc__)
    add = parser.add_argument
    add("ranker", help="the folder or Hub id of a ranker or a classifier, with --dataset; or a table of scores")
    add("--score_columns", nargs="+", metavar="NAME", help="a table's score, or one per cut or per class")
    add("--fpr", type=float, nargs="+", help="the false positive rate, or one per cut (default: the ranker's, or 0.01)")
    add("--fnr", type=float, nargs="+", help="also cap the rate of missed cases; 0 lifts the ranker's cap")
    add("--cuts", nargs="+", metavar="CLASS", help="the cuts to certify, each named by the lowest class that it flags")
    add("--certify_each", metavar="class|COLUMN", help="keep the rates for each class, or in each group of a column")
    add("--rate_per", choices=("subject", "row"), help="what a rate counts, where rows share a subject")
    add("--grading", choices=("nested", "chained"), help="how flags become grades (default: the ranker's, or nested)")
    promise = parser.add_mutually_exclusive_group().add_argument
    promise("--confidence", type=float, help="that the rate holds at all cuts (default: the ranker's, or 0.95)")
    promise("--empirical", action="store_true", help="keep the rate on these rows only, with no guarantee")
    add("--allow_uncertified", action="store_true", help="go on if a cut has too few rows for its rate")
    add("--output_dir", type=Path, help="where to write the new ranker (default: in place, which needs --overwrite)")
    add("--overwrite", action="store_true", help="replace the ranker that is there, with its card and report")
    add_held_out_arguments(parser)
    add_data_arguments(parser)
    add_ranker_arguments(parser)
    return parser


def main(argv: list[str]) -> None:
    print(workflows.calibrate(**given_options(build_parser().parse_args(argv))))
