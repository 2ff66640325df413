"""Read a table's cells from CSV, TSV, JSON, Parquet or a spreadsheet, whole or a piece at a time."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..files import JSON_SUFFIXES, SHEET_SUFFIXES
from . import delimited
from .json_records import read_json_records
from .text import decode_lines, read_blocks
from .workbooks import MAX_CELLS, read_sheets

MAX_CHARACTERS = 2**30
_PARQUET_ROWS_WITH_IMAGES = 256


def read_table(
    path: str | Path, *, expected: Collection[str] = (), encoding: str | None = None, name: str | None = None
) -> pd.DataFrame:
    """All of `stream_table`, less repeats of the header and a row of totals."""
    path, name, frames, cells, characters = Path(path), name or str(path), [], 0, 0
    for frame in stream_table(path, expected=expected, encoding=encoding, name=name, with_images=False):
        frames.append(frame)
        sample = frame.iloc[:: len(frame) // 100 + 1].to_numpy()
        cells, characters = cells + frame.size, characters + sum(map(len, sample.flat)) * len(frame) // len(sample)
        if cells > MAX_CELLS or characters > MAX_CHARACTERS:
            raise ValueError(
                f"{name} is over the limit of {MAX_CELLS:,} cells and {MAX_CHARACTERS:,} characters for a table that "
                "is read whole. Drop the columns that are not needed, or take a random sample of the rows."
            )
    whole = pd.concat(frames)
    return delimited.without_repeats_and_totals(whole, name) if _is_typed_by_hand(path) else whole


def stream_rows(
    path: Path, *, expected: Collection[str] = (), encoding: str | None = None, name: str
) -> Iterator[pd.DataFrame]:
    """The rows of `read_table`, a piece at a time."""
    read_all = partial(stream_table, path, expected=expected, encoding=encoding, name=name)
    if not _is_typed_by_hand(path):
        yield from read_all()
        return
    frames = (delimited.without_repeats(frame, name) for frame in read_all())
    last = next(frames)
    for frame in frames:
        if len(frame):
            yield last
            last = frame
    yield delimited.without_totals(last, name, read_all)


def _is_typed_by_hand(path: Path) -> bool:
    return path.suffix.lower() not in (".parquet", *JSON_SUFFIXES)


def stream_table(
    path: Path,
    *,
    expected: Collection[str] = (),
    encoding: str | None = None,
    name: str | None = None,
    with_images: bool = True,
) -> Iterator[pd.DataFrame]:
    """Yield frames of stripped strings, all with the same columns, indexed by line (by row from 1, for Parquet).

    `expected` column names help to tell the header from titles above it. Every guess warns, and anything doubtful
    raises ValueError. With `with_images`, Parquet's cells that are not text stay as they are.
    """
    name, suffix = name or str(path), path.suffix.lower()
    if not path.is_file():
        raise FileNotFoundError(f"There is no table at {name}.")
    if suffix == ".parquet":
        frames = _parquet_frames(path, with_images)
    elif suffix in JSON_SUFFIXES:
        frames = _json_frames(path, name, encoding)
    elif suffix in SHEET_SUFFIXES:
        rows = enumerate((tuple(map(cell_text, row)) for row in read_sheets(path, expected)), start=1)
        frames = delimited.to_frames((row for row in rows if any(row[1])), name, expected)
    else:
        if next(read_blocks(path), b"").startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ValueError(f"{name} is a spreadsheet or a compressed file under another name. Save it as plain CSV.")
        records = delimited.read_records(lambda: decode_lines(read_blocks(path), name, encoding), name, expected)
        frames = delimited.to_frames(records, name, expected)
    if (first := next(frames, None)) is None or first.empty:
        raise ValueError(f"{name} has no rows. It needs a header that names the columns, and a row for each example.")
    yield first
    yield from frames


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


def holds_image_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def as_text(table: pa.Table | pa.RecordBatch, first: int = 1) -> pd.DataFrame:
    """An Arrow table in the form that `read_table` returns. Cells that are not plain stay as they are."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type):  # Through NumPy, which writes float32's 0.1 as 0.1.
            columns[name] = [cell_text(float(str(number))) for number in column.to_numpy(zero_copy_only=False)]
        else:
            columns[name] = [*map(cell_text, column.to_pylist())] if is_plain(column.type) else column.to_pylist()
    return pd.DataFrame(columns, index=range(first, first + len(table)), dtype=object)


def cell_text(value: object) -> str:
    if value is None or value != value:  # The second test finds NaN.
        return ""
    # Whole numbers become floats when a column has gaps.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _parquet_frames(path: Path, with_images: bool) -> Iterator[pd.DataFrame]:
    schema, first = parquet_schema(path), 1
    images = [field.name for field in schema if with_images and holds_image_bytes(field.type)]
    columns = [field.name for field in schema if is_plain(field.type) or field.name in images]
    delimited.check_width(len(columns), path)
    with pq.ParquetFile(path) as file:
        size = _PARQUET_ROWS_WITH_IMAGES if images else delimited.chunk_rows(len(columns))
        for batch in file.iter_batches(size, columns=columns):
            yield as_text(batch, first)
            first += len(batch)


def _json_frames(path: Path, name: str, encoding: str | None) -> Iterator[pd.DataFrame]:
    """A first pass finds the columns, since in a log only some records may have a label."""
    keys: dict[str, None] = {}
    for _, record in read_json_records(path, name, encoding):
        if not record.keys() <= keys.keys():
            keys |= {key: None for key, value in record.items() if not isinstance(value, list | dict)}
            delimited.check_width(len(keys), name)
    records = read_json_records(path, name, encoding)
    while chunk := list(islice(records, delimited.chunk_rows(len(keys)))):
        rows = [[cell_text(record.get(key)) for key in keys] for _, record in chunk]
        yield pd.DataFrame(rows, [line for line, _ in chunk], [key.strip() for key in keys], dtype=object)
