"""Write records to a file, a link or a pipe, in the format that its suffix names."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from .spreadsheet import write_csv

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet"}
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_PARQUET_ROWS = 10_000
_TEXT_OPTIONS: dict[str, Any] = {"newline": "", "encoding": "utf-8", "errors": "backslashreplace"}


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
    if not path.exists():
        return False
    is_descriptor = path.as_posix().startswith(("/dev/fd", "/dev/std"))
    return is_descriptor or not (path.is_file() or path.is_dir())


def write_records(
    path: Path | None, format: str, columns: Mapping[str, type], records: Iterable[Mapping[str, Any]], overwrite: bool
) -> None:
    """Write records as they come; without a path, to standard output. JSON has them whole, a table their `columns`."""
    with _opened(path, overwrite) as file:
        if format in _DELIMITERS:
            rows = ([record.get(name) for name in columns] for record in records)
            write_csv(file, list(columns), rows, _DELIMITERS[format])
        elif format == "jsonl":
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        elif format == "json":
            _write_json_list(file, records)
        else:
            _write_parquet(file.buffer, columns, iter(records))


def _write_json_list(file: IO[str], records: Iterable[Mapping[str, Any]]) -> None:
    file.write("[")
    separator = "\n"
    for record in records:
        file.write(separator + json.dumps(record, ensure_ascii=False))
        separator = ",\n"
    file.write("\n]\n")


def _write_parquet(file: IO[bytes], columns: Mapping[str, type], records: Iterator[Mapping[str, Any]]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    kinds = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    schema = pa.schema({name: kinds[kind] for name, kind in columns.items()})
    with ParquetWriter(file, schema) as writer:
        while True:
            chunk = list(islice(records, _PARQUET_ROWS))
            if not chunk:
                break
            writer.write_table(pa.Table.from_pylist(chunk, schema))


@contextmanager
def _opened(path: Path | None, overwrite: bool) -> Iterator[Any]:
    """A file takes its name only once it is whole. What an interrupted command had scored stays in NAME.partial."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(**_TEXT_OPTIONS)
        yield sys.stdout
    elif is_stream(path):
        with path.open("a", **_TEXT_OPTIONS) as file:
            yield file
    else:
        target = path.resolve()  # A link stays, and its target is written.
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = _free_partial_path(target)
        with partial.open("x", **_TEXT_OPTIONS) as file:
            yield file
        if target.exists() and not overwrite:
            raise FileExistsError(f"Another command has written {target} meanwhile. These rows are in {partial}.")
        partial.replace(target)


def _free_partial_path(target: Path) -> Path:
    """NAME.partial, or NAME.1.partial and so on if interrupted commands have left theirs."""
    partial = target.with_name(f"{target.name}.partial")
    number = 0
    while os.path.lexists(partial):
        number += 1
        partial = target.with_name(f"{target.name}.{number}.partial")
    return partial
