"""Load the labelled rows that `calibrate` and `evaluate` give to a ranker."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..artifacts.staging import SPLIT_LIST_FILE
from ..data.benchmarks import BENCHMARKS
from ..data.options import DataOptions
from ..data.rows import some_of
from ..data.splits import read_split_list
from ..evidence.scored_rows import ScoredRows
from ..inference.exported import record_rows, seen_by
from ..inference.ranker import Ranker

if TYPE_CHECKING:
    from datasets import Dataset


def load_rows(data: DataOptions, split: str | None, rankers: list[Ranker]) -> "Dataset":
    """The rows that the data flags name, in the first ranker's classes."""
    first = rankers[0]
    if data.labels and list(data.labels) not in (first.labels, first.labels[:: -1 if data.reverse else 1]):
        raise ValueError(f"The ranker's classes are {', '.join(first.labels)}. Leave out --labels.")
    if data.reverse and not first.manifest.reverse:
        raise ValueError(
            "This ranker was not trained with --reverse, and keeps its direction. To cap its missed cases, calibrate "
            "it with --fnr."
        )
    for ranker in rankers:
        is_training_data = (run := ranker.results.run) and run.dataset == data.name
        if is_training_data and (data.name in BENCHMARKS or "/" in data.name) and not (split or len(seen_by(ranker))):
            raise ValueError(
                f"The ranker was trained on {data.name} and has no record of its rows. Name the part that it did not "
                "see, such as --split test, with the run's --split_seed."
            )
    is_whole = split in (None, "all")
    if is_whole and data.split_seed != DataOptions.split_seed:
        warnings.warn("--split_seed will have no effect without --split.", stacklevel=3)
    # Release 1's runs, which decode JPEGs at a reduced size, drew their splits without linking copies.
    how = {"split": not is_whole, "link_copies": not first.manifest.reduced_jpegs}
    splits = data.load(labels=first.labels, numbered=first.labels[:: -1 if first.manifest.reverse else 1], **how)
    dataset = splits["test" if is_whole else split]
    if first.scorer.modality not in dataset.column_names:
        raise ValueError(f"The ranker reads {first.scorer.modality}s, and {data.name} has none.")
    return dataset


def load_classifier(
    name: str | os.PathLike[str], data: DataOptions, split: str | None, revision: str | None, device: str | None
) -> tuple[Ranker, "Dataset"]:
    """A plain classifier as a ranker, and the rows in its classes. Without --labels, its own names give the order."""
    from ..inference.classifiers import classes_of, in_rank_order, ranker_from_classifier
    from ..training.history import learnt_at

    own = None if data.labels else classes_of(name, revision)
    labels = list(data.labels or (in_rank_order(own) if own else ()))
    if not labels:
        labels = replace(data, reverse=False).load(split=False)["test"].features["label"].names
    ranker = ranker_from_classifier(name, labels, reverse=data.reverse, revision=revision, device=device)
    if len(learnt := learnt_at(name)):
        record_rows(ranker, learnt)
    return ranker, load_rows(data, split, [ranker])


def listed_rows(folder: Path) -> list[dict[str, str]]:
    return read_split_list(folder / SPLIT_LIST_FILE) if (folder / SPLIT_LIST_FILE).is_file() else []


def warn_of_namesakes(rows: ScoredRows, listed: list[dict[str, str]]) -> None:
    """An edited copy, such as a crop, is known only by its name."""
    used = {(row["id"], row["label"]): row["subject"] for row in listed if row["split"] == "train"}
    if namesakes := [row["id"] for row in as_listed(rows) if (row["id"], row["label"]) in used]:
        warnings.warn(
            f"{len(namesakes):,} rows ({some_of(namesakes, 3)}) have the id and label of rows that the run used, but "
            "other content, so they were kept. If they are edited copies of those, no figure holds: remove them.",
            stacklevel=3,
        )


def as_listed(rows: ScoredRows) -> list[Mapping[str, str]]:
    return [
        {"id": name, "split": "calibration", "label": rows.label_names[label], "subject": subject}
        for name, label, subject in zip(rows.ids, rows.labels, rows.subjects or rows.ids, strict=True)
    ]
