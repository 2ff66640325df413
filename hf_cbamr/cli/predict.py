"""Score images or texts with a ranker, and write CSV or JSON Lines."""

import argparse
from pathlib import Path

from .. import workflows
from .flags import add_ranker_arguments, given_options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-cbamr predict", description=__doc__)
    add = parser.add_argument
    add("ranker", help="a run's folder or a Hub id")
    add("inputs", nargs="*", help="images, folders, tables, or text files with a text or path per line; - is stdin")
    add("--text", nargs="+", action="extend", default=[], help="texts to score, as they are")
    add("--input_column", help="a table's column of image paths or texts (default: found by name)")
    add("--output", type=Path, help="the file to write (default: standard output)")
    add("--format", choices=("csv", "jsonl"), help="default: jsonl if --output ends in .jsonl or .ndjson, else csv")
    add("--overwrite", action="store_true", help="replace an existing --output")
    add_ranker_arguments(parser)
    return parser


def main(argv: list[str]) -> None:
    options = given_options(build_parser().parse_intermixed_args(argv))
    workflows.predict(options.pop("ranker"), *options.pop("inputs"), **options)
