"""The rows that a monitor reads: inputs from service, of which some may have an audited label."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..data.files import file_stamp
from ..data.fingerprints import digest
from ..data.labels import fold, named_by_numbers, parse_number, rank_labels
from ..data.options import DataOptions
from ..data.placeholders import find_placeholders
from ..data.rows import Row, join_repeated_ids
from ..data.subjects import RememberedColumn, is_switched_off, subject_column_for
from ..inference.inputs import reader_for
from ..inference.ranker import Ranker

_LARGEST_NUMBERED_CLASS = 999  # A folder with a larger number is a date or a batch.


class Arrival(NamedTuple):
    """A row, with a digest that tells it from all others, one of its subject or else of itself, and its class."""

    row: Row
    key: str
    unit: str
    rank: int | None


def read_traffic(ranker: Ranker, data: DataOptions, files: dict[str, str]) -> list[Arrival]:
    """Read `data` as `evaluate` would, but let labels be missing. `files` remembers the digests of files."""
    manifest, classes = ranker.manifest, ranker.labels[:: -1 if ranker.manifest.reverse else 1]
    data = replace(
        data,
        labels=classes,
        subject_column=subject_column_for(manifest.subject_column, data.subject_column),
        group_columns=[RememberedColumn(manifest.group_column)] if manifest.group_column else None,
    )
    opened = (reader := reader_for(ranker.scorer, data, labels="some")).open(data.dataset, whole=False)
    rows = list(reader.rows_in(opened))
    if not isinstance(opened, list) and os.path.isdir(data.name):
        _keep_class_folders(rows, classes, data)
    if not is_switched_off(data.subject_column):
        join_repeated_ids(rows, "id")

    values = named_by_numbers([row.label for row in rows if row.label], classes if data.bins is None else ())
    unknown = find_placeholders(values, classes, data.bins, skip=data.skip_unreadable)
    known = sorted(set(values) - unknown)
    ranks = dict(zip(known, rank_labels(known, labels=classes, bins=data.bins)[1], strict=True))
    labels, counts, arrivals, earlier = iter(values), Counter[str](), [], dict(files)
    files.clear()  # so that it holds only what is still there
    for row in rows:
        # A row is its content and its name. Rows without names are their content and how often that has occurred.
        name, content = "" if row.named_by == "line" else row.id, _content_of(row, ranker, earlier, files)
        counts[name + content] += 1
        key = digest(f"{name} {content} {counts[name + content]}".encode(errors="replace"))
        rank = ranks.get(next(labels)) if row.label else None
        rank = len(classes) - 1 - rank if manifest.reverse and rank is not None else rank
        arrivals.append(Arrival(row, key, unit_of(fold(row.subject)) if row.subject else key, rank))
    return arrivals


def unit_of(subject: str) -> str:
    return digest(f"subject {subject}".encode(errors="replace"))


def _keep_class_folders(rows: list[Row], classes: list[str], data: DataOptions) -> None:
    """Only a folder that stands for a class gives a label. A file that moves into one is still the same row."""
    folders = {row.label for row in rows if row.label and (parse_number(row.label) or 0) <= _LARGEST_NUMBERED_CLASS}
    known = set()
    for folder in folders:
        with suppress(ValueError):
            rank_labels(named_by_numbers([folder], classes), labels=classes, bins=data.bins)
            known.add(folder)
    for row in rows:
        row.id, row.label = Path(row.input).name, row.label if row.label in known else ""


def _content_of(row: Row, ranker: Ranker, earlier: dict[str, str], files: dict[str, str]) -> str:
    if not (ranker.scorer.modality == "image" and isinstance(row.input, str) and os.path.isfile(row.input)):
        return digest(repr(row.item).encode(errors="replace"))
    stamp = digest(os.fsencode(f"{os.path.abspath(row.input)} {file_stamp(row.input)}"))
    files[stamp] = earlier.get(stamp) or digest(Path(row.input).read_bytes())
    return files[stamp]
