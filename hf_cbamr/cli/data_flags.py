"""The flags that say which data to read, shared by every command that reads any."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import DatasetDict

_OPTIONS = (
    *("data_dir", "labels", "bins", "label_column", "input_column", "subject_column", "group_columns"),
    *("reverse", "skip_unreadable"),
)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--dataset",
        help="a folder, archive, table, Hub id or benchmark (utkface, dr, nsfw, age_prediction, elpv, retinamnist)",
    )
    add("--data_dir", help="where a benchmark's files are (default: $HF_CBAMR_DATA/NAME), or a table's images")
    add("--labels", nargs="+", metavar="NAME", help="the classes, lowest first (default: by the numbers in the names)")
    add("--bins", nargs="+", metavar="EDGE", help="turn numbers into classes: each edge is where a class starts")
    add("--label_column", help="the column of grades (default: label, grade, class, rating, ...)")
    add("--input_column", help="the column of images, image paths or text (default: found by name and content)")
    add("--subject_column", help="rows that share this column, such as a patient, stay in one split")
    add("--group_columns", nargs="+", metavar="NAME", help="columns such as sex or site to report results by")
    add("--reverse", action="store_true", help="rank from the highest class down, to cap missed cases instead")
    add("--skip_unreadable", action="store_true", help="leave out and count unreadable images and empty texts")
    add("--split_seed", type=int, default=42, help="the seed of the splits, apart from training's (default: 42)")


def load_from_arguments(namespace: argparse.Namespace, **overrides: Any) -> "DatasetDict":
    """Load what the flags name. ``labels`` among the overrides are a ranker's: final, so --reverse is not applied."""
    from ..data.sources import load_splits

    if not namespace.dataset:
        raise ValueError("Name the data with --dataset: a benchmark such as elpv, a folder, a table or a Hub id.")
    options = {name: getattr(namespace, name) for name in _OPTIONS}
    for name in ("labels", "bins", "group_columns"):
        options[name] = as_list(options[name])
    if overrides.get("labels") is not None:
        options["reverse"] = False
    return load_splits(str(namespace.dataset), **{**options, "seed": namespace.split_seed, **overrides})


def as_list(values: Any) -> list[Any] | None:
    """Accept ``a,b,c`` as well as ``a b c``, and a bare value from a YAML file."""
    if values is None:
        return None
    values = list(values) if isinstance(values, list | tuple) else [values]
    return [part.strip() for part in str(values[0]).split(",")] if len(values) == 1 else values
