"""Bring whatever rows a trainer takes into the columns that a ranker reads."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import datasets
from PIL import Image

from .origin import ORIGIN_COLUMN, origin_of
from .splits import read_column
from .subject_names import tidy_subjects, unknown_subjects, without_subject_error
from .subject_search import search_subject_column

# The usual names of the inputs, in order of preference.
_TEXT_PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"))
_STRINGS = ("string", "large_string")
_COLUMNS = {"image": (("image",), ("img",)), "text": (*_TEXT_PAIRS, ("text",), ("sentence",))}


def raw_columns(columns: Collection[str], modality: str | None = None) -> dict[str, str]:
    """From the names of a row's raw inputs to `image`, or to `text` and perhaps `text_pair`."""
    for kind in [modality] if modality else _COLUMNS:
        if names := next((names for names in _COLUMNS[kind] if set(names) <= set(columns)), None):
            return dict(zip(names, (kind, "text_pair"), strict=False))
    return {}


def as_raw_rows(
    dataset: Any,
    modality: str | None,
    label_columns: Sequence[str] | None = None,
    group_column: str | None = None,
    *,
    asks: bool = False,
) -> datasets.Dataset | None:
    """A `Dataset` with a `label` and raw inputs, or None if the rows have none. A stream is read to its end.

    If it `asks`, subjects that are in doubt are an error, as they must be where the rows set thresholds.
    """
    if not isinstance(dataset, datasets.Dataset):
        rows = (dataset[row] for row in range(len(dataset))) if hasattr(dataset, "__len__") else dataset
        rows = [row if isinstance(row, Mapping) else {"image": row[0], "label": row[1]} for row in rows]
        kept = (
            [name for name, value in rows[0].items() if isinstance(value, str | int | Mapping | Image.Image)]
            if rows
            else []
        )
        dataset = datasets.Dataset.from_dict({name: [row[name] for row in rows] for name in kept})
    names = raw_columns(dataset.column_names, modality)
    label = next((name for name in (*(label_columns or ()), "labels", "label") if name in dataset.column_names), None)
    if not names or label is None or "list" in str(dataset.data.schema.field(next(iter(names))).type):
        return None
    names[label] = "label"
    dataset = dataset.with_format(None)
    subjects = _subjects(dataset, [name for name in dataset.column_names if name not in names], group_column, asks)
    # Beside `subject`, as from `load_data`, any other column of strings holds groups.
    strings = [name for name, kind in dataset.features.items() if getattr(kind, "dtype", None) in _STRINGS]
    wanted = ["id", ORIGIN_COLUMN, group_column, *(strings if "subject" in dataset.features else ())]
    taken = {*names, *names.values(), "subject"}
    others = [name for name in dataset.column_names if name in wanted and name not in taken]
    renamed = {old: new for old, new in names.items() if old != new}
    if origin_of(dataset) and "subject" in dataset.features:
        return dataset.select_columns([*names, *others, "subject"]).rename_columns(renamed)
    rows = dataset.select_columns([*names, *others]).rename_columns(renamed)
    return rows if subjects is None else rows.add_column("subject", subjects)


def _subjects(
    dataset: datasets.Dataset, columns: list[str], group_column: str | None, asks: bool
) -> list[str | None] | None:
    """Each row's subject, if a column names them. Unless it `asks`, a column that is in doubt is passed over."""
    if origin_of(dataset) and "subject" in columns:
        return None

    def cells_of(column: str) -> list[str | None]:
        if not isinstance(dataset.features[column], datasets.Value | datasets.ClassLabel):
            return [None] * len(dataset)
        return [None if cell is None else str(cell) for cell in read_column(dataset, column)]

    try:
        column = search_subject_column(columns, cells_of, None, "the data", [group_column or ""])
    except ValueError:
        if asks:
            raise
        return None
    if column is None:
        return None
    subjects = tidy_subjects(cells_of(column))
    unknown = unknown_subjects(subjects)
    if unknown and asks:
        raise without_subject_error([f"row {row}" for row in unknown], repr(column))
    return subjects
