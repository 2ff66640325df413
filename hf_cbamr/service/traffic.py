"""The rows that a monitor reads: inputs from service, of which some may have an audited label."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.files import file_stamp
from ..data.fingerprints import digest
from ..data.labels import fold, named_by_numbers, parse_number, rank_labels
from ..data.options import DataOptions
from ..data.placeholders import find_placeholders
from ..data.rows import Row, join_repeated_ids
from ..data.subjects import RememberedColumn, is_switched_off, subject_column_for
from ..inference.input_statistics import NAMES
from ..inference.inputs import reader_for
from ..inference.ranker import Ranker, decider_of
from ..inference.scorer import score_each

_LARGEST_NUMBERED_CLASS = 999  # A folder with a larger number is a date or a batch.


class Arrival(NamedTuple):
    """A row, with a digest that tells it from all others, one of its subject or else of itself, and its class."""

    row: Row
    key: str
    unit: str
    rank: int | None


class Observed(NamedTuple):
    """An arrival with the `hour` and the outcome of its decision. An unreadable one has no `scores`."""

    arrival: Arrival
    hour: str
    action: str
    is_unusual: bool
    scores: np.ndarray | None
    statistics: np.ndarray | None


def in_terms_of(ranker: Ranker, data: DataOptions) -> DataOptions:
    """The options with the ranker's classes, lowest first, and with its subject and group columns."""
    manifest = ranker.manifest
    return replace(
        data,
        labels=ranker.labels[:: -1 if manifest.reverse else 1],
        subject_column=subject_column_for(manifest.subject_column, data.subject_column),
        group_columns=[RememberedColumn(manifest.group_column)] if manifest.group_column else None,
    )


def read_traffic(ranker: Ranker, data: DataOptions, files: dict[str, str]) -> list[Arrival]:
    """Read `data` as `evaluate` would, but let labels be missing. `files` remembers the digests of files."""
    data = in_terms_of(ranker, data)
    opened = (reader := reader_for(ranker.scorer, data, labels="some")).open(data.dataset, whole=False)
    rows, earlier = list(reader.rows_in(opened)), dict(files)
    if not isinstance(opened, list) and os.path.isdir(data.name):
        _keep_class_folders(rows, list(data.labels or ()), data)
    if not is_switched_off(data.subject_column):
        join_repeated_ids(rows, "id")
    files.clear()  # so that it holds only what is still there
    return as_arrivals(rows, [_content_of(row, ranker, earlier, files) for row in rows], ranker, data)


def as_arrivals(rows: list[Row], contents: list[str], ranker: Ranker, data: DataOptions) -> list[Arrival]:
    classes = list(data.labels or ())
    values = named_by_numbers([row.label for row in rows if row.label], classes if data.bins is None else ())
    unknown = find_placeholders(values, classes, data.bins, skip=data.skip_unreadable)
    known = sorted(set(values) - unknown)
    ranks = dict(zip(known, rank_labels(known, labels=classes, bins=data.bins)[1], strict=True))
    labels, counts, arrivals, highest = iter(values), Counter[str](), [], dict[str, int]()
    for row, content in zip(rows, contents, strict=True):
        # A row is its content and its name. Rows without names are their content and how often that has occurred.
        name = "" if row.named_by == "line" else row.id
        counts[name + content] += 1
        key = digest(f"{name} {content} {counts[name + content]}".encode(errors="replace"))
        rank, unit = ranks.get(next(labels)) if row.label else None, unit_of(fold(row.subject)) if row.subject else key
        arrivals.append(Arrival(row, key, unit, rank))
        if rank is not None:
            highest[unit] = max(rank, highest.get(unit, 0))
    if ranker.manifest.decide_per == "subject":
        arrivals = [one._replace(rank=highest.get(one.unit)) for one in arrivals]
    if ranker.manifest.reverse:
        return [one if one.rank is None else one._replace(rank=len(classes) - 1 - one.rank) for one in arrivals]
    return arrivals


def observe(ranker: Ranker, arrivals: list[Arrival], hour: str, batch_size: int) -> list[Observed]:
    """Score the arrivals, and decide on each as if it were its subject's only row."""
    scored = score_each(ranker.scorer, [one.row.item for one in arrivals], batch_size, True, with_statistics=True)
    decider, named = decider_of(ranker), len(NAMES[ranker.scorer.modality])
    decider, observed = replace(decider, manifest=replace(decider.manifest, decide_per="row")), []
    for arrival, one in zip(arrivals, scored, strict=True):
        decided, statistics = decider.of_row(one), None if one.statistics is None else one.statistics[:named]
        scores = None if isinstance(one.scores, ValueError) else one.scores
        observed.append(Observed(arrival, hour, decided["action"], bool(decided["unusual"]), scores, statistics))
    return observed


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
