"""Turn a table's cells into rows: a piece at a time, or as one listing with tidy subjects and groups."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import pandas as pd

from ...modalities.texts import fold
from ..groups import refuse_measurements
from ..origin import ORIGIN_COLUMN, Origin, origin_in
from ..rows import SELECTION_COLUMN, SKIP, UNKNOWN, Listing, Row, join_repeated_ids, some_of
from ..splits import CHOSEN, SPLITS, split_in_name, split_named
from ..spreadsheet import from_text
from ..subject_names import tidy_subjects
from ..subject_search import search_subject_column
from ..subjects import NO_SUBJECTS, RememberedColumn, is_switched_off
from .columns import Columns, Layout, Table, find_layout
from .numbers import parse_numbers
from .paths import image_ids, locate_images

_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d\d")


def rows_of(table: Table, layout: Layout) -> Iterator[Row]:
    """Yield each row. Its id is its own, or else its image's path as it is written, or else its line."""
    frames: Any = chain([table.frame], table.rest)
    has_paths = layout.modality == "image" and all(isinstance(cell, str) for cell in table.frame[layout.inputs[0]])
    if has_paths or layout.modality == "scores":
        # A piece of the table could find namesakes of its images, or take another decimal mark.
        used = [*layout.inputs, layout.label, layout.id, layout.subject, *layout.groups.values()]
        frames = [pd.concat(frame[list(dict.fromkeys(filter(None, used)))] for frame in frames)]
    for frame in frames:
        cells = [frame[column].tolist() for column in layout.inputs]
        if layout.modality == "scores":
            inputs: Any = zip(*(read_numbers(table, frame, column).tolist() for column in layout.inputs), strict=True)
        else:
            inputs = locate_images(cells[0], table.base, table.name) if has_paths else cells[0]
        parts = zip(
            frame.index,
            read_names(table, frame, layout.id),
            cells[0] if has_paths else repeat(""),
            inputs,
            frame[layout.label].tolist() if layout.label else repeat(""),
            read_names(table, frame, layout.subject),
            zip(*(read_names(table, frame, column) for column in layout.groups.values()), strict=True)
            if layout.groups
            else repeat(()),
            cells[1] if layout.modality == "text" and cells[1:] else repeat(None),
            strict=False,
        )
        for line, own, path, item, label, subject, groups, pair in parts:
            name = own or path or f"{table.name}:{line}"
            yield Row(
                name, item, label, subject, table.split, groups, pair, "id" if own else "path" if path else "line"
            )


def read_numbers(table: Table, frame: pd.DataFrame, column: str) -> Any:
    return parse_numbers(frame[column].tolist(), f"In {table.name}, {column!r}")


def read_names(table: Table, frame: pd.DataFrame, column: str | None) -> list[str | None]:
    """The cells of a column of ids, subjects or groups, with None for what is unknown."""
    if column is None:
        return [None] * len(frame)
    cells = frame[column].tolist()
    if "E+" in "".join(cells) and (rounded := next(filter(_ROUNDED_NUMBER.fullmatch, cells), None)):
        raise ValueError(
            f"In {table.name}, {column!r} holds {rounded}: a spreadsheet has rounded a long id, and lost its last "
            "digits. Take the column from the original again, formatted as text."
        )
    return [None if cell.lower() in UNKNOWN else from_text(cell) if cell[0] == "'" else cell for cell in cells]


def usual_spellings(values: Sequence[str | None]) -> list[str | None]:
    """The values, each in the most common of its spellings."""
    counts, usual = Counter(values), dict[str, str]()
    ordered = sorted(filter(None, counts), key=lambda value: (-counts[value], value))
    spelling: dict[str | None, str] = {value: usual.setdefault(fold(value), value) for value in ordered}
    return [*map(spelling.get, values)]


def refuse_blanks(table: Table, column: str, advice: str = "") -> None:
    if blank := table.frame.index[table.frame[column] == ""].tolist():
        raise ValueError(
            f"{table.name} has no {column!r} in line {some_of(blank)}. Fill in or remove such rows.{advice}"
        )


def with_subject_column(
    tables: Sequence[Table], layout: Layout, columns: Columns, ignored: Sequence[str] = ()
) -> Layout:
    """The layout of whole tables with the subject column that their cells show. Raises if the user must decide."""
    if layout.label is None and layout.subject is None and isinstance(columns.subject, RememberedColumn):
        return layout
    if {"id", "subject", "cut_0"} <= set(tables[0].frame) and layout.subject == "subject":  # a run's predictions
        return layout
    used = {*layout.inputs, layout.label, *ignored} - {columns.subject}
    others = [name for name in tables[0].frame if name not in used and name not in tables[0].stored_images]

    def cells_of(column: str) -> list[str | None]:
        return [cell for table in tables if column in table.frame for cell in read_names(table, table.frame, column)]

    found = search_subject_column(others, cells_of, columns.subject, tables[0].name, layout.groups.values())
    return replace(layout, subject=found)


def list_tables(tables: Sequence[Table], columns: Columns) -> Listing:
    """One listing from a whole table, or from several with the same columns, such as one for each split."""
    first = min(tables, key=lambda table: table.split != "train")
    origin = _restore_origin(tables)
    layout = find_layout(first, columns)
    if origin is None or "subject" not in first.frame:
        layout = with_subject_column([first, *(table for table in tables if table is not first)], layout, columns)
    (input_name, *_), label = layout.inputs, layout.label or ""
    is_off = layout.subject is None and is_switched_off(columns.subject)
    is_own_result = origin is not None and layout.subject == "subject"
    same = replace(columns, input=input_name, label=layout.label, subject=layout.subject or NO_SUBJECTS)
    # Images that are plain files go by their paths, which are checked once rather than on every load.
    is_stored = any(input_name in table.stored_images and not all(table.frame[input_name]) for table in tables)
    rows, stored = list[Row](), []
    for table in tables:
        has_labels = any(any(table.frame[name]) for name in table.present([label]))
        if table is not first and table.split in ("test", None) and not has_labels:
            warnings.warn(f"{table.name} has no labels and was left out.", stacklevel=2)
            continue
        own = find_layout(table, replace(same, modality=layout.modality))
        if len(own.inputs) != len(layout.inputs):
            raise ValueError(f"Only one of {first.name} and {table.name} has a text_pair. Give both the same columns.")
        listed, selections = _list_rows(table, own), _selections(table)
        if columns.labels == "all" and own.label and not (selections or columns.skips_blanks):
            refuse_blanks(
                table, own.label, " If the labelled rows are a random sample, --skip_unreadable leaves out the others."
            )
        for row, selection in zip(listed, selections, strict=False):
            row.split = row.split if selection == "random" else CHOSEN
            # `select` has put an apostrophe before each text that a spreadsheet would evaluate.
            row.input, row.text_pair = (
                from_text(one) if isinstance(one, str) else one for one in (row.input, row.text_pair)
            )
            row.label = "" if fold(row.label) == SKIP else row.label
        if not is_off and layout.subject is None:
            join_repeated_ids(listed, table.name)
        if is_stored:
            stored.append(table.stored_images[own.inputs[0]])
            for position, row in enumerate(listed, start=len(rows)):
                row.input = position
        rows += listed
    _tidy(rows, layout)

    listing = Listing(rows, layout.modality, tuple(layout.groups), first.class_names.get(label))
    listing.ordered_labels = first.ordered_names.get(label)
    listing.reverse = origin is not None and origin.reverse and label == "label"
    listing.subject_column = NO_SUBJECTS if is_off else layout.subject
    if origin and is_own_result:
        # Later tables will have the source's column, and not this one.
        listing.subject_column = origin.subject_column
        for row in rows:
            row.subject = row.subject if origin.names_subject(row.subject) else None
    if stored:
        from datasets import concatenate_datasets

        listing.stored_images = concatenate_datasets(stored)
    return listing


def _restore_origin(tables: Sequence[Table]) -> Origin | None:
    """The tables' origin, if `load_data` made them. Labels that have lost their names get them back."""
    cells: set[str] = set()
    for table in tables:
        if ORIGIN_COLUMN in table.frame:
            cells.update(table.frame[ORIGIN_COLUMN])
        elif len(table.frame):
            cells.add(table.origin.as_cell() if table.origin else "")
    origin = origin_in(cells)
    if origin is None:
        return Origin() if _has_digests_for_subjects(tables[0]) else None
    if not origin.classes:
        return origin
    name_of = {str(rank): name for rank, name in enumerate(origin.classes)}
    name_of |= {f"{rank}.0": name for rank, name in name_of.items()}
    for table in tables:
        if "label" in table.frame and "label" not in table.class_names:
            if set(table.frame["label"]) <= {*name_of, ""}:
                table.frame["label"] = [name_of.get(cell, "") for cell in table.frame["label"]]
            table.class_names["label"] = list(origin.classes)
            table.ordered_names["label"] = list(origin.classes)
    return origin


def _has_digests_for_subjects(table: Table) -> bool:
    """Whether these are rows from `load_data` that had no subjects, and have lost their origin."""
    return {"id", "subject"} <= set(table.frame) and not any(map(Origin().names_subject, table.frame["subject"]))


def _list_rows(table: Table, layout: Layout) -> list[Row]:
    """The rows with their given splits, and with ids that say nothing of this machine."""
    rows = list(rows_of(table, layout))
    by_path = [row for row in rows if row.named_by == "path"]
    for row, name in zip(by_path, image_ids([row.id for row in by_path]), strict=True):
        row.id = table.id_prefix + name
    for row, split in zip(rows, _given_splits(table, rows, layout), strict=True):
        row.split = split
    return rows


def _selections(table: Table) -> list[str]:
    """How each row was selected, if this is a sheet from `select`. Rows that were added by hand have no mark."""
    marks = [fold(cell) for name in table.present([SELECTION_COLUMN])[:1] for cell in table.frame[name]]
    return marks if any(marks) and set(marks) <= {"random", CHOSEN, ""} else []


def _given_splits(table: Table, rows: list[Row], layout: Layout) -> list[str | None]:
    column, is_metadata = table.present(["split"]), Path(table.name).stem.lower() == "metadata"
    if layout.modality == "image" and is_metadata and not column and table.split is None:
        # As in `datasets`, one such file may lie above the folders of the splits.
        places = (Path(os.path.relpath(str(row.input) or table.base, table.base)).parent.as_posix() for row in rows)
        splits = [split_in_name(place) for place in places]
        return splits if all(splits) and "train" in splits else [None] * len(rows)
    if not column or table.split not in (None, "train"):
        return [table.split] * len(rows)
    cells = table.frame[column[0]]
    if unknown := sorted(cell for cell in set(cells) if cell and not split_named(cell)):
        raise ValueError(
            f"The column {column[0]!r} of {table.name} holds {some_of(map(repr, unknown))}. Use {', '.join(SPLITS)}, "
            "or rename the column."
        )
    return [split_named(cell) for cell in cells]


def _tidy(rows: list[Row], layout: Layout) -> None:
    """Make ids unique, and give each subject and group one spelling."""
    subjects = tidy_subjects([row.subject for row in rows])
    groups = [usual_spellings([row.groups[index] for row in rows]) for index in range(len(layout.groups))]
    for column, values in zip(layout.groups, groups, strict=True):
        refuse_measurements(column, values)
    used, repeats = set[str](), Counter[str]()
    for position, row in enumerate(rows):
        row.subject, row.groups, name = subjects[position], tuple(values[position] for values in groups), row.id
        while row.id in used:
            repeats[name] += 1
            row.id = f"{name}#{repeats[name] + 1}"
        used.add(row.id)
