"""Values that must not become a class: placeholders for an unknown label, and labels that are garbled."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..metrics.inputs import PLACEHOLDERS, is_placeholder
from ..modalities.texts import fold
from .labels import parse_number, parts_of
from .rows import some_of

_WORDS = {"?", "??", "-", "--", "n/a", "#n/a", "na", "<na>", "nan", "null", "tbd", "unk", "unknown", "missing"}
_WORDS |= {"unlabeled", "unlabelled", "ungraded", "ungradable"}
_MONTH = r"(jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}([ t]\d\d?:.*)?|\d\d?[-. ]+{_MONTH}([-. ]+\d+)?|{_MONTH}[-. ]+\d{{1,4}}"
)


def find_placeholders(
    values: Sequence[str], labels: Sequence[object] | None, bins: Sequence[float] | None, *, skip: bool
) -> set[str]:
    """The values to leave out, with `skip`; without it, they raise. A value that `labels` names is a class."""
    named = {fold(part) for label in labels or () for part in (str(label), *parts_of(str(label)))}
    counts = Counter(values)
    _refuse_garbled([value for value in counts if fold(value) not in named], set(counts) | named, bins is not None)
    numbers = {value: parse_number(value) for value in counts}
    usual = {number for number in numbers.values() if number is not None and number not in (*PLACEHOLDERS, -1)}
    has_negative_bin = any((edge := parse_number(str(one))) is not None and edge <= 0 for one in np.ravel(bins or ()))
    # Beside 1 alone, -1 is the usual name of the negative class.
    is_minus_one_unknown = min(usual, default=-1) >= 0 and usual != {1} and not has_negative_bin

    def is_unknown(value: str) -> bool:
        if (number := numbers[value]) is None:
            return fold(value) in _WORDS
        return is_minus_one_unknown if number == -1 else is_placeholder(number, usual)

    if not (found := [value for value in counts if fold(value) not in named and is_unknown(value)]):
        return set()
    problem = f"The labels {some_of(f'{value!r} ({counts[value]:,} rows)' for value in found)} look like placeholders"
    if not skip:
        raise ValueError(
            f"{problem} for unknown ones. Fill in such rows, or leave them out with --skip_unreadable. If one is a "
            "class, name it in --labels."
        )
    warnings.warn(f"{problem}, so those rows were left out.", stacklevel=4)
    return set(found)


def _refuse_garbled(values: list[str], all_values: set[str], are_measurements: bool) -> None:
    if dates := [value for value in values if _DATE.fullmatch(fold(value))]:
        raise ValueError(
            f"The labels {some_of(map(repr, dates))} are dates. A spreadsheet turns a range such as 4-12 into one: "
            "format the column as text, and enter those labels again."
        )
    lists = [value for value in values if re.fullmatch(r"\d+(, ?\d+)+", value)]
    # Beside the classes 0 and 1, 0,1 is likelier two labels than a number. A scale in half steps has 0,5 and 1,5.
    is_in_half_steps = len(lists) > 1 and all(value.endswith(",5") for value in lists)
    lists = [value for value in lists if {part.strip() for part in value.split(",")} <= all_values]
    if lists and not are_measurements and not is_in_half_steps:
        raise ValueError(
            f"The labels {some_of(map(repr, lists))} list several classes. Give each row one; if they are numbers with "
            "a decimal comma, name the classes with --labels or --bins."
        )
