"""Find the input, label, subject and group columns of tables and data sets, and list their rows."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from .files import is_image, is_image_file
from .labels import column_key, fold
from .paths import image_ids, locate_images
from .rows import UNKNOWN, Listing, Row, some_of
from .splits import SPLITS, split_named
from .subjects import NO_SUBJECTS, RememberedColumn, find_subject_column, is_switched_off

if TYPE_CHECKING:
    from datasets import Dataset

IMAGE_NAMES = ("image", "img", "path", "file", "file_name", "file_path", "image_path", "image_name", "photo")
TEXT_NAMES = ("text", "sentence", "review", "comment", "content")
_LABEL_NAMES = ("label", "labels", "grade", "class", "level", "rating", "target", "score")
_RESERVED_NAMES = ("image", "text", "text_pair", "label", "id", "subject")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named; the input and the label are looked for when they are None."""

    input: str | None = None
    label: str | None = None
    subject: str | None = None
    groups: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if reserved := [name for name in self.groups if name in _RESERVED_NAMES]:
            raise ValueError(f"A group column cannot be called {reserved[0]!r}, which the result uses. Rename it.")

    @property
    def named(self) -> list[str]:
        subject = None if is_switched_off(self.subject) or isinstance(self.subject, RememberedColumn) else self.subject
        return [name for name in (self.input, self.label, subject, *self.groups) if name is not None]

    @property
    def expected(self) -> list[str]:
        return [*self.named, *IMAGE_NAMES, *TEXT_NAMES, *_LABEL_NAMES, "diagnosis"]


@dataclass
class Table:
    name: str  # For messages and row ids.
    frame: pd.DataFrame  # As `read_table` returns it.
    base: Path  # Where relative image paths start.
    split: str | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)  # Of ClassLabel columns.
    ordered_names: dict[str, list[str]] = field(default_factory=dict)  # Of those whose order somebody chose.
    stored_images: "dict[str, Dataset]" = field(default_factory=dict)  # In `frame`: their paths, or blank.
    id_prefix: str = ""


def list_tables(tables: Sequence[Table], columns: Columns) -> Listing:
    """One listing from one table, or from several with the same columns, such as one for each split."""
    first = min(tables, key=lambda table: table.split != "train")
    input_name, label_name = _choose_columns(first, columns)
    others = [name for name in first.frame if name not in (input_name, label_name) or name == columns.subject]
    subject = find_subject_column(others, columns.subject, first.name)
    is_off = subject is None and is_switched_off(columns.subject)
    columns = Columns(input_name, label_name, subject, columns.groups)
    # Images that are plain files go by their paths, which are checked once rather than on every load.
    stored = any(input_name in table.stored_images and not all(table.frame[input_name]) for table in tables)
    images = (
        input_name in first.stored_images
        or _holds_images(first.frame[input_name])
        or _names_images(first, input_name)
        or column_key(input_name) in map(column_key, IMAGE_NAMES)
    )
    listing = Listing([], "image" if images else "text", columns.groups, first.class_names.get(label_name))
    listing.ordered_labels = first.ordered_names.get(label_name)
    # The subjects of `load_data`'s own results are often just digests, which no later table will have.
    is_own_result = subject == "subject" and "label" in first.ordered_names
    listing.subject_column = NO_SUBJECTS if is_off else None if is_own_result else subject
    parts = []
    for table in tables:
        if (
            table is not first
            and table.split == "test"
            and not any(any(table.frame[name]) for name in _present(table, [label_name]))
        ):
            warnings.warn(f"{table.name} has no labels and was left out.", stacklevel=2)
            continue
        rows = _list_rows(table, columns, paths=images and not stored)
        if not is_off:
            _join_repeated_ids(table, rows)
        if stored:
            parts.append(table.stored_images[_find(table, input_name, "--input_column")])
            for position, row in enumerate(rows, start=len(listing.rows)):
                row.input = position
        listing.rows += rows
    if stored:
        from datasets import concatenate_datasets

        listing.stored_images = concatenate_datasets(parts)
    _tidy(listing.rows, columns)
    return listing


def _present(table: Table, names: Sequence[str]) -> list[str]:
    keys = {column_key(name) for name in names}
    return [column for column in table.frame.columns if column_key(column) in keys]


def _find(table: Table, name: str, flag: str) -> str:
    return _only(table, [name] if name in table.frame else _present(table, [name]), f"column {name!r}", flag)


def _only(table: Table, found: Sequence[str], what: str, flag: str) -> str:
    frame = table.frame
    if len(found) > 1:
        raise ValueError(f"In {table.name}, the {what} could be {some_of(map(repr, found))}. Choose with {flag}.")
    if not found:
        raise ValueError(
            f"Found no {what} in {table.name}, whose header reads {some_of(map(repr, frame.columns), 30)}. "
            f"Name one of these with {flag}, or add a header row."
        )
    if (twin := f"{found[0]}.1") in frame and not frame[twin].equals(frame[found[0]]):
        raise ValueError(f"{table.name} has two different columns called {found[0]!r}. Rename one.")
    return found[0]


def _holds_images(cells: pd.Series) -> bool:
    sample = [cell for cell in cells.iloc[:100] if cell]
    return sum(map(is_image, sample)) > len(sample) / 2


def _names_images(table: Table, column: str) -> bool:
    """Whether the cells are ids that name image files but for the suffix."""
    sample = [cell for cell in table.frame[column].iloc[:: max(1, len(table.frame) // 20)] if cell]
    if not sample or any(len(cell) > 200 or "://" in cell or "\0" in cell for cell in sample):
        return False
    found = locate_images(sample, table.base, table.name)
    return sum(map(is_image_file, found)) > len(sample) / 2


def _choose_columns(table: Table, columns: Columns) -> tuple[str, str]:
    taken = _present(table, [*columns.named, "id", "split"])
    free = [name for name in table.frame.columns if name not in taken]

    def first_match(*guesses: Sequence[str]) -> list[str]:
        return next((found for guess in guesses if (found := [name for name in free if name in guess])), [])

    if columns.label is not None:
        label = _find(table, columns.label, "--label_column")
    else:
        found = first_match(
            _present(table, ["label"]),
            list(table.class_names),
            _present(table, _LABEL_NAMES),
            _present(table, ["diagnosis"]),
        )
        label = _only(table, found, "label column", "--label_column")
        free.remove(label)
    if columns.input is not None:
        return _find(table, columns.input, "--input_column"), label
    pictures = [name for name in free if name in table.stored_images or _holds_images(table.frame[name])]
    texts = _present(table, TEXT_NAMES)
    found = first_match([*(list(table.stored_images) or pictures), *texts], _present(table, IMAGE_NAMES))
    ids = [name for name in (*free, *_present(table, ["id"])) if not found and table.frame[name].is_unique]
    found = found or [name for name in ids if _names_images(table, name)]
    return _only(table, found, "column of images or text", "--input_column"), label


def _list_rows(table: Table, columns: Columns, *, paths: bool) -> list[Row]:
    def cells(name: str | None, flag: str) -> list[str]:
        return table.frame[_find(table, name, flag)].tolist() if name else [""] * len(table.frame)

    lines = table.frame.index
    inputs, labels = cells(columns.input, "--input_column"), cells(columns.label, "--label_column")
    if blank := [line for line, label in zip(lines, labels, strict=True) if not label]:
        raise ValueError(f"{table.name} has no {columns.label!r} in row {some_of(blank)}. Fill in or remove such rows.")

    ids = [f"{table.name}:{line}" for line in lines]
    if paths:
        ids = [table.id_prefix + name if name else place for name, place in zip(image_ids(inputs), ids, strict=True)]
        inputs = locate_images(inputs, table.base, table.name)
    elif (own := _present(table, ["id"])) and all(table.frame[own[0]]) and table.frame[own[0]].is_unique:
        ids = table.frame[own[0]].tolist()
    subjects = [_known(cell) for cell in cells(columns.subject, "--subject_column")]
    groups = [[_known(cell) for cell in cells(name, "--group_columns")] for name in columns.groups]
    splits = _given_splits(table, inputs if paths else None)
    pair = next((name for name in _present(table, ["text_pair"]) if not paths and name != columns.input), None)
    pairs = table.frame[pair].tolist() if pair else [None] * len(lines)
    return [
        Row(ids[i], inputs[i], labels[i], subjects[i], splits[i], tuple(group[i] for group in groups), pairs[i])
        for i in range(len(lines))
    ]


def _join_repeated_ids(table: Table, rows: list[Row]) -> None:
    """Rows without a subject that are listed under one id, as a join leaves them, are one subject."""
    for column in _present(table, ["id"])[:1]:
        counts = Counter(table.frame[column])
        for row, name in zip(rows, table.frame[column], strict=True):
            if _known(name) and counts[name] > 1:
                row.id, row.subject = name, row.subject or f"{table.name}:{name}"


def _known(cell: str) -> str | None:
    return None if cell.lower() in UNKNOWN else cell


def _given_splits(table: Table, paths: list[str] | None) -> list[str | None]:
    column = _present(table, ["split"])
    if paths and not column and table.split is None and Path(table.name).stem.lower() == "metadata":
        # As in `datasets`, one such file may lie above the folders of the splits.
        tops = [split_named(Path(os.path.relpath(path or table.base, table.base), "_").parts[0]) for path in paths]
        return tops if all(tops) and "train" in tops else [None] * len(paths)
    if not column or table.split not in (None, "train"):
        return [table.split] * len(table.frame)
    cells = table.frame[column[0]]
    if unknown := sorted(cell for cell in set(cells) if cell and not split_named(cell)):
        raise ValueError(
            f"The column {column[0]!r} of {table.name} holds {some_of(map(repr, unknown))}. Use {', '.join(SPLITS)}, "
            "or rename the column."
        )
    return [split_named(cell) for cell in cells]


def _tidy(rows: list[Row], columns: Columns) -> None:
    """Make ids unique, and give each subject and group one spelling."""
    values = [Counter(row.subject for row in rows)]
    values += [Counter(row.groups[index] for row in rows) for index in range(len(columns.groups))]
    subject_spelling, *group_spellings = map(_usual_spellings, values)
    if columns.subject and values[0][None]:
        warnings.warn(
            f"{values[0][None]:,} rows have no {columns.subject!r}; each counts as its own subject.", stacklevel=2
        )
    used: set[str] = set()
    repeats: Counter[str] = Counter()
    for row in rows:
        row.subject = subject_spelling.get(row.subject)
        row.groups = tuple(spelling.get(value) for spelling, value in zip(group_spellings, row.groups, strict=True))
        name = row.id
        while row.id in used:
            repeats[name] += 1
            row.id = f"{name}#{repeats[name] + 1}"
        used.add(row.id)


def _usual_spellings(counts: Counter[str | None]) -> dict[str | None, str]:
    usual: dict[str, str] = {}
    values = sorted(filter(None, counts), key=lambda value: (-counts[value], value))
    return {value: usual.setdefault(fold(value), value) for value in values}
