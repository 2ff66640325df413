"""Bring whatever rows a trainer takes into the columns that a ranker reads."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import datasets
from PIL import Image

from .subjects import find_subject_column

# The usual names of the inputs, in order of preference.
_TEXT_PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"))
_COLUMNS = {"image": (("image",), ("img",)), "text": (*_TEXT_PAIRS, ("text",), ("sentence",))}


def raw_columns(columns: Collection[str], modality: str | None = None) -> dict[str, str]:
    """From the names of a row's raw inputs to `image`, or to `text` and perhaps `text_pair`."""
    for kind in [modality] if modality else _COLUMNS:
        if names := next((names for names in _COLUMNS[kind] if set(names) <= set(columns)), None):
            return dict(zip(names, (kind, "text_pair"), strict=False))
    return {}


def as_raw_rows(
    dataset: Any, modality: str | None, label_columns: Sequence[str] | None = None, group_column: str | None = None
) -> datasets.Dataset | None:
    """A `Dataset` with a `label` and raw inputs, or None if the rows have none. A stream is read to its end."""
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
    subject = find_subject_column(set(dataset.column_names) - names.keys(), None, "the data")
    if subject and "subject" not in dataset.column_names:
        names[subject] = "subject"
    # Beside `subject`, as from `load_data`, any other column of strings holds groups.
    others = [name for name, kind in dataset.features.items() if getattr(kind, "dtype", None) == "string"]
    others = [
        name for name in (others if "subject" in dataset.features else ()) if name not in (*names, *names.values())
    ]
    extra = [name for name in ("id", "subject") if name in dataset.features and name not in others]
    extra += [name for name in {group_column} - {*names, *others, *extra} if name and name in dataset.features]
    renamed = {old: new for old, new in names.items() if old != new}
    return dataset.with_format(None).select_columns([*names, *others, *extra]).rename_columns(renamed)
