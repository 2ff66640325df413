"""Which rows a model has learnt from: those of this training, and of any that it starts from."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import cached_file

from ..artifacts.staging import RANKER_FILE, SEEN_FILE, VERIFIER_FILE, check_export, marker_in, read_marker
from ..data.raw_rows import as_raw_rows
from .seen import LEARNT, SeenRows
from .stored import LOST, read_seen


def learnt_by(model: Any) -> SeenRows:
    """Trainers leave their record on the model. Otherwise it lies where the model came from."""
    if hasattr(model, "seen_rows"):
        return model.seen_rows
    timm_source = getattr(model, "pretrained_cfg", {})
    return learnt_at(
        getattr(model, "name_or_path", "") or timm_source.get("file") or timm_source.get("hf_hub_id") or ""
    )


def learnt_at(source: str | os.PathLike[str]) -> SeenRows:
    return seen_at(source).learnt()


def seen_at(source: str | os.PathLike[str]) -> SeenRows:
    """A folder or Hub id that shows no sign of fine-tuning is a base model, which has learnt none of a user's rows."""
    folder = Path(source)
    if not source or not folder.is_dir():
        return LOST if _is_export_on_hub(str(source)) else SeenRows()
    marker = marker_in(folder)
    if (folder / marker).is_file():
        seen = read_seen(folder, read_marker(folder, marker))
        seen = replace(seen, is_complete=seen.is_complete and not check_export(folder, marker))
    elif (folder / SEEN_FILE).is_file() or (folder / TRAINING_ARGS_NAME).is_file():
        seen = read_seen(folder)
    else:
        seen = SeenRows()
    return seen


def rows_of(dataset: Any, split: str, label_columns: list[str] | None = None) -> SeenRows:
    """Streams and ready tensors have no content to record."""
    if isinstance(dataset, dict):
        return sum((rows_of(part, split, label_columns) for part in dataset.values()), SeenRows())
    rows = as_raw_rows(dataset, None, label_columns) if isinstance(dataset, datasets.Dataset) else None
    if rows is None:
        return LOST
    try:
        return SeenRows.of(rows, split, LEARNT)
    except ValueError:  # a column of that name that only the user's own transform can read
        return LOST


def _is_export_on_hub(name: str) -> bool:
    if name.count("/") != 1 or name.startswith("timm/"):
        return False
    try:
        return any(
            cached_file(name, marker, _raise_exceptions_for_missing_entries=False)
            for marker in (RANKER_FILE, VERIFIER_FILE)
        )
    except (OSError, ValueError):  # offline, so the model came from the cache, where a marker would be too
        return False
