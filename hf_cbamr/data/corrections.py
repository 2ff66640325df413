"""Apply the labels that a person has corrected, to training rows only. docs/audit.md says why."""

import logging
import warnings
from collections import defaultdict
from pathlib import Path

import pandas as pd
from datasets import DatasetDict

from .checks import fingerprints_of, paths_of
from .labels import rank_labels
from .readers.tables import read_table
from .rows import some_of
from .splits import read_column
from .spreadsheet import from_text

logger = logging.getLogger(__name__)


def with_corrections(splits: DatasetDict, path: str, encoding: str | None = None) -> DatasetDict:
    """`path` is a table of `id` and `corrected`, which is empty for the rows to leave as they are."""
    table = read_table(path, expected=("id", "corrected"), encoding=encoding).rename(columns=str.lower)
    if not {"id", "corrected"} <= set(table):
        raise ValueError(f"{path} needs the columns id and corrected; it has {some_of(table, 20)}.")
    table, train = table[table["corrected"] != ""], splits["train"]
    ranks = rank_labels([from_text(cell) for cell in table["corrected"]], labels=train.features["label"].names)[1]
    wanted: dict[str, int] = {}
    for name, rank in zip(_current_ids(table, splits, path), ranks, strict=True):
        if wanted.setdefault(name, rank) != rank:
            raise ValueError(f"{path} gives {name!r} two different classes. Keep one.")
    if unknown := wanted.keys() - {name for rows in splits.values() for name in read_column(rows, "id")}:
        hint = " A spreadsheet may have dropped their leading zeros." * all(map(str.isdigit, unknown))
        raise ValueError(f"{path} corrects rows that the data does not have: {some_of(sorted(unknown))}.{hint}")
    ids = read_column(train, "id")
    if held_out := wanted.keys() - set(ids):
        warnings.warn(f"{len(held_out):,} corrections are of held-out rows, which keep their labels.", stacklevel=3)
    if not wanted:
        warnings.warn(f"--corrections will have no effect: the column corrected of {path} is empty.", stacklevel=3)
    logger.info("Corrected the labels of %d training rows.", len(wanted) - len(held_out))
    labels = [wanted.get(name, label) for name, label in zip(ids, read_column(train, "label"), strict=True)]
    corrected = train.remove_columns("label").add_column("label", labels, feature=train.features["label"])
    corrected = corrected.select_columns(train.column_names)
    corrected.info.description = train.info.description
    return DatasetDict({**splits, "train": corrected})


def _current_ids(table: pd.DataFrame, splits: DatasetDict, path: str) -> list[str]:
    """Each correction's row. An audit's list finds it by its content, as line numbers move when a table is edited."""
    ids = [from_text(cell) for cell in table["id"]]
    if "content" not in table:
        return _by_id_or_path(ids, splits)
    holders = defaultdict(list)
    for rows in splits.values():
        for name, found in zip(read_column(rows, "id"), fingerprints_of(rows), strict=True):
            holders[found.content].append(name)
    current = []
    for name, content in zip(_by_id_or_path(ids, splits), map(from_text, table["content"]), strict=True):
        if content and name not in holders[content] and len(holders[content]) != 1:
            problem = "several other rows have" if holders[content] else "no row has"
            raise ValueError(f"{path} corrects {name!r}, whose content {problem} now. Clear it, or audit again.")
        current.append(name if not content or name in holders[content] else holders[content][0])
    return current


def _by_id_or_path(names: list[str], splits: DatasetDict) -> list[str]:
    """A name that is no row's id may be the end of one row's path."""
    paths = {
        name: path
        for rows in splits.values()
        for name, path in zip(read_column(rows, "id"), paths_of(rows), strict=True)
    }
    holders = defaultdict(list)
    for name, path in paths.items() if not paths.keys() >= set(names) else ():
        for start in range(1, len(parts := Path(path).parts)):
            holders["/".join(parts[start:])].append(name)
    return [holders[name][0] if name not in paths and len(holders[name]) == 1 else name for name in names]
