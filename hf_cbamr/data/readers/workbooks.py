"""Read a spreadsheet's rows, through calamine."""

import re
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..labels import column_key
from ..splits import split_named

# calamine holds every cell up to the furthest one that is used, at about 32 bytes each.
MAX_CELLS = 10_000_000
_HEADER_ROWS, _MAX_XML_BYTES = 20, 400 * 2**20
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>/]*>')


def read_sheets(path: Path, expected: Collection[str]) -> list[list[Any]]:
    """The rows of the visible sheets that hold data, under one header. `expected` column names tell data from notes."""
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
        sheets = {sheet.name: _rows_of(sheet) for sheet in map(book.get_sheet_by_name, visible) if sheet.height}
    except CalamineError as error:
        raise ValueError(f"{path} is not a whole spreadsheet ({error}). Save it again.") from error
    if len(sheets) < 2:
        return next(iter(sheets.values()), [])

    tops = {name: top for name, rows in sheets.items() if (top := _header_of(rows, expected)) is not None}
    headers = {tuple(map(_key, sheets[name][top])) for name, top in tops.items()}
    if len(headers) != 1 or (len(tops) > 1 and any(map(split_named, tops))):
        raise ValueError(
            f"{path} has the sheets {', '.join(tops or sheets)}, which are not parts of one table with one header. "
            "Save the one to read as a file of its own, or each split as a file that is named after it."
        )
    if notes := [name for name in sheets if name not in tops]:
        warnings.warn(f"{path}: passed over the sheets {', '.join(notes)}, which have no known column.", stacklevel=5)
    first, *others = tops
    return sheets[first] + [row for name in others for row in sheets[name][tops[name] + 1 :]]


def _rows_of(sheet: Any) -> list[list[Any]]:
    """A cell that is merged down a column, as over a patient's rows, applies to each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


def _header_of(rows: list[list[Any]], expected: Collection[str]) -> int | None:
    known = [len(set(map(_key, row)) & set(map(column_key, expected))) for row in rows[:_HEADER_ROWS]]
    return known.index(max(known)) if any(known) else None


def _key(cell: Any) -> str:
    return column_key(str(cell))


def _refuse_far_cells(path: Path) -> None:
    """Find a sheet's extent in its XML, before calamine would run out of memory on it. The stated one may be wrong."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml")) > _MAX_XML_BYTES:
            raise ValueError(f"{path} holds over {_MAX_XML_BYTES // 2**20} MB of cells. Save it as CSV or Parquet.")
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            column, row = b"", 0
            with archive.open(name) as file:
                while block := file.read(2**24):
                    cells = _FILLED_CELL.findall(block)
                    column = max([column, *{letters for letters, _ in cells}], key=lambda one: (len(one), one))
                    row = max([row, *(int(number) for _, number in cells[-1:])])
            if row * sum((letter - 64) * 26**place for place, letter in enumerate(column[::-1])) > MAX_CELLS:
                raise ValueError(
                    f"{path} has cells as far out as {column.decode()}{row}, and the limit is {MAX_CELLS:,} cells. "
                    "Delete any stray cells beyond the table, or save it as CSV."
                )
