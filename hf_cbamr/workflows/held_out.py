"""Keep the rows that a run has used out of later calibration and evaluation."""

import csv
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..artifacts.manifest import read_manifest
from ..artifacts.staging import SPLIT_LIST_FILE
from ..data.benchmarks import BENCHMARKS
from ..data.options import DataOptions
from ..data.rows import some_of
from ..data.splits import read_column, read_split_list
from ..evidence.results import read_results
from ..evidence.scored_rows import ScoredRows

if TYPE_CHECKING:
    from datasets import Dataset


def load_held_out(
    data: DataOptions, split: str | None, folders: Sequence[Path], used_for: Collection[str]
) -> "Dataset":
    """The rows that the data flags name, in the first ranker's classes, less those that any of the runs used."""
    manifest = read_manifest(folders[0])
    if data.labels and ",".join(data.labels) != ",".join(manifest.labels):
        raise ValueError(f"The ranker's classes are {', '.join(manifest.labels)}. Leave out --labels.")
    for folder in folders:
        results = read_results(folder)
        is_training_data = results and results.run and results.run.dataset == data.name
        is_public = data.name in BENCHMARKS or "/" in data.name
        if is_training_data and is_public and split is None and not has_split_list(folder):
            raise ValueError(
                f"The ranker was trained on {data.name} and has no list of its splits. Name the part that it did not "
                "see, such as --split test, with the run's --split_seed."
            )
    is_whole = split in (None, "all")
    dataset = data.load(labels=manifest.labels, split=not is_whole)["test" if is_whole else split]
    if manifest.modality not in dataset.column_names:
        raise ValueError(f"The ranker reads {manifest.modality}s, and {data.name} has none.")
    for folder in folders:
        dataset = leave_out(dataset, folder, used_for)
    return dataset


def has_split_list(folder: Path) -> bool:
    return (folder / SPLIT_LIST_FILE).is_file()


def leave_out(dataset: "Dataset", folder: Path, used_for: Collection[str]) -> "Dataset":
    """`dataset` without the subjects that the run in `folder` had in the splits `used_for`.

    Where rows have no named subject, it is a digest of their content, so a renamed copy is caught too.
    """
    if not has_split_list(folder):
        warnings.warn(
            f"The ranker has no {SPLIT_LIST_FILE}, so these rows cannot be checked against those that it was trained "
            "on. Every figure assumes that they are new to it.",
            stacklevel=2,
        )
        return dataset
    used = [row for row in read_split_list(folder / SPLIT_LIST_FILE) if row["split"] in used_for]
    split_of = {row["subject"]: row["split"] for row in used}
    subjects = read_column(dataset, "subject")
    kept = [row for row, subject in enumerate(subjects) if subject not in split_of]
    counts = Counter(split_of[subject] for subject in subjects if subject in split_of)
    found = ", ".join(f"{counts[name]:,} in {name}" for name in used_for if counts[name])
    if not kept:
        raise ValueError(f"The run in {folder} has already used all of these rows ({found}). Give rows that are new.")
    if counts:
        warnings.warn(f"Kept {len(kept):,} rows, and left out those that the run used: {found}.", stacklevel=2)
        dataset = dataset.select(kept)

    used_ids, label_names = {(row["id"], row["label"]) for row in used}, dataset.features["label"].names
    rows = zip(read_column(dataset, "id"), read_column(dataset, "label"), strict=True)
    if namesakes := [name for name, label in rows if (name, label_names[label]) in used_ids]:
        warnings.warn(
            f"{len(namesakes):,} rows ({some_of(namesakes, 3)}) have the id and label of rows that the run used, but "
            "other content or another subject, so they were kept. If they are the same rows, no figure holds: pass the "
            "run's --subject_column, or remove them.",
            stacklevel=2,
        )
    return dataset


def extend_split_list(source: Path, target: Path, calibration_rows: ScoredRows) -> None:
    """Copy a split list and add the rows that have now set thresholds, so that they never measure them."""
    listed, rows = read_split_list(source), calibration_rows
    known = {(row["id"], row["subject"]) for row in listed}
    added = [
        {**listed[0], "id": name, "split": "calibration", "label": rows.label_names[label], "subject": subject}
        for name, label, subject in zip(rows.ids, rows.labels, rows.subjects or rows.ids, strict=True)
        if (name, subject) not in known
    ]
    with target.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, listed[0])
        writer.writeheader()
        writer.writerows(listed + added)
