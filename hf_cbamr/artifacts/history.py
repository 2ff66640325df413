"""Read the record of seen rows from an export or a checkpoint."""

from pathlib import Path
from typing import Any

from ..data.seen import SeenRows
from .digests import has_changed
from .staging import SEEN_FILE, SPLIT_LIST_FILE

UNKNOWN = SeenRows(is_complete=False)


def read_seen(folder: Path, marker: dict[str, Any] | None = None) -> SeenRows:
    """`marker` is the content of the export's. Without a record, a split list tells a part."""
    path = folder / SEEN_FILE
    if not path.is_file():
        return SeenRows.from_split_list(folder / SPLIT_LIST_FILE) if (folder / SPLIT_LIST_FILE).is_file() else UNKNOWN
    if marker is not None and has_changed({"digests": {}} | marker, path):
        raise ValueError(
            f"{path} is damaged, or belongs to another model. Restore it, or delete it to go on without a full check "
            "of which rows the model has seen."
        )
    return SeenRows.from_bytes(path.read_bytes(), path)
