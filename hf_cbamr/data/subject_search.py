"""Look through a whole table for the column that says whose each row is, and ask where that is not plain."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from .subject_names import tidy_subjects
from .subjects import NO_SUBJECTS, RememberedColumn, find_subject_column

_PEOPLE = """
    patient subject participant person user author customer client account member writer speaker student pupil child
    donor employee sender poster commenter reviewer uploader creator owner seller buyer driver player respondent
    applicant candidate volunteer individual mrn username nickname screenname handle email animal mouse
"""
_THINGS = """
    lesion tumor tumour nodule case study slide specimen sample biopsy scan exam series accession visit encounter
    admission stay episode eye family household part board wafer panel lot serial unit piece object item product
    vehicle machine building tree plant leaf video clip recording track sequence scene session conversation dialog
    dialogue thread document doc article post essay parent original
"""
# These sort rows into kinds, or say who labelled them. Rows of one kind are still independent.
_KINDS = """
    site hospital clinic center centre institution department ward school country region state city store shop
    location zone area category class label type kind topic genre domain language lang source dataset data split fold
    group cluster batch shard chunk page run job task experiment model version scanner device camera sensor line
    station shift platform channel forum subreddit annotator rater labeler labeller grader reader worker judge status
    grade level rating gender sex race age year month day week zip postal diagnosis icd defect error color colour
    view modality policy rule row index frame slice turn
"""
_ID_WORDS = ("id", "ids", "uid", "uuid", "guid", "identifier")
_NAME_WORDS = (*_ID_WORDS, "no", "nr", "num", "number", "code", "name", "key", "hash", "ref")
# Up to this many values over many rows may be topics, sides or kinds as well as subjects.
_MOST_KINDS = 20
_MOST_SIDES = 4


class _Candidate(NamedTuple):
    column: str
    subjects: list[str | None]
    size: int
    is_person: bool
    is_plain: bool  # It surely gives subjects.


def search_subject_column(
    columns: Iterable[str],
    cells_of: Callable[[str], Sequence[str | None]],
    named: str | None,
    source: str,
    groups: Collection[str] = (),
) -> str | None:
    """As `find_subject_column`, but also from the cells. Raises if the user must decide.

    Args:
        columns: Those that hold neither inputs nor labels.
        cells_of: Reads a column.
        named: The user's or the ranker's choice.
        source: For messages.
        groups: The columns that the user named as groups.
    """
    columns = list(columns)
    usual = find_subject_column(columns, named, source)
    is_chosen = named is not None and not (isinstance(named, RememberedColumn) and _words(usual or "") == ["subject"])
    if is_chosen or (usual is not None and usual == named):
        return usual
    if usual is not None and _words(usual) != ["subject"] and any(tidy_subjects(cells_of(usual))):
        return usual

    candidates = []
    for column in columns:
        candidate = _as_candidate(column, cells_of)
        if candidate and not (column in groups and candidate.size <= _MOST_KINDS):
            candidates.append(candidate)
    if not candidates:
        return usual if usual is not None and any(tidy_subjects(cells_of(usual))) else None

    people = [candidate for candidate in candidates if candidate.is_person and candidate.is_plain]
    rivals = people or candidates
    coarsest = min(rivals, key=lambda candidate: candidate.size)
    if coarsest.is_plain and all(_lies_within(other, coarsest) for other in rivals):
        return coarsest.column
    raise _question(rivals, source)


def _as_candidate(column: str, cells_of: Callable[[str], Sequence[str | None]]) -> _Candidate | None:
    """None unless the column may name a person or a thing, and repeats."""
    words = _words(column)
    nouns = [word for word in words if word not in _NAME_WORDS]
    noun = nouns[-1].rstrip("0123456789") if nouns else ""
    is_id = any(word in _ID_WORDS for word in words)
    is_person = noun in _PEOPLE.split()
    is_known = is_person or noun in _THINGS.split()
    is_count = words[:1] in (["n"], ["num"], ["number"], ["is"], ["has"])
    if words == ["id"] or is_count or noun in _KINDS.split() or not (is_known or is_id):
        return None

    subjects = tidy_subjects(cells_of(column))
    names = set(filter(None, subjects))
    filled = len(subjects) - subjects.count(None)
    if not names or len(names) == filled:
        return None
    is_few = len(names) <= _MOST_KINDS
    if not is_known and is_few:
        return None
    if not is_person and not is_id and len(names) <= _MOST_SIDES:
        return None

    # A bare "subject" or "product" may hold titles or categories, which unlike ids have no digits.
    may_be_titles = len(words) == 1 and (noun == "subject" or not is_person)
    has_digits = sum(any(map(str.isdigit, name)) for name in names) > len(names) / 2
    is_plain = is_known and not is_few and (has_digits or not may_be_titles)
    return _Candidate(column, subjects, len(names), is_person, is_plain)


def _words(column: str) -> list[str]:
    """The words of names such as user_id, UserID, userid and "User no."."""
    words: list[str] = []
    for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*", column):
        glued = re.fullmatch(rf"(.+?)({'|'.join(_NAME_WORDS)})", word.lower())
        is_two = glued and (glued[1] in f"{_PEOPLE} {_THINGS} {_KINDS}".split() or word.lower() in ("pid", "sid"))
        words += glued.groups() if glued and is_two else [word.lower()]
    return words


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
