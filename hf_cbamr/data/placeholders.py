"""Values that stand for an unknown label, and must not become a class."""

import warnings
from collections import Counter
from collections.abc import Sequence

from .labels import fold, parse_number, parts_of
from .rows import Row, some_of

_WORDS = {"?", "??", "-", "--", "n/a", "#n/a", "na", "<na>", "nan", "null", "tbd", "unk", "unknown", "missing"}
_WORDS |= {"unlabeled", "unlabelled", "ungraded", "ungradable"}
_NUMBERS = {-9999, -999, -100, -99, -9, 99, 255, 999, 9999}


def without_placeholders(rows: list[Row], labels: Sequence[object] | None, is_binned: bool, *, skip: bool) -> list[Row]:
    """A value that `labels` names is a class. Any other placeholder raises, or with `skip` is left out."""
    named = {fold(part) for label in labels or () for part in (str(label), *parts_of(str(label)))}
    counts = Counter(row.label for row in rows)
    numbers = {value: parse_number(value) for value in counts}
    usual = {number for number in numbers.values() if number is not None and number not in (*_NUMBERS, -1)}
    found = []
    for value, number in ((value, number) for value, number in numbers.items() if fold(value) not in named):
        if number is None or len(usual) < 2:
            found += [value] if fold(value) in _WORDS else []
        elif number in _NUMBERS:
            # Far outside the scale, unlike an age of 99.
            found += [value] if min(abs(number - other) for other in usual) > 2 * (max(usual) - min(usual)) else []
        elif number == -1 and min(usual) >= 0:
            if (len(usual) > 2 or labels) and not is_binned:
                found.append(value)
            else:  # as in a scale from -1 to 1
                warnings.warn(
                    f"{counts[value]:,} rows have the label -1. If it means unknown, remove them.", stacklevel=4
                )
    if not found:
        return rows
    problem = f"The labels {some_of(f'{value!r} ({counts[value]:,} rows)' for value in found)} look like placeholders"
    if not skip:
        raise ValueError(
            f"{problem} for unknown ones. Fill in such rows, or leave them out with --skip_unreadable. If one is a "
            "class, name it in --labels."
        )
    warnings.warn(f"{problem}, so those rows were left out.", stacklevel=4)
    return [row for row in rows if row.label not in found]
