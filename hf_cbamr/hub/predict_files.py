"""The inputs and the output of `hf-cbamr predict`, read and written a piece at a time."""

import codecs
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow.parquet as pq

from ..data.columns import IMAGE_NAMES, TEXT_NAMES
from ..data.files import is_image, list_files
from ..data.paths import locate_images
from ..data.rows import some_of
from ..data.tables import TABLE_SUFFIXES, column_key, parquet_schema, read_table
from ..report.spreadsheet import write_csv

logger = logging.getLogger(__name__)

_PIECE_CHARACTERS = 2**22
_PARQUET_ROWS = 64

Input = tuple[str, Any]  # The id to report, and what the ranker reads.


def read_inputs(sources: Sequence[str], modality: str, input_column: str | None = None) -> Iterator[Input]:
    """The inputs in images, folders, tables and text files, or on standard input for "-"."""
    for source in sources:  # before the first is scored, so that a typing mistake does not wait for hours
        if source != "-" and not os.path.exists(source) and not (modality == "image" and is_image(source)):
            hint = " To score a text itself, pass it with --text." if modality == "text" else ""
            raise FileNotFoundError(f"There is no file or folder {source}.{hint}")
        if modality == "text" and (os.path.isdir(source) or is_image(source)):
            raise ValueError(f"This ranker reads text, and cannot score {source}. Give a table or a text file.")
    return (item for source in sources for item in _read_source(source, modality, input_column))


def _read_source(source: str, modality: str, input_column: str | None) -> Iterator[Input]:
    path, suffix = Path(source), Path(source).suffix.lower()
    if source == "-":
        yield from _read_lines(sys.stdin, "stdin", modality, "")
    elif path.is_dir():
        yield from _read_folder(source)
    elif suffix == ".parquet":
        yield from _read_parquet(path, modality, input_column)
    elif suffix in TABLE_SUFFIXES:
        for frame in _table_pieces(path, [input_column] if input_column else [*IMAGE_NAMES, *TEXT_NAMES]):
            cells = frame[_choose_column(list(frame), path, modality, input_column)].tolist()
            yield from _name_cells(cells, frame.get("id"), frame.index, path, modality)
    elif suffix == ".txt" or modality == "text":
        with _open_text(path, errors="strict") as file:
            yield from _read_lines(file, source, modality, os.path.dirname(source))
    else:
        yield source, source


def _read_folder(folder: str) -> Iterator[Input]:
    names = list_files(folder)
    others = [name for name in names if not is_image(name)]
    if len(others) == len(names):
        raise FileNotFoundError(f"There are no images in {folder}.")
    if others:
        logger.warning("Passed over %d file(s) in %s that are not images: %s", len(others), folder, some_of(others))
    return ((path := os.path.join(folder, name), path) for name in names if is_image(name))


def _open_text(path: Path, errors: str) -> TextIO:
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_wide else "utf-8-sig", errors=errors)


def _read_lines(lines: Iterable[str], name: str, modality: str, base: str) -> Iterator[Input]:
    try:
        for number, line in enumerate(lines, start=1):
            if line := line.strip():
                yield (f"{name}:{number}", line) if modality == "text" else (line, os.path.join(base, line))
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _choose_column(columns: list[str], path: Path, modality: str, wanted: str | None) -> str:
    keys = {column_key(name) for name in ([wanted] if wanted else IMAGE_NAMES if modality == "image" else TEXT_NAMES)}
    found = [column for column in columns if column_key(column) in keys]
    if len(found) != 1:
        raise ValueError(f"Name the column of {modality}s with --input_column: {path} has {some_of(columns, 30)}.")
    return found[0]


def _name_cells(cells: list[Any], ids: Any, lines: Iterable[int], path: Path, modality: str) -> Iterator[Input]:
    """Rows are named by their `id` cell, else by the image's path as it is written, else by their line."""
    written, items = [None] * len(cells), cells
    if modality == "image" and all(isinstance(cell, str | None) for cell in cells):
        written, items = cells, locate_images([cell or "" for cell in cells], path.parent, path.name)
    for own, image, line, item in zip(written if ids is None else ids, written, lines, items, strict=True):
        yield next((str(name) for name in (own, image) if name not in (None, "")), f"{path}:{line}"), item


def _read_parquet(path: Path, modality: str, input_column: str | None) -> Iterator[Input]:
    columns = parquet_schema(path).names
    column, first = _choose_column(columns, path, modality, input_column), 1
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(_PARQUET_ROWS, columns=[name for name in columns if name in (column, "id")]):
            cells = batch.to_pydict()
            yield from _name_cells(cells[column], cells.get("id"), range(first, first + len(batch)), path, modality)
            first += len(batch)


def _table_pieces(path: Path, expected: Sequence[str]) -> Iterator[pd.DataFrame]:
    """`read_table` on a large file: each piece is cut between two rows and gets a copy of the header."""
    if path.stat().st_size <= _PIECE_CHARACTERS or path.suffix.lower() == ".json":
        yield read_table(path, expected=expected)
        return
    header: list[str] = []
    lines_before = 0
    with _open_text(path, errors="surrogateescape") as file, tempfile.TemporaryDirectory() as folder:
        piece = Path(folder, path.name)
        while lines := _whole_rows(file, has_quoting=path.suffix.lower() not in (".jsonl", ".ndjson")):
            if not any(line.strip(' \t\n,;|"') for line in lines):
                lines_before += len(lines)
                continue
            piece.write_text("".join(header + lines), encoding="utf-8", errors="surrogateescape")
            offset = lines_before - len(header)
            try:
                frame = read_table(piece, expected=expected)
            except ValueError as error:
                raise ValueError(_shift_lines(str(error).replace(str(piece), str(path)), offset)) from None
            if not lines_before:
                header = lines[: frame.index[0] - 1]
            yield frame.set_axis(frame.index + offset)
            lines_before += len(lines)


def _shift_lines(message: str, offset: int) -> str:
    return re.sub(r"\bline (\d+)", lambda found: f"line {int(found[1]) + offset}", message)


def _whole_rows(file: TextIO, has_quoting: bool) -> list[str]:
    lines = file.readlines(_PIECE_CHARACTERS)
    quotes, room = sum(line.count('"') for line in lines), _PIECE_CHARACTERS
    # An odd count means that a quoted cell is still open, or, if it never closes, that a quote was just a character.
    while has_quoting and quotes % 2 and room > 0 and (line := file.readline()):
        lines.append(line)
        quotes, room = quotes + line.count('"'), room - len(line)
    return lines


def write_predictions(file: TextIO, predictions: Iterable[Mapping[str, Any]], kind: str, header: list[str]) -> None:
    """Write "jsonl", or "csv" under the `header` that `csv_header` gives."""
    if kind == "jsonl":
        file.writelines(json.dumps(prediction, ensure_ascii=False) + "\n" for prediction in predictions)
    else:
        write_csv(file, header, ([*map(_flatten(prediction).get, header)] for prediction in predictions))


def csv_header(modality: str, num_cuts: int) -> list[str]:
    per_cut = [f"{prefix}_{cut}" for prefix in ("flag", "cut") for cut in range(num_cuts)]
    return ["id", *(["text"] if modality == "text" else []), "grade", "grade_label", *per_cut, "certified", "error"]


def _flatten(prediction: Mapping[str, Any]) -> dict[str, Any]:
    flags = {f"flag_{cut}": flag for cut, flag in enumerate(prediction["flags"] or ())}
    return {**prediction, **flags, **{f"cut_{cut}": score for cut, score in enumerate(prediction["scores"] or ())}}
