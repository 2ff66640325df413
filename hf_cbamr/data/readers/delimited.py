"""Read CSV and TSV files as people and spreadsheets really save them."""

import csv
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

import pandas as pd

from ...modalities.texts import fold
from ..labels import column_key, parse_number
from ..rows import some_of
from .text import MAX_LINE_CHARACTERS

CHUNK_CELLS, MAX_COLUMNS = 60_000, 5_000
_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 200

Record = tuple[int, tuple[str, ...]]  # A row's first line and its cells. Lists would keep the garbage collector busy.


def read_records(open_lines: Callable[[], Iterator[str]], name: str, expected: Collection[str]) -> Iterator[Record]:
    """Yield the rows that are not empty, split at the delimiter that explains the table best."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    usual, lines = "\t" if name.lower().endswith((".tsv", ".tab")) else ",", open_lines()
    sample = list(islice(lines, _SAMPLE_LINES))
    if hint := re.fullmatch(r'"?sep=(.)"?\n', "".join(sample[:1])):  # Excel's way to name the delimiter.
        delimiter, sample[0] = hint[1], "\n"
    else:
        fits = {mark: _fit(sample, mark, expected) for mark in _DELIMITERS}
        # A single column fits none, and gets the first: its commas are just characters.
        delimiter = max(fits, key=lambda mark: (*fits[mark], mark == usual and fits[mark][1] > 0))
        if fits[delimiter][1] and delimiter != usual:
            warnings.warn(f"{name} was read with {delimiter!r} between its cells.", stacklevel=3)
    quoting = csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quotes(open_lines) else csv.QUOTE_MINIMAL
    try:
        yield from _split(chain(sample, lines), delimiter, quoting=quoting, strict=True)
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {error}: a double quote is not closed, or has text after it. Inside a quoted cell, write a "
            'quote twice ("").'
        ) from error


def to_frames(records: Iterator[Record], name: str, expected: Collection[str]) -> Iterator[pd.DataFrame]:
    """Yield the rows below the header, in frames that are indexed by line."""
    if not (sample := list(islice(records, _SAMPLE_LINES))):
        return
    line, header = sample[top := _find_header([cells for _, cells in sample], expected)]
    if top:
        warnings.warn(f"{name}: line {line} was taken as the header, and the text above it left out.", stacklevel=3)
    records, width = chain(sample[top + 1 :], records), len(header)
    check_width(width, name)
    while rows := dict(islice(records, chunk_rows(width))):
        for line, cells in ((line, cells) for line, cells in rows.items() if len(cells) != width):
            if any(cells[width:]):
                raise ValueError(
                    f"{name}, line {line}: {len(cells)} cells under a header of {width} ({some_of(header, 20)}). "
                    "Put cells that contain the delimiter in double quotes."
                )
            rows[line] = (cells + ("",) * width)[:width]
        yield pd.DataFrame(list(rows.values()), list(rows), _distinct(header), dtype=object)


def chunk_rows(width: int) -> int:
    return max(1, CHUNK_CELLS // max(width, 1))


def check_width(width: int, name: object) -> None:
    if width > MAX_COLUMNS:
        raise ValueError(f"{name} has over {MAX_COLUMNS:,} columns. Keep those that are needed.")


def without_repeats_and_totals(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """The rows, less what joining files and summing columns leave behind, and less empty columns."""
    frame = without_repeats(frame, name)
    frame = without_totals(frame, name, lambda: [frame])
    return frame[[column for column in frame if not column.startswith("Unnamed: ") or any(frame[column])]]


def without_repeats(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """The rows that do not repeat the header."""
    header = ["" if column.startswith("Unnamed: ") else re.sub(r"\.\d+$", "", column) for column in frame]
    keys = [*map(column_key, header)]
    spellings = {spell(header[0]) for spell in (str, str.lower, str.upper, str.title, str.capitalize)}
    alike = frame[frame.iloc[:, 0].isin(spellings)]
    repeats = [line for line, *cells in alike.itertuples() if [*map(column_key, cells)] == keys]
    if not repeats:
        return frame
    warnings.warn(f"{name}, line {some_of(repeats)}: left out a repeat of the header.", stacklevel=4)
    return frame.drop(index=repeats)


def without_totals(last: pd.DataFrame, name: str, read_all: Callable[[], Iterable[pd.DataFrame]]) -> pd.DataFrame:
    """A table's `last` piece, less a final row that says Total and has the sum of a column to prove it."""
    if last.empty or not any(re.fullmatch(r"(grand )?(totals?|sum):?", fold(cell)) for cell in last.iloc[-1]):
        return last
    sums = [0.0] * last.shape[1]
    for frame in read_all():
        for column, cells in enumerate(frame[frame.index < last.index[-1]].to_numpy().T):
            sums[column] += sum(parse_number(cell) or 0 for cell in cells)
    totals = map(parse_number, last.iloc[-1])
    if not any(total and math.isclose(total, summed) for total, summed in zip(totals, sums, strict=True)):
        return last
    warnings.warn(f"{name}, line {last.index[-1]}: left out a row of totals.", stacklevel=4)
    return last.iloc[:-1]


def _split(lines: Iterable[str], delimiter: str, **dialect: int) -> Iterator[Record]:
    """Empty rows are passed over, but a lone quoted cell is a row. An error holds the row's line."""
    # Spaces after a closing quote are harmless, but the strict parser would stop at them.
    padding, last = re.compile(rf'(?<!")" +(?=[{re.escape(delimiter)}\n])'), ""
    trimmed = ((last := padding.sub('"', line) if '" ' in line else line) for line in lines)
    reader, line = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, **dialect), 1  # type: ignore[arg-type]
    try:
        for cells in reader:
            if any(stripped := tuple(map(str.strip, cells))) or (cells == [""] and last.strip()):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _has_bare_quotes(open_lines: Callable[[], Iterator[str]]) -> bool:
    """Whether a tab-separated file was written without quoting, so that a quote in it is just a character."""
    widths = Counter(line.count("\t") for line in open_lines() if line.strip())
    if len(widths) != 1:
        return False
    try:
        rows = sum(1 for _ in _split(open_lines(), "\t", strict=True))
    except csv.Error:
        return True
    # Lines that each hold a full set of tabs are rows, whatever the quotes say. With one column there is no such sign.
    return rows < widths.total() and 0 not in widths


def _fit(lines: list[str], delimiter: str, expected: Collection[str]) -> tuple[bool, float]:
    """How well a delimiter explains the table: does it reveal a known column, and are the rows equally wide?"""
    if not (sample := [cells for _, cells in _split(lines, delimiter)]):
        return False, 0
    header = sample[_find_header(sample, expected)]
    known = count_known(header, expected) > 0
    even = sum(len(cells) == len(header) for cells in sample) / len(sample)
    # A comma here and there in a single column of text is no delimiter.
    return known, even if len(header) > 1 and (known or even > 0.5) else 0


def count_known(cells: Iterable[str], expected: Collection[str]) -> int:
    return len({*map(column_key, cells)} & {*map(column_key, expected)})


def _find_header(sample: list[tuple[str, ...]], expected: Collection[str]) -> int:
    """The first row with expected names, or else that fills most of the table's width as titles do not."""
    filled = [sum(map(bool, cells)) for cells in sample]
    usual = Counter(filled).most_common(1)[0][0]
    wide = [index for index, count in enumerate(filled) if count >= min(2, max(filled)) and count > usual / 2]
    # Further down, a single known name is more likely a cell that happens to say "text" or "score".
    for index in wide[:10]:
        is_widest = all(count < filled[index] for count in filled[:index])
        if count_known(sample[index], expected) >= (1 if is_widest else 2):
            return index
    return wide[0] if wide else 0


def _distinct(header: Sequence[str]) -> list[str]:
    """Name blank and repeated columns as pandas does."""
    seen: Counter[str] = Counter()
    names = []
    for position, name in enumerate(header):
        names.append(f"{name}.{seen[name]}" if name and seen[name] else name or f"Unnamed: {position}")
        seen[name] += 1
    return names
