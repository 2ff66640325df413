"""Read anyone's scores and labels from a table."""

import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..data.labels import column_key, fold, rank_labels
from ..data.options import DataOptions
from ..data.placeholders import find_placeholders
from ..data.rows import UNKNOWN, some_of
from ..data.spreadsheet import from_text
from ..data.subjects import find_subject_column, is_switched_off
from ..data.tables import ordered_columns, read_table
from ..metrics import cut_scores
from ..metrics.inputs import refuse_class_scores
from .scored_rows import ScoredRows

_LABEL_NAMES = ("label", "labels", "y_true", "target", "reference", "references", "class", "y")
_SCORE_NAMES = ("score", "scores", "y_score", "prediction", "predictions", "probability", "logit")
_ID_NAMES = ("id", "image_id", "sample_id", "image", "file", "file_name", "path", "image_path")
_GROUP = re.compile(r"group[ _-](.+)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def read_scores(
    path: str | os.PathLike[str], options: DataOptions = DataOptions(), score_columns: Sequence[str] | None = None
) -> ScoredRows:
    """The rows of a table with a label and either one score or the columns cut_0, cut_1, ...

    The columns `id`, `subject` and `group_NAME` are used where they exist, so a run's predictions read back whole.
    """
    label_column, subject_column, group_columns = options.label_column, options.subject_column, options.group_columns
    named = [name for name in (label_column, subject_column, *(score_columns or ()), *(group_columns or ())) if name]
    table = _Table(Path(path), [*named, *_LABEL_NAMES, *_SCORE_NAMES, "cut_0", "id"])
    label_column = table.one([label_column] if label_column else _LABEL_NAMES, "--label_column")
    labels = options.labels or (None if options.bins else ordered_columns(Path(path)).get(label_column))
    unknown = find_placeholders(table.filled(label_column), labels, options.bins, skip=options.skip_unreadable)
    table.frame = table.frame[~table.frame[label_column].isin(unknown)]
    score_columns = [table.one([name], "--score_columns") for name in score_columns or table.default_score_columns()]
    are_cuts = all(re.fullmatch(r"cut\d+", column_key(name)) for name in score_columns)
    scores = np.column_stack([table.numbers(name) for name in score_columns])
    if labels and scores.shape[1] == len(labels):
        scores = cut_scores(scores[:, _order_of_columns(score_columns, labels)])
    names, ranks = _classes(table.filled(label_column), labels, options.bins, scores.shape[1])
    if not labels and scores.shape[1] > max(ranks.max(), 1):
        refuse_class_scores(ranks, scores, if_unclear=not are_cuts)
    if options.reverse:
        names, ranks, scores = names[::-1], len(names) - 1 - ranks, -scores[:, ::-1]

    groups = {name: table.one([name], "--group_columns") for name in group_columns or ()}
    groups = groups or {found[1]: found[0] for name in table.frame if (found := _GROUP.fullmatch(name))}
    has_own_score = scores.shape[1] > 1 and table.present(["score"]) and not options.reverse
    return ScoredRows(
        label_names=names,
        ids=table.ids(),
        labels=ranks,
        cut_scores=np.broadcast_to(scores, (len(ranks), len(names) - 1)),
        score=table.numbers(table.present(["score"])[0]) if has_own_score else scores.mean(axis=1),
        subjects=table.subjects(subject_column, [label_column, *score_columns]),
        groups={name: table.categories(column) for name, column in groups.items()},
        repeats=table.numbers("repeat").astype(np.int64)
        if {"repeat", "subject", "cut_0"} <= set(table.frame)
        else None,
    )


def read_predictions(path: Path, label_names: Sequence[str]) -> ScoredRows:
    """A run's test_predictions.csv, whose labels are indices even where the classes are named with numbers."""
    rows = read_scores(path, DataOptions(labels=[str(rank) for rank in range(len(label_names))]))
    return replace(rows, label_names=list(label_names))


def pair_with(rows: ScoredRows, baseline: ScoredRows) -> ScoredRows:
    """`rows` with the baseline's scores, matched by id."""
    position = {name: index for index, name in enumerate(baseline.ids)}
    if absent := [name for name in rows.ids if name not in position]:
        raise ValueError(
            f"The baseline has no score for {len(absent):,} of {len(rows.ids):,} rows, such as {some_of(absent, 3)}. "
            "Score the same rows with both, and give both tables an id column or neither."
        )
    if len(baseline.label_names) != len(rows.label_names):
        raise ValueError(f"The model has the classes {rows.label_names}, but the baseline has {baseline.label_names}.")
    order = np.array([position[name] for name in rows.ids])
    if len(differing := np.flatnonzero(baseline.labels[order] != rows.labels)):
        examples = some_of((rows.ids[row] for row in differing), 3)
        raise ValueError(
            f"The baseline's labels differ in {len(differing):,} rows, such as {examples}. Both must score the same "
            "rows; tables without an id column are paired by position."
        )
    if extra := len(baseline.ids) - len(order):
        warnings.warn(f"Left out {extra:,} rows that only the baseline scored.", stacklevel=2)
    return replace(rows, cut_scores=baseline.cut_scores[order], score=baseline.score[order])


def _order_of_columns(columns: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Columns that are named after the classes, as p_mild is, go by those names. Others go by their position."""
    longest_first = sorted(labels, key=len, reverse=True)
    named = [
        next((one for one in longest_first if column_key(name).endswith(column_key(one))), None) for name in columns
    ]
    return [named.index(label) for label in labels] if set(named) == set(labels) else list(range(len(labels)))


def _classes(
    cells: list[str], labels: Sequence[str] | None, bins: Sequence[float] | None, num_scores: int
) -> tuple[list[str], np.ndarray]:
    """The class names and each row's rank. Beside cut scores, the numbers 0 to K are ranks even if some are absent."""
    indices = [str(rank) for rank in range(len(labels) if labels else num_scores + 1)]
    is_indexed = bins is None and set(cells) <= set(indices) and (labels or "0" in cells)
    if is_indexed and not set(cells) <= set(labels or ()):
        names, ranks = list(labels or indices), [int(cell) for cell in cells]
    else:
        names, ranks = rank_labels(cells, labels=labels, bins=bins)
    if num_scores not in (1, len(names) - 1):
        raise ValueError(
            f"There are {num_scores} score columns, but the {len(names)} classes ({some_of(names, 10)}) need one score "
            f"or {len(names) - 1}, one per cut. Name all classes with --labels, which also allows a column per class."
        )
    return names, np.array(ranks, dtype=np.int64)


class _Table:
    """A table's columns, found by name and checked."""

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        self.path = path
        self.frame: pd.DataFrame = read_table(path, expected=expected)

    def present(self, names: Sequence[str]) -> list[str]:
        """The columns of these names; the first name is preferred."""
        keys = [column_key(name) for name in names]
        found = [column for column in self.frame if column_key(column) in keys]
        return [column for column in found if column_key(column) == keys[0]] or found

    def one(self, names: Sequence[str], flag: str) -> str:
        found = self.present(names)
        if len(found) != 1:
            problem = f"several columns could be {names[0]!r}" if found else f"there is no column {names[0]!r}"
            raise ValueError(f"In {self.path}, {problem}: it has {some_of(self.frame, 30)}. Name one with {flag}.")
        if (twin := f"{found[0]}.1") in self.frame and not self.frame[twin].equals(self.frame[found[0]]):
            raise ValueError(f"{self.path} has two different columns called {found[0]!r}. Rename one.")
        return found[0]

    def default_score_columns(self) -> list[str]:
        matches = (re.fullmatch(r"cut(\d+)", column_key(column)) for column in self.frame)
        cuts = sorted(int(match[1]) for match in matches if match)
        if cuts != list(range(len(cuts))):
            raise ValueError(
                f"{self.path} has scores for the cuts {cuts}. Number them 0, 1, ... or use --score_columns."
            )
        return [f"cut_{cut}" for cut in cuts] or [self.one(_SCORE_NAMES, "--score_columns")]

    def filled(self, column: str) -> list[str]:
        cells = self.frame[column]
        if blank := cells.index[cells == ""].tolist():
            raise ValueError(f"{self.path} has no {column!r} in line {some_of(blank)}. Fill in or remove such rows.")
        return cells.tolist()

    def numbers(self, column: str) -> np.ndarray:
        cells = self.filled(column)
        try:
            numbers = np.array(cells, dtype=np.float64)
        except ValueError:
            numbers = np.array([_parse(cell) for cell in self._with_decimal_points(cells, column)])
        if len(wrong := np.flatnonzero(~np.isfinite(numbers))):
            raise ValueError(
                f"{self.path}, line {self.frame.index[wrong[0]]}: {column!r} is {cells[wrong[0]]!r}, which is not a "
                f"finite number ({len(wrong):,} such rows). Correct or remove them."
            )
        return numbers

    def _with_decimal_points(self, cells: list[str], column: str) -> list[str]:
        """One decimal mark is chosen for the whole column, so that no two cells are read on different scales."""
        cells = [re.sub(r"[\s']", "", fold(cell)) for cell in cells]
        with_comma = [cell for cell in cells if "," in cell]
        if not all(_THOUSANDS.fullmatch(cell) for cell in with_comma):
            # Points may only separate thousands here; any other point makes its cell unreadable.
            return [re.sub(r"(?<=\d)\.(?=\d{3}[.,])", "", cell).replace(".", "?").replace(",", ".") for cell in cells]
        if with_comma and not any("." in cell for cell in cells):
            raise ValueError(
                f"In {self.path}, {column!r} holds {with_comma[0]}, which could be two numbers. Use points."
            )
        return [cell.replace(",", "") for cell in cells]

    def categories(self, column: str) -> list[str | None]:
        """The cells with one spelling for each value, and None for what is unknown."""
        cells = [from_text(cell) for cell in self.frame[column]]
        spelling: dict[str, str] = {}
        usual = {cell: spelling.setdefault(fold(cell), cell) for cell in dict.fromkeys(cells)}
        return [None if cell.lower() in UNKNOWN else usual[cell] for cell in cells]

    def subjects(self, named: str | None, taken: Sequence[str]) -> list[str] | None:
        """Each row's subject. Rows without one that are listed under one id, as a join leaves them, count once."""
        column = find_subject_column([name for name in self.frame if name not in taken], named, str(self.path))
        ids = next((self.present([name])[0] for name in _ID_NAMES if self.present([name])), None)
        if column is None and (is_switched_off(named) or ids is None or self.frame[ids].is_unique):
            return None
        subjects, names = (self.categories(one) if one else [None] * len(self.frame) for one in (column, ids))
        rows = zip(subjects, names, self.frame.index, strict=True)
        return [subject or (f"(id {name})" if name else f"(line {line})") for subject, name, line in rows]

    def ids(self) -> list[str]:
        for column in self.present(["id"]):
            if self.frame[column].is_unique:
                return [from_text(cell) for cell in self.frame[column]]
            warnings.warn(f"{self.path} repeats values of {column!r}, so its rows are named by position.", stacklevel=3)
        return [f"row {row + 1}" for row in range(len(self.frame))]


def _parse(cell: str) -> float:
    try:
        return float(cell[:-1] + "e-2" if cell.endswith("%") else cell)
    except ValueError:
        return math.nan
