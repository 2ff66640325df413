"""Read a spreadsheet's rows, through calamine."""

import re
import warnings
import zipfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..labels import column_key
from ..splits import split_named
from .delimited import count_known

# calamine holds every cell up to the furthest one that is used, at about 32 bytes each.
MAX_CELLS = 10_000_000
_HEADER_ROWS = 20
_MAX_XML_BYTES = 400 * 2**20
_BLOCK_BYTES = 2**24
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>/]*>')


def read_sheets(path: Path, expected: Collection[str]) -> list[list[Any]]:
    """The rows of the visible sheets that hold data, under one header. `expected` column names tell data from notes."""
    sheets = _visible_sheets(path)
    if len(sheets) < 2:
        return next(iter(sheets.values()), [])

    tables = {}  # each from its header on
    for name, rows in sheets.items():
        top = _header_of(rows, expected)
        if top is not None:
            tables[name] = rows[top:]
    headers = {tuple(column_key(str(cell)) for cell in rows[0]) for rows in tables.values()}
    are_splits = len(tables) > 1 and any(map(split_named, tables))
    if len(headers) != 1 or are_splits:
        raise ValueError(
            f"{path} has the sheets {', '.join(tables or sheets)}, which are not parts of one table with one header. "
            "Save the one to read as a file of its own, or each split as a file that is named after it."
        )
    notes = [name for name in sheets if name not in tables]
    if notes:
        warnings.warn(f"{path}: passed over the sheets {', '.join(notes)}, which have no known column.", stacklevel=5)
    first, *others = tables
    return sheets[first] + [row for name in others for row in tables[name][1:]]


def _visible_sheets(path: Path) -> dict[str, list[list[Any]]]:
    try:
        from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
    except ImportError:
        raise ValueError(
            f"{path} is a spreadsheet, which needs `pip install python-calamine`. Or save it as CSV."
        ) from None
    _refuse_far_cells(path)
    try:
        book = CalamineWorkbook.from_path(path)
        visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        return {sheet.name: _rows_of(sheet) for sheet in map(book.get_sheet_by_name, visible) if sheet.height}
    except CalamineError as error:
        raise ValueError(f"{path} is not a whole spreadsheet ({error}). Save it again.") from error


def _rows_of(sheet: Any) -> list[list[Any]]:
    """A cell that is merged down a column, as over a patient's rows, applies to each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


def _header_of(rows: list[list[Any]], expected: Collection[str]) -> int | None:
    known = [count_known(map(str, row), expected) for row in rows[:_HEADER_ROWS]]
    return known.index(max(known)) if any(known) else None


def _refuse_far_cells(path: Path) -> None:
    """Find a sheet's extent in its XML, before calamine would run out of memory on it. The stated one may be wrong."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        xml_bytes = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        if xml_bytes > _MAX_XML_BYTES:
            raise ValueError(f"{path} holds over {_MAX_XML_BYTES // 2**20} MB of cells. Save it as CSV or Parquet.")
        sheets = [name for name in archive.namelist() if name.startswith("xl/worksheets/")]
        for name in sheets:
            with archive.open(name) as file:
                column, row = _extent_of(file)
            if row * _column_number(column) > MAX_CELLS:
                raise ValueError(
                    f"{path} has cells as far out as {column}{row}, and the limit is {MAX_CELLS:,} cells. Delete any "
                    "stray cells beyond the table, or save it as CSV."
                )


def _extent_of(sheet_xml: IO[bytes]) -> tuple[str, int]:
    """The letters of the last column that has a filled cell, and the number of the last row."""
    columns: set[bytes] = set()
    last_row = 0
    for block in iter(partial(sheet_xml.read, _BLOCK_BYTES), b""):
        cells = _FILLED_CELL.findall(block)
        if cells:
            columns.update(letters for letters, _ in cells)
            _, row = cells[-1]
            last_row = max(last_row, int(row))
    last_column = max((letters.decode() for letters in columns), key=_column_number, default="")
    return last_column, last_row


def _column_number(letters: str) -> int:
    """A is 1, and AA is 27."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number
