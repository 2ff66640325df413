"""CSV and TSV files as people and spreadsheets really save them. Regular pieces go to pyarrow, the rest to `csv`."""

import csv
import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from .encodings import open_text
from .labels import column_key, fold, parse_number
from .rows import some_of

PIECE_CHARACTERS = 2**22
_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 200
_MAX_CELL_CHARACTERS = 2**31 - 1

Record = tuple[int, list[str]]  # The line on which a row starts, and its cells.


def pieces(path: Path, *, quoting: bool) -> Iterator[tuple[int, str]]:
    """The text in pieces that end between two rows, each with the number of its first line."""
    first = 1
    with open_text(path) as file:
        while lines := file.readlines(PIECE_CHARACTERS):
            quotes, room = sum(line.count('"') for line in lines), PIECE_CHARACTERS
            # An odd count means that a quoted cell is open, or, if it never closes, that a quote was just a character.
            while quoting and quotes % 2 and room > 0 and (line := file.readline()):
                lines.append(line)
                quotes, room = quotes + line.count('"'), room - len(line)
            # Joined files have a byte order mark each; old tools pad the end.
            text = re.sub(r"\r+\n|\r", "\n", "".join(lines).replace("\ufeff", "").rstrip("\0\x1a"))
            yield first, text
            first += text.count("\n")


def stream_delimited(
    texts: Iterator[tuple[int, str]], path: Path, expected: Collection[str], verbatim: bool, delimiter: str | None
) -> Iterator[pd.DataFrame]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    if not (layout := _find_layout(next(texts, (1, ""))[1], path, {column_key(name) for name in expected}, delimiter)):
        return
    delimiter, header, rest = layout
    frames = (_read_piece(*piece, delimiter, header, path) for piece in chain([rest], texts))
    frames = (frame.set_axis(_distinct(header), axis=1) for frame in frames if len(frame))
    yield from frames if verbatim else _without_repeats_and_totals(frames, header, path)


def _find_layout(
    text: str, path: Path, expected: set[str], delimiter: str | None
) -> tuple[str, list[str], tuple[int, str]] | None:
    """The delimiter, the header, and the piece that follows it."""
    usual = "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter.
        delimiter, text = hint[1], text[hint.end() - 1 :]
    elif delimiter is None:
        fits = {candidate: _fit(text, candidate, expected) for candidate in _DELIMITERS}
        # A single column fits none, and gets the first: its commas are just characters.
        delimiter = max(fits, key=lambda mark: (*fits[mark], mark == usual and fits[mark][1] > 0))
    if not (sample := list(islice(_records(text, delimiter), _SAMPLE_ROWS))):
        return None
    line, header = sample[top := _find_header([cells for _, cells in sample], expected)]
    if len(header) > 1 and delimiter != usual and not hint:
        warnings.warn(f"{path} was read with {delimiter!r} between its cells.", stacklevel=4)
    if top:
        warnings.warn(f"{path}: line {line} was taken as the header, and the text above it left out.", stacklevel=4)
    last = line + sum(name.count("\n") for name in header)
    return delimiter, header, (last + 1, "".join(text.split("\n", last)[last:]))


def _read_piece(first: int, text: str, delimiter: str, header: list[str], path: Path) -> pd.DataFrame:
    width, mark = len(header), re.escape(delimiter)
    cell = rf'(?:"(?:[^"\n]|"")*+"|[^"{mark}\n]*+)'
    if width > 1 and text and re.fullmatch(rf"(?:{cell}(?:{mark}{cell}){{{width - 1}}}\n)*+", text):
        names, content = [str(column) for column in range(width)], text.encode()
        table = arrow_csv.read_csv(
            io.BytesIO(content),
            arrow_csv.ReadOptions(column_names=names, block_size=len(content)),
            arrow_csv.ParseOptions(delimiter=delimiter),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        columns = [[cell.strip() for cell in column.to_pylist()] for column in table.columns]
        frame = pd.DataFrame(dict(enumerate(columns)), range(first, first + len(table)), dtype=object)
        return frame[(frame != "").any(axis=1)]
    rows = {}
    for line, cells in _parse(text, delimiter, first, path):
        if any(cells[width:]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width} ({some_of(header, 20)}). "
                f"Put cells that contain {delimiter!r} in double quotes."
            )
        rows[line] = (cells + [""] * width)[:width]
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _records(
    text: str, delimiter: str, *, first: int = 1, quoted: bool = True, strict: bool = False
) -> Iterator[Record]:
    """Empty rows are passed over, but a lone quoted cell is a row."""
    lines = io.StringIO(text).readlines()
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = first
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]) or (cells == [""] and lines[line - first].strip()):
                yield line, stripped
            line = reader.line_num + first
    except csv.Error as error:
        raise csv.Error(line) from error


def _parse(text: str, delimiter: str, first: int, path: Path) -> list[Record]:
    # Tab-separated files are often written without quoting, so a quote in them may be just a character.
    literal = list(_records(text, delimiter, first=first, quoted=False)) if delimiter == "\t" else []
    if len({len(cells) for _, cells in literal}) != 1:
        literal = []
    try:
        # Spaces after a closing quote are harmless, but the strict parser would stop at them.
        trimmed = re.sub(rf'(?<!")" +(?={re.escape(delimiter)}|\n|\Z)', '"', text)
        records = list(_records(trimmed, delimiter, first=first, strict=True))
    except csv.Error as error:
        if literal:
            return literal
        raise ValueError(
            f"{path}, line {error}: a double quote is not closed, or has text after it. Inside a quoted cell, write a "
            'quote twice ("").'
        ) from error
    # Lines that each hold a full set of tabs are rows, whatever the quotes say. With one column there is no such sign.
    return literal if len(literal) > len(records) and len(literal[0][1]) > 1 else records


def _fit(text: str, delimiter: str, expected: set[str]) -> tuple[bool, float]:
    """How well a delimiter explains the table: does it reveal a known column, and are the rows equally wide?"""
    try:
        sample = [cells for _, cells in islice(_records(text, delimiter), _SAMPLE_ROWS)]
    except csv.Error:
        return False, 0
    if not sample:
        return False, 0
    header = sample[_find_header(sample, expected)]
    known = _known_names(header, expected) > 0
    even = sum(len(cells) == len(header) for cells in sample) / len(sample)
    # A comma here and there in a single column of text is no delimiter.
    return known, even if len(header) > 1 and (known or even > 0.5) else 0


def _known_names(cells: Sequence[str], expected: set[str]) -> int:
    return len({column_key(cell) for cell in cells} & expected)


def _find_header(sample: list[list[str]], expected: set[str]) -> int:
    """The first row with expected names, or else that fills most of the table's width as titles do not."""
    filled = [sum(map(bool, cells)) for cells in sample]
    usual = Counter(filled).most_common(1)[0][0]
    wide = [index for index, count in enumerate(filled) if count >= min(2, max(filled)) and count > usual / 2]
    # Further down, a single known name is more likely a cell that happens to say "text" or "score".
    for index in wide[:10]:
        is_widest = all(count < filled[index] for count in filled[:index])
        if _known_names(sample[index], expected) >= (1 if is_widest else 2):
            return index
    return wide[0]


def _without_repeats_and_totals(frames: Iterator[pd.DataFrame], header: list[str], path: Path) -> list[pd.DataFrame]:
    """The rows as one frame, less what joining files and summing columns leave behind, and less empty columns."""
    if not (parts := list(frames)):
        return []
    frame, keys = pd.concat(parts), [column_key(name) for name in header]
    frame = frame[(frame != "").any(axis=1)]
    alike = frame[frame.iloc[:, 0].map(column_key) == keys[0]]
    if repeats := [line for line, *cells in alike.itertuples() if [*map(column_key, cells)] == keys]:
        warnings.warn(f"{path}, line {some_of(repeats)}: left out a repeat of the header.", stacklevel=4)
        frame = frame.drop(index=repeats)
    if len(frame) > 1 and _ends_in_totals(frame):
        warnings.warn(f"{path}, line {frame.index[-1]}: left out a row of totals.", stacklevel=4)
        frame = frame.iloc[:-1]
    return [frame[[name for name, given in zip(frame.columns, header, strict=True) if given or any(frame[name])]]]


def _ends_in_totals(frame: pd.DataFrame) -> bool:
    """Whether the last row says Total, and has the sum of a column to prove it."""
    if not any(re.fullmatch(r"(grand )?(totals?|sum):?", fold(cell)) for cell in frame.iloc[-1]):
        return False
    return any(
        (total := parse_number(last)) and math.isclose(total, sum(parse_number(cell) or 0 for cell in cells))
        for *cells, last in frame.to_numpy().T
    )


def _distinct(header: Sequence[str]) -> list[str]:
    """Name blank and repeated columns as pandas does."""
    seen: Counter[str] = Counter()
    names = []
    for position, name in enumerate(header):
        names.append(f"{name}.{seen[name]}" if name and seen[name] else name or f"Unnamed: {position}")
        seen[name] += 1
    return names
