"""Find whose each row of a whole table is, and ask where that is not plain. Every labelled table comes through here."""

import re
import shlex
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .labels import column_key
from .origin import Origin
from .subject_columns import ColumnName, Names, are_codes, explains, numbers_explain
from .subject_names import tidy_subjects
from .subjects import NO_SUBJECTS, RememberedColumn, find_subject_column, is_switched_off

# Up to this many values over many rows may be topics, sides or kinds as well as subjects.
_MOST_KINDS = 20
_MOST_SIDES = 4
_CELLS_TO_JUDGE_BY = 200
# With fewer rows of the rarer labels, their agreement cannot tell subjects from ids that start again.
_LEAST_RARE_LABELS = 20
_LEAST_ROWS_OF_A_BATCH = 20
_LEAST_SHARE_OF_A_COUNTER = 0.8


@dataclass(frozen=True, eq=False)
class Cells:
    """A whole table, as far as its subjects can be found in it.

    Attributes:
        source: Its name, for messages.
        columns: Those that hold neither inputs nor labels.
        read: Gives a column's cells, with None where one is empty.
        labels: Each row's, if there are any.
        scores: One for each row, if there are any.
        groups: The columns that the user named as groups.
        parts: The split or the file that each row came from. Ids start again in each.
        origin: That of rows from `load_data`.
    """

    source: str
    columns: Sequence[str]
    read: Callable[[str], Sequence[str | None]]
    labels: Sequence[object] | None = None
    scores: np.ndarray | None = None
    groups: Collection[str] = ()
    parts: Sequence[object] | None = None
    origin: Origin | None = None

    @cached_property
    def outcomes(self) -> list[np.ndarray]:
        """What rows of one subject tend to share: the label, and the score apart from the label."""
        if self.labels is None:
            return [] if self.scores is None else [self.scores]
        classes = np.unique(np.array(self.labels, dtype=str), return_inverse=True)[1]
        outcomes = [classes.astype(float)]
        if self.scores is not None:
            means = np.bincount(classes, self.scores) / np.bincount(classes)
            outcomes.append(self.scores - means[classes])
        return outcomes


class Subjects(NamedTuple):
    """What a table says of its subjects.

    Attributes:
        column: The one for a ranker to remember, which may be `NO_SUBJECTS`.
        names: Each row's subject, with None where it has none. None if no row has one.
    """

    column: str | None = None
    names: list[str | None] | None = None


class _Candidate(NamedTuple):
    column: str
    subjects: list[str | None]
    size: int
    is_plain: bool  # It surely gives subjects.


def find_subjects(cells: Cells, named: str | None) -> Subjects:
    """`named` is the user's or the ranker's choice of a column. Raises if the user must decide."""
    columns = list(cells.columns)
    is_remembered = isinstance(named, RememberedColumn)
    if cells.origin and "subject" in columns and (named is None or is_remembered or named == "subject"):
        names = [cell if cells.origin.names_subject(cell) else None for cell in cells.read("subject")]
        if any(names) or is_switched_off(cells.origin.subject_column):
            return Subjects(cells.origin.subject_column, names if any(names) else None)
        columns.remove("subject")
        named = None if named == "subject" else named

    column = find_subject_column(columns, named, cells.source)
    if column is not None and named is not None and column_key(column) == column_key(named):
        subjects = tidy_subjects(cells.read(column))
        if is_remembered:
            _check_remembered(cells, columns, _Candidate(column, subjects, len(set(subjects)), True))
        return Subjects(column, subjects)
    if is_switched_off(named):
        if is_remembered:
            _check_remembered_none(cells, columns)
        return Subjects(NO_SUBJECTS)

    found = _search(cells, columns, column)
    if found is None:
        return Subjects(None, _by_repeated_ids(cells, columns))
    _refuse_numbers_of_sites(cells, columns, found)
    return Subjects(found.column, found.subjects)


def _check_remembered(cells: Cells, columns: list[str], remembered: _Candidate) -> None:
    """A ranker's column was chosen, or guessed, for another table. This one may have people that it would hide."""
    may_be_topics = column_key(remembered.column) == "subject" and remembered.size <= _MOST_KINDS
    if may_be_topics and _repeats(remembered.subjects):
        raise _question([remembered], cells.source)
    for other in _candidates(cells, [name for name in columns if name != remembered.column]):
        is_coarser = other.size < remembered.size and _lies_within(remembered, other)
        if is_coarser and _names_people(other):
            raise _question([other, remembered], cells.source)


def _check_remembered_none(cells: Cells, columns: list[str]) -> None:
    """A ranker's "none" answers the doubtful columns again, but not those that plainly give subjects."""
    plain = [one for one in _candidates(cells, columns) if one.is_plain or _names_people(one)]
    joined = _by_repeated_ids(cells, columns)
    if joined and not plain:
        column = next(name for name in columns if column_key(name) == "id")
        plain = [_Candidate(column, joined, len(set(cells.read(column))), True)]
    if plain:
        raise _question(plain, cells.source)


def _names_people(candidate: _Candidate) -> bool:
    name = ColumnName.of(candidate.column)
    return name.names is Names.PEOPLE and (candidate.is_plain or name.is_id)


def _search(cells: Cells, columns: list[str], usual: str | None) -> _Candidate | None:
    """`usual` is a column that has one of the usual names, such as patient_id."""
    fallback = None
    if usual is not None:
        subjects = tidy_subjects(cells.read(usual))
        if any(subjects):
            fallback = _Candidate(usual, subjects, len(set(subjects)), True)
        if _repeats(subjects) and column_key(usual) != "subject":
            return fallback

    candidates = _candidates(cells, columns)
    if not candidates:
        return fallback
    rivals = [candidate for candidate in candidates if candidate.is_plain] or candidates
    coarsest = min(rivals, key=lambda candidate: candidate.size)
    if not (coarsest.is_plain and all(_lies_within(other, coarsest) for other in rivals)):
        raise _question(rivals, cells.source)
    if coarsest.column != usual:
        warnings.warn(
            f"In {cells.source}, the column {coarsest.column!r} gives {coarsest.size:,} subjects, and each counts "
            f"once. If its rows are independent, pass --subject_column {NO_SUBJECTS}.",
            stacklevel=4,
        )
    return coarsest


def _candidates(cells: Cells, columns: list[str]) -> list[_Candidate]:
    found = (_as_candidate(cells, column) for column in columns if column_key(column) != "id")
    return [candidate for candidate in found if candidate]


def _as_candidate(cells: Cells, column: str) -> _Candidate | None:
    """None unless the column may name a person or a thing, and repeats."""
    name = ColumnName.of(column)
    if name.names is Names.KINDS:
        return None
    own = cells.read(column)
    if name.names is Names.UNKNOWN:
        return _as_unknown_candidate(cells, column, name, own)
    subjects = tidy_subjects(own)
    names = set(filter(None, subjects))
    is_few = len(names) <= _MOST_KINDS
    if not _repeats(subjects) or (is_few and column in cells.groups):
        return None
    # Yes and no, left and right, or agent and customer.
    if len(names) <= _MOST_SIDES and not name.is_id and name.noun != "subject" and not are_codes(names):
        return None

    if name.is_id or are_codes(names):
        is_plain = True
    elif name.noun == "subject":  # which may hold titles
        is_plain = all(map(str.isdigit, names))
    elif name.names is Names.PEOPLE:
        is_plain = True
    else:  # A thing such as "product" or "last_visit" may hold titles, dates or measurements.
        is_plain = all(map(str.isdigit, names)) and explains(subjects, cells.outcomes)
        if not (is_plain or name.is_bare):
            return None
    return _Candidate(column, subjects, len(names), is_plain and not is_few)


def _as_unknown_candidate(cells: Cells, column: str, name: ColumnName, own: Sequence[str | None]) -> _Candidate | None:
    """A column of any other name raises the question if it is called an id, or if the rows of each value are alike."""
    some = set(filter(None, own[:: len(own) // _CELLS_TO_JUDGE_BY + 1]))
    are_numbers = all(map(str.isdigit, some))
    if not some or not (name.is_id or name.has_naming_word or are_numbers or are_codes(some)):
        return None
    subjects = tidy_subjects(own)
    names = set(filter(None, subjects))
    if len(names) <= _MOST_KINDS or not _repeats(subjects):
        return None
    if name.is_id:
        is_possible = True
    elif are_numbers:
        is_possible = all(map(str.isdigit, names)) and numbers_explain(subjects, cells.outcomes)
    else:
        is_possible = explains(subjects, cells.outcomes)
    return _Candidate(column, subjects, len(names), False) if is_possible else None


def _by_repeated_ids(cells: Cells, columns: list[str]) -> list[str | None] | None:
    """Rows that are listed under one id, as a join leaves them, are one subject. Ids that start again are none."""
    column = next((name for name in columns if column_key(name) == "id"), None)
    if column is None:
        return None
    ids = cells.read(column)
    keys = list(zip(cells.parts or [None] * len(ids), ids, strict=True))
    counts = Counter(keys)
    names = [f"{part or cells.source}:{name}" if name and counts[part, name] > 1 else None for part, name in keys]
    if not any(names):
        return None
    if _count_up_again(ids) and _can_tell_dependence(cells) and not explains(ids, cells.outcomes):
        return None
    return names


def _count_up_again(ids: Sequence[str | None]) -> bool:
    """Whether these are row numbers that start again, such as 1, 2, 3, 1, 2."""
    numbers = [number for number in map(_number_in, ids) if number is not None]
    restarts = sum(after <= before for before, after in pairwise(numbers))
    return len(numbers) == len(ids) and restarts < len(ids) / _LEAST_ROWS_OF_A_BATCH


def _can_tell_dependence(cells: Cells) -> bool:
    if cells.scores is not None or cells.labels is None:
        return cells.scores is not None
    return len(cells.labels) - max(Counter(cells.labels).values()) >= _LEAST_RARE_LABELS


def _refuse_numbers_of_sites(cells: Cells, columns: list[str], found: _Candidate) -> None:
    """Patient 1 of one site need not be patient 1 of the next."""
    for column in columns:
        if not ColumnName.of(column).is_batch or column_key(column) == "split":
            continue
        numbers = defaultdict(set)
        for site, subject in zip(cells.read(column), found.subjects, strict=True):
            if site is not None and subject is not None:
                numbers[site].add(_number_in(subject))
        counters = [own for own in numbers.values() if _is_counter(own)]
        is_shared = sum(map(len, numbers.values())) > found.size
        if len(counters) == len(numbers) > 1 and is_shared and not _explains_across(cells, found, column):
            raise ValueError(
                f"In {cells.source}, the numbers of {found.column!r} start again for each {column!r}. If one number "
                f"is one subject everywhere, pass --subject_column {shlex.quote(found.column)}. If not, join the two "
                "into a new column, and name that."
            )


def _explains_across(cells: Cells, found: _Candidate, column: str) -> bool:
    """Whether a subject's rows are alike also across the values of a column, as those of one person are."""
    first_rows: dict[tuple[str | None, str | None], int] = {}
    for row, key in enumerate(zip(found.subjects, cells.read(column), strict=True)):
        first_rows.setdefault(key, row)
    rows = list(first_rows.values())
    return explains([found.subjects[row] for row in rows], [outcome[rows] for outcome in cells.outcomes])


def _is_counter(numbers: set[int | None]) -> bool:
    known = [number for number in numbers if number is not None]
    if len(known) < len(numbers) or len(known) <= _MOST_SIDES:
        return False
    return len(known) >= _LEAST_SHARE_OF_A_COUNTER * (max(known) - min(known) + 1)


def _number_in(name: str | None) -> int | None:
    found = re.fullmatch(r"\D*(\d{1,9})", name or "")
    return int(found[1]) if found else None


def _repeats(subjects: Sequence[str | None]) -> bool:
    named = list(filter(None, subjects))
    return len(set(named)) < len(named)


def _lies_within(inner: _Candidate, outer: _Candidate) -> bool:
    """Whether each of `inner` belongs to one of `outer`, as a lesion does to a patient."""
    pairs = {pair for pair in zip(inner.subjects, outer.subjects, strict=True) if None not in pair}
    return len(pairs) <= inner.size


def _question(candidates: Sequence[_Candidate], source: str) -> ValueError:
    found = ", and ".join(f"the column {one.column!r} has {one.size:,} values" for one in candidates)
    flags = " or ".join(f"--subject_column {shlex.quote(one.column)}" for one in candidates)
    return ValueError(
        f"In the {len(candidates[0].subjects):,} rows of {source}, {found}. If rows that share a value belong to one "
        f"person or thing, they are not independent: pass {flags}. If the values are only kinds, such as topics, pass "
        f"--subject_column {NO_SUBJECTS}. In Python, that is the argument subject_column, also of load_data."
    )
