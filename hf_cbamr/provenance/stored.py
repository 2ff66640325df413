"""Read the record of seen rows from an export or a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.digests import has_changed
from ..artifacts.staging import RESULTS_FILE, SEEN_FILE, SPLIT_LIST_FILE, read_json
from .seen import SeenRows

UNKNOWN = SeenRows(is_complete=False)  # Of a model that others trained.
LOST = SeenRows(is_complete=False, is_lost=True)  # Of one that hf-cbamr trained.


def read_seen(folder: Path, marker: dict[str, Any] | None = None) -> SeenRows:
    """`marker` is the content of the export's. Without a record, a split list tells a part."""
    path = folder / SEEN_FILE
    has_list = (folder / SPLIT_LIST_FILE).is_file()
    if not path.is_file():
        if has_list:
            return SeenRows.from_split_list(folder / SPLIT_LIST_FILE)
        is_ours = marker is not None and not _wraps_a_classifier(folder)
        return LOST if is_ours else UNKNOWN
    if marker is not None and has_changed({"digests": {}} | marker, path):
        raise ValueError(
            f"{path} is damaged, or belongs to another model. Restore it, or delete it to go on without a full check "
            "of which rows the model has seen."
        )
    seen = SeenRows.from_bytes(path.read_bytes(), path)
    if has_list and not seen.learnt_names.ids:
        return replace(seen, learnt_names=SeenRows.from_split_list(folder / SPLIT_LIST_FILE).learnt_names)
    return seen


def _wraps_a_classifier(folder: Path) -> bool:
    """Whether `hf-cbamr calibrate` made this ranker of a model that others trained."""
    return (folder / RESULTS_FILE).is_file() and "classifier" in read_json(folder / RESULTS_FILE)
