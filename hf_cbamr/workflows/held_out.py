"""Load the labelled rows that `calibrate` and `evaluate` give to a ranker."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..artifacts.staging import SPLIT_LIST_FILE
from ..data.options import DataOptions
from ..data.splits import read_split_list
from ..data.subjects import RememberedColumn, is_switched_off
from ..evidence.scored_rows import ScoredRows
from ..inference.exported import record_rows, seen_by
from ..inference.ranker import Ranker

if TYPE_CHECKING:
    from datasets import Dataset


def load_rows(data: DataOptions, split: str | None, first: Ranker, *, takes_numbers: bool = True) -> "Dataset":
    """The rows that the data flags name, in a ranker's classes. With `takes_numbers`, 0 may stand for the lowest."""
    if data.labels and list(data.labels) not in (first.labels, first.labels[:: -1 if data.reverse else 1]):
        raise ValueError(f"The ranker's classes are {', '.join(first.labels)}. Leave out --labels.")
    if data.reverse and not first.manifest.reverse:
        raise ValueError(
            "This ranker was not trained with --reverse, and keeps its direction. To cap its missed cases, calibrate "
            "it with --fnr."
        )
    is_whole = split in (None, "all")
    if is_whole and data.split_seed != DataOptions.split_seed:
        warnings.warn("--split_seed will have no effect without --split.", stacklevel=3)
    # Release 1's runs, which decode JPEGs at a reduced size, drew their splits without linking copies.
    how = {"split": not is_whole, "link_copies": not first.manifest.reduced_jpegs}
    numbered = first.labels[:: -1 if first.manifest.reverse else 1] if takes_numbers else ()
    splits = data.load(
        labels=first.labels, numbered=numbered, subject_column=subject_column_for(first, data.subject_column), **how
    )
    dataset = splits["test" if is_whole else split]
    if first.scorer.modality not in dataset.column_names:
        raise ValueError(f"The ranker reads {first.scorer.modality}s, and {data.name} has none.")
    if first.scorer.modality == "text" and first.processor is not None:
        from ..models.vocabulary import refuse_unreadable_texts  # an ONNX ranker runs without torch

        refuse_unreadable_texts(first.processor, dataset)
    return dataset


def subject_column_for(ranker: Ranker, named: str | None) -> str | None:
    """The column that the user named, or else the ranker's."""
    remembered = ranker.manifest.subject_column
    return named or (remembered and (remembered if is_switched_off(remembered) else RememberedColumn(remembered)))


def load_classifier(
    name: str | os.PathLike[str], data: DataOptions, split: str | None, revision: str | None, device: str | None
) -> tuple[Ranker, "Dataset"]:
    """A plain classifier as a ranker, and the rows in its classes. Without --labels, its own names give the order."""
    from ..inference.classifiers import classes_of, in_rank_order, match_outputs, ranker_from_classifier
    from ..training.history import learnt_at

    own = classes_of(name, revision)
    labels = list(data.labels or (in_rank_order(own) if own else ()))
    if not labels:
        labels = replace(data, reverse=False).load(split=False)["test"].features["label"].names
    ranker = ranker_from_classifier(name, labels, reverse=data.reverse, revision=revision, device=device)
    if len(learnt := learnt_at(name)):
        record_rows(ranker, learnt)
    # If the outputs had to be reordered, a number in the data could stand for either order.
    is_reordered = len(own or ()) == len(labels) and match_outputs(own, labels) != list(range(len(labels)))
    rows = load_rows(data, split, ranker, takes_numbers=not is_reordered)
    if "text_pair" in rows.column_names:
        seen = seen_by(ranker)
        ranker.processor.text_pairs = True
        record_rows(ranker, seen)
    return ranker, rows


def listed_rows(folder: Path) -> list[dict[str, str]]:
    return read_split_list(folder / SPLIT_LIST_FILE) if (folder / SPLIT_LIST_FILE).is_file() else []


def as_listed(rows: ScoredRows) -> list[Mapping[str, str]]:
    return [
        {"id": name, "split": "calibration", "label": rows.label_names[label], "subject": subject}
        for name, label, subject in zip(rows.ids, rows.labels, rows.subjects or rows.ids, strict=True)
    ]
