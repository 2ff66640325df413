"""Tell a column of groups from one of measurements, such as age, each of whose values would be a group."""

import re
from collections.abc import Iterable

from .labels import parse_number

_MOST_NUMBERED_GROUPS = 10
_MOST_STRAY_WORDS = 0.1  # of the distinct values, as "90+" or "unknown" among ages
# A column whose name ends in one of these holds codes, however many there are.
_CODE_WORDS = (
    *("id", "code", "no", "nr", "number", "group", "band", "bin", "category", "class", "type", "site", "center"),
    *("centre", "clinic", "hospital", "ward", "scanner", "camera", "device", "machine", "line", "lot", "batch"),
    *("store", "school", "region", "country", "state", "source", "fold"),
)


def holds_measurements(name: str, values: Iterable[str | None]) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    if words and words[-1].lower() in _CODE_WORDS:
        return False
    distinct = {value for value in values if value is not None}
    numbers = sum(parse_number(value) is not None for value in distinct)
    return numbers > _MOST_NUMBERED_GROUPS and len(distinct) - numbers <= max(2, _MOST_STRAY_WORDS * len(distinct))


def advice_on_measurements(name: str) -> str:
    return (
        f"The column {name!r} holds many different numbers, and each would be a group of its own. Add a column of "
        f"ranges, such as 40-49, and name that in --group_columns. If the numbers are codes, call it {name}_id."
    )


def refuse_measurements(name: str, values: Iterable[str | None]) -> None:
    if holds_measurements(name, values):
        raise ValueError(advice_on_measurements(name))
