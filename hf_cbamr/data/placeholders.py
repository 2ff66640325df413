"""Values that stand for an unknown label, and must not become a class."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..metrics.inputs import PLACEHOLDERS, is_placeholder
from .labels import fold, parse_number, parts_of
from .rows import some_of

_WORDS = {"?", "??", "-", "--", "n/a", "#n/a", "na", "<na>", "nan", "null", "tbd", "unk", "unknown", "missing"}
_WORDS |= {"unlabeled", "unlabelled", "ungraded", "ungradable"}


def find_placeholders(
    values: Sequence[str], labels: Sequence[object] | None, bins: Sequence[float] | None, *, skip: bool
) -> set[str]:
    """The values to leave out, with `skip`; without it, they raise. A value that `labels` names is a class."""
    named = {fold(part) for label in labels or () for part in (str(label), *parts_of(str(label)))}
    counts = Counter(values)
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
