"""Read a spreadsheet's rows, through calamine."""

import re
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .labels import column_key
from .splits import split_named

# calamine holds every cell up to the furthest one that is used, at about 32 bytes each.
MAX_CELLS = 20_000_000
_HEADER_ROWS = 20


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
    """An Excel sheet states its extent at its start, before calamine would run out of memory on it."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(name) as file:
                corner = re.search(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"', file.read(4096))
            width = sum((letter - 64) * 26**place for place, letter in enumerate(corner[1][::-1])) if corner else 0
            if corner and width * int(corner[2]) > MAX_CELLS:
                raise ValueError(
                    f"{path} has a cell as far out as {corner[1].decode()}{int(corner[2])}, and the limit is "
                    f"{MAX_CELLS:,} cells. Delete any stray cells beyond the table, or save it as CSV."
                )
