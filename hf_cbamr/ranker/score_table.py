"""Read a table of anyone's scores with their labels."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.groups import advice_on_measurements, holds_measurements
from ..data.labels import column_key, rank_labels
from ..data.options import DataOptions
from ..data.placeholders import find_placeholders
from ..data.readers.columns import TEXT_NAMES, Layout, Table, find_layout
from ..data.readers.table_rows import read_names, read_numbers, refuse_blanks, usual_spellings, with_subject_column
from ..data.rows import some_of
from ..data.subject_names import tidy_subjects, unknown_subjects, without_subject_error
from ..data.subjects import is_switched_off
from ..evidence.scored_rows import ScoredRows
from ..metrics.inputs import refuse_class_scores
from ..metrics.read_outs import are_probabilities
from ..modalities.fingerprints import digest
from ..scorers.column_scorer import ColumnScorer

_FILE_NAMES = ("image_id", "sample_id", "image", "file", "file_name", "path", "image_path")


class ScoreTable(NamedTuple):
    rows: ScoredRows
    scorer: ColumnScorer
    layout: Layout
    cells: Table


def read_scores(
    data: DataOptions,
    score_columns: Sequence[str] | None = None,
    scorer: ColumnScorer | None = None,
    *,
    labelled: bool = True,
) -> ScoreTable:
    """The table's rows, with the scorer that its columns make, unless one is given.

    The columns `id`, `subject` and `group_NAME` are used where they exist, so a run's predictions read back whole.
    Unless it is `labelled`, `data.labels` name the classes, and every row gets the first of them.
    """
    named = tuple(scorer.columns if scorer else score_columns or ())
    reader = data.reader(modality="scores", scores=named, labels="all" if labelled else "none")
    table, *others = reader.open(data.dataset, whole=True)
    if others or not isinstance(table, Table):
        raise ValueError(f"{data.name} holds several tables. Pass the one with the scores.")
    layout = with_subject_column(
        [table], find_layout(table, reader.columns), reader.columns, table.present(_FILE_NAMES)
    )
    _drop_unknown_subjects(table, layout, skip=data.skip_unreadable)
    labels = data.labels
    if labelled:
        refuse_blanks(table, label := layout.label or "")
        labels = labels or (None if data.bins else table.ordered_names.get(label))
        unknown = find_placeholders(table.frame[label].tolist(), labels, data.bins, skip=data.skip_unreadable)
        table.frame = table.frame[~table.frame[label].isin(unknown)] if unknown else table.frame
    cells = table.frame[label].tolist() if labelled else [str((labels or [""])[0])] * len(table.frame)

    has_class_columns = scorer.kind != "cuts" if scorer else len(layout.inputs) == len(labels or ())
    columns = _in_class_order(layout.inputs, labels or ()) if has_class_columns and not scorer else list(layout.inputs)
    values = np.column_stack([_numbers(table, column) for column in columns])
    names, ranks = _classes(cells, labels, data.bins if labelled else None, len(columns) - has_class_columns)
    if not labels and len(columns) > max(ranks.max(), 1):
        refuse_class_scores(ranks, values, if_unclear=not all(re.fullmatch(r"cut\d+", column_key(c)) for c in columns))
    if has_class_columns and scorer and (scorer.kind == "probabilities") != are_probabilities(values):
        raise ValueError(f"The ranker was calibrated on {scorer.kind}, and those of {table.name} are not.")
    kind = ("probabilities" if are_probabilities(values) else "logits") if has_class_columns else "cuts"
    scorer = scorer or ColumnScorer(columns, kind, data.reverse, len(names) - 1)  # type: ignore[arg-type]
    scores, own_score = scorer(values), table.present(["score"]) if len(columns) > 1 and not scorer.reverse else []
    subjects, repeats = _subjects(table, layout, data.subject_column)
    rows = ScoredRows(
        label_names=names[::-1] if scorer.reverse else names,
        ids=_ids(table, layout),
        labels=len(names) - 1 - ranks if scorer.reverse else ranks,
        cut_scores=scores,
        score=_numbers(table, own_score[0]) if own_score else scores.mean(axis=1),
        subjects=subjects,
        groups=_groups(table, layout, are_named=bool(data.groups)),
        repeats=_numbers(table, "repeat").astype(int) if _is_own_column(table, "repeat") else repeats,
        is_evidence=_numbers(table, "duplicate") == 0 if _is_own_column(table, "duplicate") else None,
        statistics=np.empty((len(ranks), 0)),
    )
    return ScoreTable(rows, scorer, layout, table)


def read_predictions(path: Path, label_names: Sequence[str]) -> ScoredRows:
    """A run's test_predictions.csv, whose labels are indices even where the classes are named with numbers."""
    rows = read_scores(DataOptions(path, labels=[str(rank) for rank in range(len(label_names))])).rows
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


def _in_class_order(columns: Sequence[str], labels: Sequence[object]) -> list[str]:
    """Columns that are named after the classes, as p_mild is, go by those names. Others go by their position."""
    keys = [column_key(str(label)) for label in labels]
    named = [max((key for key in keys if column_key(name).endswith(key)), key=len, default=None) for name in columns]
    return [columns[named.index(key)] for key in keys] if set(named) == set(keys) else list(columns)


def _classes(
    cells: list[str], labels: Sequence[object] | None, bins: Sequence[float] | None, num_scores: int
) -> tuple[list[str], np.ndarray]:
    """The class names and each row's rank. Beside cut scores, the numbers 0 to K are ranks even if some are absent."""
    given, found = [str(label) for label in labels or ()], set(cells)
    indices = [str(rank) for rank in range(len(given) or num_scores + 1)]
    if bins is None and found <= set(indices) and (given or "0" in found) and not found <= set(given):
        names, ranks = given or indices, [*map(int, cells)]
    else:
        names, ranks = rank_labels(cells, labels=labels, bins=bins)
    if num_scores not in (1, len(names) - 1):
        raise ValueError(
            f"There are {num_scores} score columns, but the {len(names)} classes ({some_of(names, 10)}) need one score "
            f"or {len(names) - 1}, one per cut. Name all classes with --labels, which also allows a column per class."
        )
    return names, np.array(ranks, dtype=np.int64)


def _numbers(table: Table, column: str) -> np.ndarray:
    if len(wrong := np.flatnonzero(~np.isfinite(numbers := read_numbers(table, table.frame, column)))):
        refuse_blanks(table, column)
        raise ValueError(
            f"{table.name}, line {table.frame.index[wrong[0]]}: {column!r} is {table.frame[column].iloc[wrong[0]]!r}, "
            f"which is not a finite number ({len(wrong):,} such rows). Correct or remove them."
        )
    return numbers


def _is_own_column(table: Table, name: str) -> bool:
    """Whether the table has such a column, and is a run's test_predictions.csv."""
    return {name, "subject", "cut_0"} <= set(table.frame)


def _drop_unknown_subjects(table: Table, layout: Layout, *, skip: bool) -> None:
    if layout.subject is None:
        return
    lines = table.frame.index[unknown_subjects(tidy_subjects(read_names(table, table.frame, layout.subject)))]
    if not len(lines):
        return
    if not skip or len(lines) == len(table.frame):
        raise without_subject_error([f"line {line}" for line in lines], f"{layout.subject!r} in {table.name}")
    warnings.warn(f"Left out {len(lines):,} rows that have no {layout.subject!r}.", stacklevel=3)
    table.frame = table.frame.drop(lines)


def _subjects(table: Table, layout: Layout, named: str | None) -> tuple[list[str] | None, np.ndarray | None]:
    """Each row's subject and its `repeats`, or None if every row is a subject of its own.

    Without a subject column, rows under one id are one subject, as a join leaves them. Rows of one file or text may be
    duplicates or may recur, so they count once and can each be an error.
    """
    lines = (f"(line {line})" for line in table.frame.index)
    if layout.subject is not None:
        subjects = tidy_subjects(read_names(table, table.frame, layout.subject))
        return [subject or line for subject, line in zip(subjects, lines, strict=True)], None
    if is_switched_off(named):
        return None, None
    if layout.id is not None:
        keys = [layout.id, *table.present(["split"])[:1]]  # Ids may start again in each split.
        if table.frame.duplicated(keys).any():
            cells = zip(read_names(table, table.frame, layout.id), table.frame[keys].to_numpy(), lines, strict=True)
            return [f"(id {' '.join(key)})" if name else line for name, key, line in cells], None

    inputs = table.present(_FILE_NAMES)[:1] or [*table.present(TEXT_NAMES)[:1], *table.present(["text_pair"])]
    if not inputs or not table.frame.duplicated(inputs).any():
        return None, None
    rows = zip(table.frame[inputs].itertuples(index=False), lines, strict=True)
    copies = [digest("\0".join(cells).encode(errors="replace")) if cells[0] else line for cells, line in rows]
    return copies, pd.Series(copies).groupby(copies).cumcount().to_numpy()


def _groups(table: Table, layout: Layout, are_named: bool) -> dict[str, list[str | None]]:
    groups = {}
    for name, column in layout.groups.items():
        values = usual_spellings(read_names(table, table.frame, column))
        if not holds_measurements(name, values):
            groups[name] = values
        elif are_named:
            raise ValueError(advice_on_measurements(column))
        else:
            warnings.warn(f"{advice_on_measurements(column)} It was left out.", stacklevel=3)
    return groups


def _ids(table: Table, layout: Layout) -> list[str]:
    is_unique = layout.id is not None and table.frame[layout.id].is_unique
    if layout.id and not is_unique:
        warnings.warn(f"{table.name} repeats values of {layout.id!r}, so its rows are named by position.", stacklevel=3)
    names = read_names(table, table.frame, layout.id if is_unique else None)
    return [name or f"row {number}" for number, name in enumerate(names, start=1)]
