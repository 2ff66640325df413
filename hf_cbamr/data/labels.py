"""Turn label values into classes in rank order, without ever guessing the order."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ..modalities.texts import fold
from .rows import some_of

MAX_CLASSES = 1000

_SCALES = (
    ("verynegative", "negative", "neutral", "positive", "verypositive"),
    ("none", "minimal", "mild", "moderate", "severe"),
    ("none", "verylow", "low", "medium", "high", "veryhigh"),
    *(("neg", "neu", "pos"), ("no", "yes"), ("false", "true")),
)
_UNSIGNED = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NUMBER = rf"([-+]?{_UNSIGNED})"


class _Range(NamedTuple):
    low: float
    high: float
    excluded: float | None = None  # An end that is not part of the range.

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high and number != self.excluded


def column_key(name: str) -> str:
    """Column names match without regard to case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", fold(name))


def is_alphabetical(names: Sequence[str]) -> bool:
    """Whether they are in the order that tools produce when nobody chose one."""
    return list(names) in (sorted(names), sorted(names, key=fold))


def order_shown_by(names: Sequence[str]) -> list[str] | None:
    """The names, lowest first, if their numbers or a usual scale (negative to positive, not x and x) show that."""
    by_key = {column_key(name): name for name in names}
    scales = [*_SCALES, *((no + key, key) for key in by_key for no in ("no", "non", "not"))]
    if scale := next((scale for scale in scales if by_key.keys() <= set(scale)), None):
        return [by_key[key] for key in scale if key in by_key]
    return _in_order_of_numbers(list(names))


def rank_labels(
    values: Sequence[str],
    *,
    labels: Sequence[object] | None = None,
    bins: Sequence[float] | None = None,
    declared: Sequence[str] | None = None,
) -> tuple[list[str], list[int]]:
    """Return the class names, lowest first, and each value's rank among them.

    ``declared`` are the names of the source's own ClassLabel. They give the order unless they are alphabetical, which
    is what tools produce when nobody chose one.
    """
    counts = Counter(values)
    names = None if labels is None else _given_names(labels)
    if bins is not None:
        ranges = _bin_names(bins)
        names, matched = _name_bins(ranges, names)
    else:
        if names is None and declared and not is_alphabetical(declared):
            names = _given_names(declared)
        names = matched = names or _evident_order(counts)
    _check_count(len(names))
    ranks = _match(counts, matched)
    return names, [ranks[value] for value in values]


def named_by_numbers(values: list[str], classes: Sequence[str]) -> list[str]:
    """The values, with 0, 1, ... replaced by the `classes` if all are such numbers and no class has one in its name."""
    names = {str(number): name for number, name in enumerate(classes)}
    is_numbered = not any(map(str.isdigit, "".join(classes))) and set(values) <= names.keys()
    return [names[value] for value in values] if is_numbered else values


def parts_of(name: str) -> list[str]:
    """The classes that a name such as mild+moderate merges. A plus at the end of one, as in 61+, belongs to it."""
    return [part.strip() for part in re.split(r"(?<=.)\+(?=[^+])", name)]


def parse_number(text: str) -> float | None:
    """The finite number that a text spells, with either decimal mark, or None."""
    text = fold(text)
    if grouped := re.fullmatch(r"([-+]?\d{1,3}([,. '])\d{3}(?:\2\d{3})*)(?!\2)([.,]\d+)", text):  # 1.250,5
        text = grouped[1].replace(grouped[2], "") + grouped[3].replace(",", ".")
    elif not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):  # 1,234 could be either of two numbers.
        text = text.replace(",", ".")
    return float(text) if re.fullmatch(_NUMBER, text) and math.isfinite(float(text)) else None


def _format_number(number: float) -> str:
    return f"{number + 0.0:.15g}"


def _key(name: str) -> str:
    number = parse_number(name)
    return fold(name) if number is None else _format_number(number)


def _parse_range(name: str) -> _Range | None:
    text = fold(name).replace("\N{EN DASH}", "-").replace("≤", "<=").replace("≥", ">=")
    if (number := parse_number(text)) is not None:
        return _Range(number, number)
    if match := re.fullmatch(rf"{_NUMBER} ?(?:-|to) ?(<)?{_NUMBER}", text):
        low, high = float(match[1]), float(match[3])
        return _Range(low, high, high if match[2] else None) if low <= high else None
    if match := re.fullmatch(rf"(<=|<|under)[ _]?{_NUMBER}", text):
        return _Range(-math.inf, float(match[2]), None if match[1] == "<=" else float(match[2]))
    if match := re.fullmatch(rf"(>=|>|over)[ _]?{_NUMBER}", text):
        return _Range(float(match[2]), math.inf, None if match[1] == ">=" else float(match[2]))
    if match := re.fullmatch(rf"{_NUMBER} ?\+", text):
        return _Range(float(match[1]), math.inf)
    return None


def _given_names(labels: Sequence[object]) -> list[str]:
    if isinstance(labels, str | set | frozenset):
        raise ValueError(f"labels must be a list of class names, lowest first; found {labels!r}.")
    names = [str(label).strip() for label in labels]
    _check_count(len(names), names)
    if repeated := [key for key, count in Counter(map(_key, names)).items() if count > 1]:
        raise ValueError(f"--labels names {some_of(repeated)} more than once. Name each class once, lowest first.")
    return names


def _check_count(count: int, names: Sequence[str] = ()) -> None:
    if count < 2:
        raise ValueError(
            f"Ranking needs at least two classes; found {count}: {some_of(names)}. Name all with --labels."
        )
    if count > MAX_CLASSES:
        raise ValueError(f"Found {count:,} classes; the limit is {MAX_CLASSES:,}. Check --label_column, or use --bins.")


def _bin_names(bins: Sequence[float]) -> list[str]:
    """Names that spell out their ranges, so that a ranker's labels alone can classify new numbers."""
    edges = [] if isinstance(bins, str | int | float) else [parse_number(str(edge)) for edge in bins]
    numbers = [edge for edge in edges if edge is not None]
    if not edges or len(numbers) < len(edges) or any(low >= high for low, high in pairwise(numbers)):
        raise ValueError(f"--bins takes increasing numbers, each the start of a class, such as 13 20 61; found {bins}.")
    shown = [_format_number(number) for number in numbers]
    return [f"<{shown[0]}", *(f"{low} to <{high}" for low, high in pairwise(shown)), f"{shown[-1]}+"]


def _name_bins(ranges: list[str], names: list[str] | None) -> tuple[list[str], list[str]]:
    """The classes' names, and the range of each."""
    if names is None or names == ranges:
        return ranges, ranges
    if names == ranges[::-1]:
        return names, names
    if len(names) != len(ranges):
        raise ValueError(
            f"--bins makes {len(ranges)} classes ({some_of(ranges, 20)}) but there are {len(names)} labels "
            f"({some_of(names, 20)}). Give one edge between each two labels."
        )
    return names, ranges


def _evident_order(counts: Counter[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        key = _key(value)
        spellings.setdefault(key, " ".join(value.split()) if parse_number(value) is None else key)
    names = sorted(spellings.values(), key=fold)
    _check_count(len(names), names)
    if spellings.keys() == {"false", "true"}:
        return names
    if ordered := _in_order_of_numbers(names):
        return ordered
    raise ValueError(
        f"The classes {some_of(map(repr, names), 30)} have no evident order. List them from lowest to highest with "
        "--labels (labels=[...] in Python)."
    )


def _in_order_of_numbers(names: list[str]) -> list[str] | None:
    for positions in (_range_positions(names), _number_positions(names)):
        if len(set(positions)) == len(names):
            return [name for _, name in sorted(zip(positions, names, strict=True))]
    return None


def _range_positions(names: list[str]) -> list[tuple[float, ...]]:
    return [found[:2] for name in names if (found := _parse_range(name))]


def _number_positions(names: list[str]) -> list[tuple[float, ...]]:
    """The first number of each name, if the same words lead up to it in all: grade_2, grade_10; 0_none, 1_mild."""
    found = [re.match(r"(\D*?)((?:(?<![^ _])-)?\d+(?:\.\d+)?)(?![,.]?\d)", fold(name)) for name in names]
    matches = [match for match in found if match]
    return [(float(match[2]),) for match in matches] if len({match[1] for match in matches}) == 1 else []


def _match(counts: Counter[str], names: list[str]) -> dict[str, int]:
    """Each value's class: the one of that name, or else the only one whose range holds that number."""
    merged = [(rank, part) for rank, name in enumerate(names) if len(parts := parts_of(name)) > 1 for part in parts]
    spelled = {_key(value) for value in counts}
    merged = [(rank, part) for rank, part in merged if _key(names[rank]) not in spelled]
    members = [*merged, *enumerate(names)]
    by_key = {_key(name): rank for rank, name in members}
    if twice := [name for rank, name in members if by_key[_key(name)] != rank]:
        raise ValueError(f"--labels has {some_of(twice)} in more than one class. Name each once.")
    ranges = [(rank, found) for rank, name in members if (found := _parse_range(name))]
    ranks = {}
    for value in counts:
        if (key := _key(value)) in by_key:
            ranks[value] = by_key[key]
        elif (number := parse_number(value)) is not None:
            holders = list({rank for rank, found in ranges if found.holds(number)})
            if len(holders) == 1:
                ranks[value] = holders[0]
    if unknown := [f"{value!r} ({counts[value]:,} rows)" for value in sorted(counts) if value not in ranks]:
        raise ValueError(
            f"The labels {some_of(unknown, 10)} fit none of the classes {some_of(map(repr, names), 30)}. "
            "Correct the data or --labels; --bins groups plain numbers."
        )
    return ranks
