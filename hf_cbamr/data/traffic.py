"""The rows that `hf-cbamr monitor` reads: inputs from service, of which some may have an audited label."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .files import TABLE_SUFFIXES
from .labels import fold, parts_of, rank_labels
from .rows import UNKNOWN
from .subjects import RememberedColumn, find_subject_column, is_switched_off
from .unlabelled import read_inputs


class Arrival(NamedTuple):
    id: str
    input: Any
    rank: int | None
    subject: str | None
    group: str | None
    is_named: bool  # by more than its line


def read_traffic(
    source: str,
    labels: list[str],
    modality: str,
    *,
    takes_pairs: bool,
    input_column: str | None,
    label_column: str | None,
    subject_column: str | None,
    group_column: str | None = None,
) -> list[Arrival]:
    """A table's label cell may be empty. In a folder, the images in a subfolder named after a class have that label."""
    inputs = list(read_inputs([source], modality, input_column, takes_pairs))
    if Path(source).suffix.lower() in TABLE_SUFFIXES:
        cells = list(_table_cells(Path(source), input_column, label_column, subject_column, group_column))
    elif (
        label_column
        or input_column
        or not (isinstance(subject_column, RememberedColumn | None) or is_switched_off(subject_column))
    ):
        raise ValueError(f"{source} is no table, so column names do not apply.")
    else:
        classes = {fold(part) for label in labels for part in (label, *parts_of(label))}
        names = [os.path.relpath(name, source) if os.path.isdir(source) else "" for name, _ in inputs]
        folders = [Path(name).parts[0] if len(Path(name).parts) > 1 else "" for name in names]
        cells = [(folder if fold(folder) in classes else "", "", "") for folder in folders]
        # A file that moves into its class's folder is still the same row.
        inputs = [(Path(name).name or own, item) for name, (own, item) in zip(names, inputs, strict=True)]
    given = sorted({label for label, *_ in cells} - {""})
    ranks = dict(zip(given, rank_labels(given, labels=labels)[1], strict=True))
    return [
        Arrival(
            name,
            item,
            ranks.get(label),
            _known(subject),
            _known(fold(group)),
            not name.startswith((f"{source}:", f"{Path(source)}:", "stdin:")),
        )
        for (name, item), (label, subject, group) in zip(inputs, cells, strict=True)
    ]


def _known(cell: str) -> str | None:
    return None if cell.lower() in UNKNOWN else cell


def _table_cells(
    path: Path, input_column: str | None, label: str | None, subject: str | None, group: str | None
) -> Iterator[tuple[str, str, str]]:
    from .labels import column_key
    from .tables import stream_table
    from .unlabelled import expected_columns

    header: dict[str, None] = {}
    for frame in stream_table(path, expected=expected_columns(input_column), verbatim=True):
        header |= dict.fromkeys(frame)
        by_key = {column_key(name): frame[name].tolist() for name in frame}
        blank = [""] * len(frame)
        labels = by_key.get(column_key(label or "label"), blank)
        # Subjects only count among audited rows, so a table without labels need not have the ranker's column.
        named = None if isinstance(subject, RememberedColumn) and not any(labels) else subject
        column = find_subject_column([name for name in frame if name != input_column], named, str(path))
        yield from zip(
            labels, frame[column].tolist() if column else blank, by_key.get(column_key(group or ""), blank), strict=True
        )
    if label and column_key(label) not in map(column_key, header):  # In a log, only some records may have it.
        raise ValueError(f"{path} has no column {label!r}; it has {', '.join(header)}.")
