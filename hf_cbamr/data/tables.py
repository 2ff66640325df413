"""Read CSV, TSV, JSON Lines and Parquet tables as people and spreadsheets really save them."""

import codecs
import csv
import io
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from .labels import fold, parse_number
from .rows import some_of

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", *_JSON_SUFFIXES)
_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 200
_MAX_CELL_CHARACTERS = 2**24

Record = tuple[int, list[str]]  # The line on which a row starts, and its cells.


def read_table(path: str | Path, *, expected: Collection[str] = ()) -> pd.DataFrame:
    """Read a table as stripped strings, "" where empty, indexed by line (by row from 1, for Parquet).

    The encoding, the delimiter and the header row are detected; ``expected`` column names help to tell the header from
    titles above it. Empty rows and repeats of the header are left out. Anything doubtful raises ValueError.
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no table at {path}.")
    if path.suffix.lower() == ".parquet":
        frame = as_text(
            pq.read_table(path, columns=[field.name for field in parquet_schema(path) if is_plain(field.type)])
        )
    elif path.suffix.lower() in _JSON_SUFFIXES:
        frame = _read_json(_read_text(path), path)
    else:
        frame = _read_delimited(_read_text(path), path, {column_key(name) for name in expected})
    if frame.empty:
        raise ValueError(f"{path} has no rows. It needs a header that names the columns, and a row for each example.")
    return frame


def column_key(name: str) -> str:
    """Column names match without regard to case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", fold(name))


def parquet_schema(path: Path) -> pa.Schema:
    try:
        return pq.read_schema(path)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Save or download it again.") from error


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type holds single values that can be written as text."""
    return not (pa.types.is_nested(kind) or "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType))


def as_text(table: pa.Table) -> pd.DataFrame:
    """An Arrow table of plain columns, in the form that `read_table` returns."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type):  # Through NumPy, which writes float32's 0.1 as 0.1.
            columns[name] = [cell_text(float(str(number))) for number in column.to_numpy()]
        else:
            columns[name] = [cell_text(value) for value in column.to_pylist()]
    return pd.DataFrame(columns, index=range(1, len(table) + 1), dtype=object)


def cell_text(value: object) -> str:
    if value is None or value != value:  # The second test finds NaN.
        return ""
    # Whole numbers become floats when a column has gaps.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(f"{path} is a spreadsheet or a compressed file. Save it as plain CSV.")
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        problem = f"{path} is not valid {encoding.upper()} at line {line}"
        # A file with some real UTF-8 in it is damaged or mixed; another code page would garble the rest.
        if encoding != "utf-8" or not content.decode(errors="ignore").isascii():
            raise ValueError(f"{problem}. Save it as UTF-8.") from error
        warnings.warn(f"{problem}, so it was read as Windows-1252. If that is wrong, save it as UTF-8.", stacklevel=3)
        text = content.decode("cp1252", errors="replace")
    # Joined files have a byte order mark each; old tools pad the end.
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\0\x1a"))


def _read_json(text: str, path: Path) -> pd.DataFrame:
    records, start, line, decoder = {}, 0, 1, json.JSONDecoder()
    blank = re.compile(r"\s*")
    end = 0
    while (match := blank.match(text, end)) and match.end() < len(text):
        line += text.count("\n", start, match.end())
        start = match.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON at line {error.lineno}: {error.msg}.") from error
        if line in records:
            raise ValueError(f"{path} has several records on line {line}. Put each on a line of its own.")
        records[line] = value
    if len(records) == 1 and isinstance(whole := next(iter(records.values())), list):
        records = dict(enumerate(whole, start=1))
    if strays := [line for line, record in records.items() if not isinstance(record, dict)]:
        raise ValueError(f'{path}: each record must be an object such as {{"text": ...}}; not so at {some_of(strays)}.')
    rows = [
        {name.strip(): cell_text(value) for name, value in record.items() if not isinstance(value, list | dict)}
        for record in records.values()
    ]
    return pd.DataFrame(rows, index=list(records), dtype=object).fillna("")


def _read_delimited(text: str, path: Path, expected: set[str]) -> pd.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter.
        delimiter, text = hint[1], text[hint.end() - 1 :]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate, expected))
    records = _parse(text, delimiter, path)
    if not records:
        return pd.DataFrame()
    top = _find_header([cells for _, cells in records[:_SAMPLE_ROWS]], expected)
    header = records[top][1]
    keys = [column_key(name) for name in header]

    rows = {}
    for line, cells in records[top + 1 :]:
        if any(cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)} ({some_of(header, 20)}). "
                f"Put cells that contain {delimiter!r} in double quotes."
            )
        cells = (cells + [""] * len(header))[: len(header)]
        if column_key(cells[0]) != keys[0] or [column_key(cell) for cell in cells] != keys:
            rows[line] = cells
    if _ends_in_totals(list(rows.values())):
        warnings.warn(f"{path}, line {rows.popitem()[0]}: left out a row of totals.", stacklevel=3)
    frame = pd.DataFrame(list(rows.values()), index=list(rows), columns=_distinct(header), dtype=object)
    return frame[[name for name, given in zip(frame.columns, header, strict=True) if given or any(frame[name])]]


def _records(text: str, delimiter: str, *, quoted: bool = True, strict: bool = False) -> Iterator[Record]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _parse(text: str, delimiter: str, path: Path) -> list[Record]:
    # Tab-separated files are often written without quoting, so a quote in them may be just a character.
    literal = list(_records(text, delimiter, quoted=False)) if delimiter == "\t" else []
    if len({len(cells) for _, cells in literal}) != 1:
        literal = []
    try:
        # Spaces after a closing quote are harmless, but the strict parser would stop at them.
        trimmed = re.sub(rf'(?<!")" +(?={re.escape(delimiter)}|\n|\Z)', '"', text)
        records = list(_records(trimmed, delimiter, strict=True))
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
    """The first row that has two expected names, or else that fills most of the table's width as titles do not."""
    filled = [sum(map(bool, cells)) for cells in sample]
    usual = Counter(filled).most_common(1)[0][0]
    wide = [index for index, count in enumerate(filled) if count >= min(2, max(filled)) and count > usual / 2]
    # Further down, a known name is more likely to be a cell that happens to say "text" or "score".
    for least in (2, 1):
        for index in wide[:10]:
            if _known_names(sample[index], expected) >= least:
                return index
    return wide[0]


def _ends_in_totals(rows: list[list[str]]) -> bool:
    """Whether the last row says Total, and has the sum of a column to prove it."""
    if len(rows) < 2 or not any(re.fullmatch(r"(grand )?(totals?|sum):?", fold(cell)) for cell in rows[-1]):
        return False
    return any(
        (total := parse_number(last)) and math.isclose(total, sum(parse_number(cell) or 0 for cell in cells))
        for *cells, last in zip(*rows, strict=True)
    )


def _distinct(header: Sequence[str]) -> list[str]:
    """Name blank and repeated columns as pandas does."""
    seen: Counter[str] = Counter()
    names = []
    for position, name in enumerate(header):
        names.append(f"{name}.{seen[name]}" if name and seen[name] else name or f"Unnamed: {position}")
        seen[name] += 1
    return names
