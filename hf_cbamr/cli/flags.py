"""The flags that several commands share. Their defaults are those of the workflows."""

import argparse
from typing import Any

_LISTS = ("labels", "bins", "group_columns", "score_columns", "cuts")


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--dataset",
        help="a folder, archive, table, Hub id or benchmark (utkface, dr, nsfw, age_prediction, elpv, retinamnist)",
    )
    add("--data_dir", help="where a benchmark's files are (default: $HF_CBAMR_DATA/NAME), or a table's images")
    add(
        "--labels",
        nargs="+",
        metavar="NAME",
        help="the classes, lowest first; a+b merges two (default: by their numbers)",
    )
    add("--bins", nargs="+", metavar="EDGE", help="turn numbers into classes: each edge is where a class starts")
    add("--label_column", help="the column of grades (default: label, grade, class, rating, ...)")
    add("--input_column", help="the column of images, image paths or text (default: found by name and content)")
    add(
        "--subject_column",
        help="whose each row is, or none (default: the ranker's, a column such as patient_id, or DICOM's)",
    )
    add("--group_columns", nargs="+", metavar="NAME", help="columns such as sex or site to report results by")
    add(
        "--reverse",
        action="store_true",
        default=None,
        help="rank from the highest class down, to cap misses alone",
    )
    add(
        "--skip_unreadable",
        action="store_true",
        default=None,
        help="leave out and count unreadable inputs and unknown labels",
    )
    add("--split_seed", type=int, help="the seed of the splits, apart from training's (default: 42)")


def add_ranker_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the ranker").add_argument
    add("--revision", help="a branch, tag or commit of a ranker on the Hub; a private one needs `hf auth login`")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add("--batch_size", type=int, help="inputs that the model sees at once (default: 32)")


def add_rows_are_new(parser: argparse.ArgumentParser) -> None:
    help = "vouch that the model has not learnt these rows, where that cannot be checked"
    parser.add_argument("--rows_are_new", action="store_true", help=help)


def add_held_out_arguments(parser: argparse.ArgumentParser) -> None:
    add_rows_are_new(parser)
    parser.add_argument(
        "--prevalence",
        type=float,
        nargs="+",
        help="the share of inputs in service that each cut should flag, for the report's precision",
    )
    parser.add_argument(
        "--split",
        choices=("all", "validation", "test"),
        help="the part of --dataset to use (default: all that the run did not use)",
    )


def given_options(namespace: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given. Lists of names may be written ``a,b,c`` as well as ``a b c``."""
    options = {name: value for name, value in vars(namespace).items() if value is not None}
    for name in _LISTS:
        if len(options.get(name, ())) == 1:
            options[name] = [part.strip() for part in options[name][0].split(",")]
    return options
