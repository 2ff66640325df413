"""Read the cells of a subject column: which are empty, and which are spellings of one name."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ..modalities.texts import fold
from .rows import UNKNOWN, some_of

_NOBODY = {*UNKNOWN, "-", "--", "?", "-1", "-1.0", "na", "<na>", "none", "unknown", "missing"}
_NOBODY |= {"anon", "anonymous", "guest", "deleted", "removed", "[deleted]", "[removed]"}
# These may be real ids. They stand for nobody if they have so many times the rows of any other.
_PLACEHOLDER = re.compile(r"0+(\.0+)?|-?9{3,}(\.0+)?")
_TIMES_THE_LARGEST = 3
_LEAST_ROWS_OF_A_PLACEHOLDER = 10
_WHOLE_NUMBER = re.compile(r"0*(\d+)(\.0+)?")
# Of generated ids such as aB3 and Ab3, about half start with each case and a quarter go on in the other.
_LEAST_SHARE_OF_MIXED_CASE = 0.1
# Where no name repeats, a few empty cells can hide little.
_MOST_SHARE_EMPTY = 0.05


def is_nobody(cell: str | None) -> bool:
    """Whether a cell says that its subject is unknown."""
    return cell is None or cell.strip().lower() in _NOBODY


def subject_keys(names: Iterable[str]) -> dict[str, str]:
    """For each name, a key that its other spellings share, as P7 and p7 do, or 007, 7 and 7.0."""
    distinct = set(names)
    if _does_case_matter(distinct):
        return {name: name for name in distinct}
    return {name: folded_key(name) for name in distinct}


def tidy_subjects(cells: Sequence[str | None]) -> list[str | None]:
    """Each subject in the most common of its spellings, and None where it is unknown."""
    counts = {cell: count for cell, count in Counter(cells).items() if cell and not is_nobody(cell)}
    placeholders = set(filter(_PLACEHOLDER.fullmatch, counts))
    largest = max((count for name, count in counts.items() if name not in placeholders), default=len(cells))
    for name in placeholders:
        if counts[name] > max(_TIMES_THE_LARGEST * largest, _LEAST_ROWS_OF_A_PLACEHOLDER):
            del counts[name]
    keys = subject_keys(counts)
    usual: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        usual.setdefault(keys[name], name)
    spellings: dict[str | None, str] = {name: usual[key] for name, key in keys.items()}
    return [spellings.get(cell) for cell in cells]


def unknown_subjects(subjects: Sequence[str | None]) -> list[int]:
    """The rows that may belong to any subject, and so can be neither split nor counted."""
    empty = [row for row, subject in enumerate(subjects) if subject is None]
    has_repeats = len(set(subjects) - {None}) < len(subjects) - len(empty)
    if not has_repeats and len(empty) <= _MOST_SHARE_EMPTY * len(subjects):
        return []
    return empty


def without_subject_error(rows: Sequence[object], what: str) -> ValueError:
    """`what` is where the other rows have their subject."""
    return ValueError(
        f"{len(rows):,} rows have no {what}: {some_of(rows)}. They may belong to any subject, so they cannot count as "
        "independent. Fill in their subjects, or leave them out with --skip_unreadable. If each row is a subject of "
        "its own, pass --subject_column none. In Python, those are arguments of load_data too."
    )


def folded_key(name: str) -> str:
    """The key of a name whose case does not matter."""
    folded = fold(name)
    number = _WHOLE_NUMBER.fullmatch(folded)
    return number[1] if number else folded


def _does_case_matter(names: set[str]) -> bool:
    """Whether these are generated ids in both cases, which people who mistype a name do not produce."""
    # People type a name all in one case, or change its first letter. Only chance gives aB3x beside Ab3X.
    spellings: dict[str, set[str]] = {}
    for name in names:
        if name != name.lower() and name != name.upper():
            spellings.setdefault(name.lower(), set()).add(name[1:])
    if all(len(own) == 1 for own in spellings.values()):
        return False
    prefix = len(os.path.commonprefix([name.lower() for name in names]))  # noqa: RUF071 (these are no paths)
    cases: Counter[str] = Counter()
    for name in names:
        letters = "".join(filter(str.isalpha, name[prefix:]))
        if not (letters.islower() or letters.isupper() or not letters):
            cases["lower first" if letters[0].islower() else "upper first"] += 1
    return min(cases["lower first"], cases["upper first"]) >= max(1, _LEAST_SHARE_OF_MIXED_CASE * len(names))
