"""Tell a column of groups from one of measurements, such as age, each of whose values would be a group."""

import re
from collections.abc import Iterable

from .labels import parse_number

_MOST_NUMBERED_GROUPS = 10
_MOST_STRAY_WORDS = 0.1  # of the distinct values, as "90+" or "unknown" among ages
# A column whose name ends in one of these holds codes, however many there are.
_CERTAIN_CODE_WORDS = ("id", "code", "group", "band", "bin", "category", "class")
# So does one that ends in one of these, unless it also names a measurement, as age_at_clinic does.
_CODE_WORDS = (
    *("no", "nr", "number", "type", "site", "center", "centre", "clinic", "hospital", "ward", "scanner", "camera"),
    *("device", "machine", "line", "lot", "batch", "store", "school", "region", "country", "state", "source", "fold"),
)
_MEASUREMENT_WORDS = (
    *("age", "years", "months", "weeks", "days", "hours", "minutes", "weight", "height", "bmi", "income", "price"),
    *("duration", "distance", "temperature"),
)
# DICOM writes an age as 045Y, 006M, 003W or 010D.
_UNIT = re.compile(
    r"\s*(?:[ymwd]|y/?o|(?:year|yr|month|mo|week|wk|day|hour|hr|minute|min|second|sec)s?(?: old)?|[kmµ]?g|lbs?|oz"
    r"|[kcmµ]m|ft|in|ml|mmhg|bpm|%|°[cf]?|[$€£])\.?$|^[$€£]",
    re.IGNORECASE,
)


def holds_measurements(name: str, values: Iterable[str | None]) -> bool:
    if _names_codes(name):
        return False
    distinct = {value for value in values if value is not None}
    numbers = sum(parse_number(_UNIT.sub("", value.strip())) is not None for value in distinct)
    stray_words = len(distinct) - numbers
    return numbers > _MOST_NUMBERED_GROUPS and stray_words <= max(2, _MOST_STRAY_WORDS * len(distinct))


def _names_codes(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
    if not words:
        return False
    if words[-1] in _CERTAIN_CODE_WORDS:
        return True
    return words[-1] in _CODE_WORDS and not any(word in _MEASUREMENT_WORDS for word in words)


def advice_on_measurements(name: str) -> str:
    return (
        f"The column {name!r} holds many different numbers, and each would be a group of its own. Add a column of "
        f"ranges, such as 40-49, and name that in --group_columns. If the numbers are codes, call it {name}_id."
    )


def refuse_measurements(name: str, values: Iterable[str | None]) -> None:
    if holds_measurements(name, values):
        raise ValueError(advice_on_measurements(name))
