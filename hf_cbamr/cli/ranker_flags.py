"""What the commands that use a trained ranker share: their flags, and the held-out rows that they score."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .data_flags import load_from_arguments

if TYPE_CHECKING:
    from datasets import Dataset


def add_ranker_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the ranker").add_argument
    add("--revision", help="a branch, tag or commit of a ranker on the Hub; a private one needs `hf auth login`")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add("--batch_size", type=int, default=32, help="inputs that the model sees at once (default: 32)")


def add_split_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        choices=("all", "validation", "test"),
        help="the part of --dataset to use (default: all that the run did not use, by its splits.csv)",
    )


def locate_ranker(name: str, revision: str | None = None) -> Path:
    from ..hub.download import locate_export
    from ..hub.staging import RANKER_FILE

    return locate_export(name, RANKER_FILE, revision=revision)


def load_held_out(arguments: argparse.Namespace, folders: Sequence[Path], used_for: Collection[str]) -> "Dataset":
    """The rows that the data flags name, in the first ranker's classes, less those that any of the runs used."""
    from ..data.benchmarks import BENCHMARKS
    from ..hub.held_out import has_split_list, leave_out
    from ..hub.metadata import read_metadata, read_results

    metadata = read_metadata(folders[0])
    if arguments.labels and ",".join(arguments.labels) != ",".join(metadata.labels):
        raise ValueError(f"The ranker's classes are {', '.join(metadata.labels)}. Leave out --labels.")
    for folder in folders:
        trained_on = (read_results(folder) or {}).get("run", {}).get("dataset")
        is_training_data = trained_on == arguments.dataset and (trained_on in BENCHMARKS or "/" in str(trained_on))
        if is_training_data and arguments.split is None and not has_split_list(folder):
            raise ValueError(
                f"The ranker was trained on {trained_on} and has no list of its splits. Name the part that it did not "
                "see, such as --split test, with the run's --split_seed."
            )
    is_whole = arguments.split in (None, "all")
    splits = load_from_arguments(arguments, labels=metadata.labels, split=not is_whole)
    dataset = splits["test" if is_whole else arguments.split]
    if metadata.modality not in dataset.column_names:
        raise ValueError(f"The ranker reads {metadata.modality}s, and {arguments.dataset} has none.")
    for folder in folders:
        dataset = leave_out(dataset, folder, used_for)
    return dataset
