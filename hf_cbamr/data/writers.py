"""Write records to a file, a link or a pipe, in the format that its suffix names."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

from .spreadsheet import write_csv

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet"}
_PARQUET_ROWS = 10_000


def format_for(path: Path | None, named: str | None) -> str:
    """The format that the suffix names, or else the one that the user did, or else CSV."""
    suffix = path.suffix.lower() if path else ""
    if suffix not in ("", ".txt", *_FORMATS) and not named:
        raise ValueError(f"A file cannot be written as {suffix}. End --output in one of {', '.join(_FORMATS)}.")
    if named and _FORMATS.get(suffix, named) != named:
        raise ValueError(f"--format {named} is not what the name {path} says. Leave it out, or change the suffix.")
    return _FORMATS.get(suffix) or named or "csv"


def is_stream(path: Path) -> bool:
    """Whether this is a pipe, a device or an open descriptor, where writing replaces no file."""
    return path.exists() and (
        not (path.is_file() or path.is_dir()) or path.as_posix().startswith(("/dev/fd", "/dev/std"))
    )


def write_records(
    path: Path | None, format: str, columns: Mapping[str, type], records: Iterable[Mapping[str, Any]], overwrite: bool
) -> None:
    """Write records as they come; without a path, to standard output. JSON has them whole, a table their `columns`."""
    with _opened(path, overwrite) as file:
        if format in ("csv", "tsv"):
            write_csv(
                file, list(columns), ([*map(one.get, columns)] for one in records), "\t" if format == "tsv" else ","
            )
        elif format == "jsonl":
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        elif format == "json":
            file.write("[")
            file.writelines("," * bool(i) + "\n" + json.dumps(one, ensure_ascii=False) for i, one in enumerate(records))
            file.write("\n]\n")
        else:
            _write_parquet(file.buffer, columns, iter(records))


def _write_parquet(file: IO[bytes], columns: Mapping[str, type], records: Iterator[Mapping[str, Any]]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    kinds = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    with ParquetWriter(file, schema := pa.schema({name: kinds[kind] for name, kind in columns.items()})) as writer:
        while chunk := list(islice(records, _PARQUET_ROWS)):
            writer.write_table(pa.Table.from_pylist(chunk, schema))


@contextmanager
def _opened(path: Path | None, overwrite: bool) -> Iterator[Any]:
    """A file takes its name only once it is whole. What an interrupted command had scored stays in NAME.partial."""
    text: dict[str, Any] = {"newline": "", "encoding": "utf-8", "errors": "backslashreplace"}
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(**text)
        yield sys.stdout
    elif is_stream(path):
        with path.open("a", **text) as file:
            yield file
    else:
        (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)  # a link stays, and its target is written
        names = (f"{path.name}{f'.{number}' if number else ''}.partial" for number in count())
        partial = next(free for name in names if not os.path.lexists(free := path.with_name(name)))
        with partial.open("x", **text) as file:
            yield file
        if path.exists() and not overwrite:
            raise FileExistsError(f"Another command has written {path} meanwhile. These rows are in {partial}.")
        partial.replace(path)
