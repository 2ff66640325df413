"""Tell a table that has been read before from another day's table that only looks like it.

A row is known by its id and its input. But ids may be missing or start again, and common inputs, such as a score of 3
or the text "Thanks", come every day. Taking those for old would leave only the rare ones to compare. So each table
belongs to a series, whose name is part of its rows' keys. A table that has grown, or was sorted, stays in its series.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from ..data.labels import parse_number
from ..data.rows import Row
from ..modalities.fingerprints import digest
from .state import State
from .traffic import as_arrivals

_FIRST_SERIES = ""
# Up to these sizes, two inputs can be equal by chance.
_MOST_COMMON_DIGITS = 5
_MOST_COMMON_CHARACTERS = 20
# A few inputs of a table may have been corrected. This is their share of those that would differ in another day's.
_MOST_CORRECTED = 0.1
_SHORT_DIGEST = 12


def contents_in_series(state: State, rows: list[Row], contents: list[str], modality: str) -> list[str]:
    """The `contents` of the rows, with the table's series before them. The state remembers the table."""
    if not rows:
        return contents
    are_common = [_is_common(row.item, modality) for row in rows]
    if all(row.named_by == "line" for row in rows):
        series = _series_without_ids(state, rows, contents, are_common)
        return [series + content for content in contents]
    series = _series_with_ids(state, rows, contents, are_common)
    return [series + content if is_common else content for content, is_common in zip(contents, are_common, strict=True)]


def _is_common(item: Any, modality: str) -> bool:
    """Whether an unrelated row could well have the same input."""
    if modality == "image":
        return False
    cells = _cells_of(item)
    if modality == "text":
        return sum(len(str(cell)) for cell in cells) <= _MOST_COMMON_CHARACTERS
    numbers = [parse_number(str(cell)) for cell in cells]
    return all(number is not None and float(f"{number:.{_MOST_COMMON_DIGITS}g}") == number for number in numbers)


def _cells_of(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return list(item.values())
    return list(item) if isinstance(item, list | tuple) else [item]


def _series_with_ids(state: State, rows: list[Row], contents: list[str], are_common: list[bool]) -> str:
    """The series in which these ids had the same inputs, or a new one if they had others."""
    if not any(are_common):
        return _FIRST_SERIES
    names = [digest(row.id.encode(errors="replace"))[:_SHORT_DIGEST] for row in rows]
    inputs = [content[:_SHORT_DIGEST] for content in contents]
    inputs_by_name = defaultdict(set)
    for name, own in zip(names, inputs, strict=True):
        inputs_by_name[name].add(own)
    equal_by_chance = sum((count / len(rows)) ** 2 for count in Counter(inputs).values())

    shared_ids = {}
    has_reused_ids = False
    for series, earlier in state.series.items():
        shared = inputs_by_name.keys() & earlier.keys()
        changed = sum(inputs_by_name[name].isdisjoint(earlier[name]) for name in shared)
        if changed > _MOST_CORRECTED * (1 - equal_by_chance) * len(shared):
            has_reused_ids = True
        elif shared:
            shared_ids[series] = len(shared)
    if shared_ids:
        series = max(shared_ids, key=shared_ids.__getitem__)
    elif has_reused_ids:
        series = f"series {len(state.series)} "
    else:
        series = _FIRST_SERIES

    known = state.series.setdefault(series, {})
    for name, own, is_common in zip(names, inputs, are_common, strict=True):
        if is_common and own not in known.setdefault(name, []):
            known[name].append(own)
    return series


def _series_without_ids(state: State, rows: list[Row], contents: list[str], are_common: list[bool]) -> str:
    """The series of an earlier table that this one starts with, or a new one if it shares only common inputs."""
    named = (f"{row.subject} {content}" for row, content in zip(rows, contents, strict=True))
    # A sum does not depend on the order of the rows.
    sums = list(accumulate(int(digest(name.encode(errors="replace")), 16) for name in named))
    own_digest = f"{sums[-1]:x}"
    continued = [
        (size, series)
        for table, (size, series) in state.tables.items()
        if size <= len(sums) and table == f"{sums[size - 1]:x}"
    ]
    if continued:
        _, series = max(continued)
    elif state.tables and _shares_only_common_inputs(state, rows, contents, are_common):
        series = own_digest
    else:
        series = _FIRST_SERIES
    state.tables[own_digest] = (len(rows), series)
    return series


def _shares_only_common_inputs(state: State, rows: list[Row], contents: list[str], are_common: list[bool]) -> bool:
    """Whether the rows that seem old are mostly common inputs, or ones that recur within the table too."""
    compared = set(state.compared)
    counts = Counter(contents)
    seem_old = 0
    by_chance = 0
    for arrival, content, is_common in zip(as_arrivals(rows, contents), contents, are_common, strict=True):
        if arrival.key in compared:
            seem_old += 1
            if is_common or counts[content] > 1:
                by_chance += 1
    return by_chance > seem_old / 2
