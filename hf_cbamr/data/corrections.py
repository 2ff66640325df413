"""Apply the labels that a person has corrected, to training rows only. docs/audit.md says why."""

import logging
import warnings
from collections import defaultdict
from pathlib import Path

from datasets import DatasetDict

from .audit_list import AUDIT_SHEET
from .checks import fingerprints_of, paths_of
from .label_store import Draw, LabelStore, RowKey
from .label_store.sheets import read_rows
from .labels import rank_labels
from .rows import some_of
from .splits import read_column

logger = logging.getLogger(__name__)


def with_corrections(splits: DatasetDict, path: str, encoding: str | None = None) -> DatasetDict:
    """`path` is a table of `id` and `corrected`, which is empty for the rows to leave as they are."""
    train = splits["train"]
    corrections = _read_corrections(Path(path), encoding)
    names = _current_ids([key for key, _ in corrections], splits, path)
    _, ranks = rank_labels([label for _, label in corrections], labels=train.features["label"].names)
    wanted: dict[str, int] = {}
    for name, rank in zip(names, ranks, strict=True):
        if name in wanted and wanted[name] != rank:
            raise ValueError(f"{path} gives {name!r} two different classes. Keep one.")
        wanted[name] = rank
    unknown = wanted.keys() - {name for rows in splits.values() for name in read_column(rows, "id")}
    if unknown:
        hint = " A spreadsheet may have dropped their leading zeros." if all(map(str.isdigit, unknown)) else ""
        raise ValueError(f"{path} corrects rows that the data does not have: {some_of(sorted(unknown))}.{hint}")
    ids = read_column(train, "id")
    held_out = wanted.keys() - set(ids)
    if held_out:
        warnings.warn(f"{len(held_out):,} corrections are of held-out rows, which keep their labels.", stacklevel=3)
    if not wanted:
        warnings.warn(f"--corrections will have no effect: the column corrected of {path} is empty.", stacklevel=3)
    logger.info("Corrected the labels of %d training rows.", len(wanted) - len(held_out))
    labels = [wanted.get(name, label) for name, label in zip(ids, read_column(train, "label"), strict=True)]
    corrected = train.remove_columns("label").add_column("label", labels, feature=train.features["label"])
    corrected = corrected.select_columns(train.column_names)
    corrected.info.description = train.info.description
    return DatasetDict({**splits, "train": corrected})


def _read_corrections(path: Path, encoding: str | None) -> list[tuple[RowKey, str]]:
    """An audit's list gives what `audit` would keep, from all of its copies. Any other table gives what it holds."""
    if path.is_file() and AUDIT_SHEET.is_named_by(path):
        store = LabelStore(path.parent, AUDIT_SHEET, encoding, read_only=True)
        store.read_sheets()
        return list(store.labels(*Draw).items())
    corrections = []
    for row in read_rows(path, AUDIT_SHEET, encoding, is_required=True):
        content = row.code.content if row.code else row.cells.get("content", "")
        if row.label:
            corrections.append((RowKey(row.id, content), row.label))
    return corrections


def _current_ids(keys: list[RowKey], splits: DatasetDict, path: str) -> list[str]:
    """Each correction's row. An audit's list finds it by its content, as line numbers move when a table is edited."""
    names = _by_id_or_path([key.id for key in keys], splits)
    if not any(key.content for key in keys):
        return names
    holders = defaultdict(list)
    for rows in splits.values():
        for name, found in zip(read_column(rows, "id"), fingerprints_of(rows), strict=True):
            holders[found.content].append(name)
    current = []
    for name, key in zip(names, keys, strict=True):
        candidates = holders[key.content]
        if not key.content or name in candidates:
            current.append(name)
        elif len(candidates) == 1:
            current.append(candidates[0])
        else:
            problem = "several other rows have" if candidates else "no row has"
            raise ValueError(f"{path} corrects {name!r}, whose content {problem} now. Empty its cell, or audit again.")
    return current


def _by_id_or_path(names: list[str], splits: DatasetDict) -> list[str]:
    """A name that is no row's id may be the end of one row's path."""
    paths: dict[str, str] = {}
    for rows in splits.values():
        paths.update(zip(read_column(rows, "id"), paths_of(rows), strict=True))
    if paths.keys() >= set(names):
        return names
    holders = defaultdict(list)
    for name, path in paths.items():
        parts = Path(path).parts
        for start in range(1, len(parts)):
            holders["/".join(parts[start:])].append(name)
    ids = []
    for name in names:
        is_end_of_one_path = name not in paths and len(holders[name]) == 1
        ids.append(holders[name][0] if is_end_of_one_path else name)
    return ids
