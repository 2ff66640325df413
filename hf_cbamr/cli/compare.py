"""`hf-cbamr compare`, which `recipes/compare.py` also runs."""

import argparse

from .. import workflows
from .train_flags import build_parser, parse

DESCRIPTION = (
    "Train several losses or settings over seeds and folds, and write a table and a plot with paired intervals. "
    "Finished runs are kept in --output_dir, so the same command goes on where it stopped. The flags of "
    "`hf-cbamr train` apply to every run."
)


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
    add("--seeds", nargs="+", type=int, help="the training seeds (default: 0 1 2)")
    add("--folds", type=int, help="cross-validate and pool this many folds (default: 1, the data's split)")
    add("--sweep", nargs="+", metavar="NAME=A,B", help="show each loss at every combination of these")
    add("--tune", nargs="+", metavar="NAME=A,B", help="give each loss the best of these on validation rows")
    add("--fpr", nargs="+", type=float, help="the rates to measure at")
    add("--split", choices=["test", "validation"], help="the rows to measure on; tune on validation")
    return parser


def main(argv: list[str]) -> None:
    if table := workflows.compare(**parse(build_compare_parser(), argv)):
        print(table)
