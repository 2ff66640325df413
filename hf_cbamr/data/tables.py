"""The one reader of tables: CSV, TSV, JSON Lines, Parquet and spreadsheets, whole or a piece at a time."""

import csv
import io
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from .delimited import pieces, stream_delimited
from .files import JSON_SUFFIXES, SHEET_SUFFIXES, TABLE_SUFFIXES
from .rows import some_of
from .workbooks import read_sheets

_PARQUET_ROWS = 256


def is_table(name: str | os.PathLike[str]) -> bool:
    return Path(name).is_file() or (str(name).lower().endswith(TABLE_SUFFIXES) and not Path(name).is_dir())


def read_table(path: str | Path, *, expected: Collection[str] = ()) -> pd.DataFrame:
    return pd.concat(stream_table(Path(path), expected=expected)).fillna("")


def stream_table(path: Path, *, expected: Collection[str] = (), verbatim: bool = False) -> Iterator[pd.DataFrame]:
    """Frames of stripped strings, "" where empty, indexed by line (by row from 1, for Parquet).

    ``expected`` column names help to tell the header from titles above it. Every guess warns, and anything doubtful
    raises ValueError. ``verbatim`` keeps rows that repeat the header or look like totals, and Parquet's images.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no table at {path}.")
    if path.suffix.lower() == ".parquet":
        frames = _stream_parquet(path, verbatim)
    elif path.suffix.lower() in JSON_SUFFIXES:
        frames = _stream_json(path)
    else:
        is_sheet = path.suffix.lower() in SHEET_SUFFIXES
        texts = iter([(1, _sheet_as_csv(path, expected))]) if is_sheet else pieces(path, quoting=True)
        frames = stream_delimited(texts, path, expected, verbatim, "," if is_sheet else None)
    has_rows = False
    for frame in (frame for frame in frames if not frame.empty):
        has_rows = True
        yield frame
    if not has_rows:
        raise ValueError(f"{path} has no rows. It needs a header that names the columns, and a row for each example.")


def parquet_schema(path: Path) -> pa.Schema:
    try:
        return pq.read_schema(path)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Save or download it again.") from error


def ordered_columns(path: Path) -> dict[str, list[str]]:
    """The categories, lowest first, of each ordered categorical. Only Parquet files have any."""
    if path.suffix.lower() != ".parquet":
        return {}
    names = [field.name for field in parquet_schema(path) if getattr(field.type, "ordered", False)]
    return {
        name: [*map(cell_text, cells.cat.categories)] for name, cells in pd.read_parquet(path, columns=names).items()
    }


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type holds single values that can be written as text."""
    return not (pa.types.is_nested(kind) or "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType))


def as_text(table: pa.Table | pa.RecordBatch, first: int = 1) -> pd.DataFrame:
    """An Arrow table in the form that `read_table` returns. Cells that are not plain stay as they are."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type):  # Through NumPy, which writes float32's 0.1 as 0.1.
            columns[name] = [cell_text(float(str(number))) for number in column.to_numpy(zero_copy_only=False)]
        else:
            columns[name] = [cell_text(cell) if is_plain(column.type) else cell for cell in column.to_pylist()]
    return pd.DataFrame(columns, index=range(first, first + len(table)), dtype=object)


def cell_text(value: object) -> str:
    if value is None or value != value:  # The second test finds NaN.
        return ""
    # Whole numbers become floats when a column has gaps.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _stream_parquet(path: Path, verbatim: bool) -> Iterator[pd.DataFrame]:
    columns, first = [field.name for field in parquet_schema(path) if verbatim or is_plain(field.type)], 1
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(_PARQUET_ROWS, columns=columns):
            yield as_text(batch, first)
            first += len(batch)


def _sheet_as_csv(path: Path, expected: Collection[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell_text, row) for row in read_sheets(path, expected))
    return text.getvalue()


def _stream_json(path: Path) -> Iterator[pd.DataFrame]:
    texts = pieces(path, quoting=False)
    if path.suffix.lower() == ".json":  # Its records may span lines.
        texts = iter([(1, "".join(text for _, text in texts))])
    return (_read_json(text, first, path) for first, text in texts)


def _read_json(text: str, first: int, path: Path) -> pd.DataFrame:
    records, start, line, decoder = {}, 0, first, json.JSONDecoder()
    blank = re.compile(r"\s*")
    end = 0
    while (match := blank.match(text, end)) and match.end() < len(text):
        line += text.count("\n", start, match.end())
        start = match.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON at line {error.lineno + first - 1}: {error.msg}.") from error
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
