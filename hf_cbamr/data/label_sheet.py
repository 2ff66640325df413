"""to_label.csv, the sheet of `select`, as the commands that take it for a data set see it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import label_store
from .files import SHEET_SUFFIXES
from .label_store import CODE_COLUMN, STORE_FILE, Draw, LabelStore
from .labels import column_key
from .readers.columns import TEXT_NAMES, Table
from .rows import SELECTION_COLUMN
from .spreadsheet import as_text, from_text, write_csv

if TYPE_CHECKING:
    from pandas import DataFrame

SHEET_FILE = "to_label.csv"
STATE_FILE = "selection.json"
CHOSEN_FROM_FILE = "_chosen_from.npz"
SELECTION_SHEET = label_store.Sheet(
    SHEET_FILE,
    Draw.CHOSEN,
    input_columns=("image", "text_pair", "url", *TEXT_NAMES),
    own_columns=(SELECTION_COLUMN,),
)

Sheet = dict[str, dict[str, Any]]  # Each row's cells, by its id.


def read_sheet(name: Path, encoding: str | None, label_column: str | None = None) -> Sheet:
    """The sheet, which may have been saved again as a workbook. Where files differ, the newest filled cell counts."""
    paths = {name, *(name.with_suffix(suffix) for suffix in (".tsv", *SHEET_SUFFIXES))}
    names = {"id": "id", column_key(label_column or "label"): "label"}
    sheet: Sheet = {}
    for path in sorted(filter(Path.is_file, paths), key=lambda path: path.stat().st_mtime_ns):
        from .readers.tables import read_table  # a monitor without labels needs no pandas

        table = read_table(path, expected=("id", "label"), encoding=encoding).map(from_text)
        table = table.rename(columns=lambda one: names.get(column_key(one), f"{one} " if one == "label" else one))
        if not {"id", "label"} <= set(table):
            raise ValueError(
                f"{path} needs the columns id and {label_column or 'label'}, and has {', '.join(table)}. Correct its "
                "header."
            )
        typed: dict[str, str] = {}
        for row in table.to_dict("records"):
            if row["label"] and typed.setdefault(row["id"], row["label"]) != row["label"]:
                raise ValueError(f"{path} lists {row['id']!r} twice, with different labels. Keep one of the rows.")
            sheet.setdefault(row["id"], {}).update({one: cell for one, cell in row.items() if cell})
    return sheet


def write_sheet(path: Path, sheet: Sheet) -> None:
    header = list(dict.fromkeys(name for row in sheet.values() for name in row))
    # Without the mark, Excel would misread every letter outside ASCII. Other programs trip over it, so it is kept rare.
    is_ascii = all(str(cell).isascii() for row in sheet.values() for cell in (*row, *row.values()))
    with path.open("w", newline="", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace") as file:
        write_csv(file, header, ([*map(row.get, header)] for row in sheet.values()))


def folder_of_sheet(source: str) -> Path:
    path = Path(source).expanduser()
    return path if path.is_dir() else path.parent


def with_stored_labels(table: Table, path: Path, encoding: str | None) -> Table:
    """A table that was read from `path`. A sheet of `select` gets the labels of its store and of its other copies."""
    folder = path.parent
    if SELECTION_SHEET.is_named_by(path):
        has_more = (folder / STORE_FILE).exists() or len(SELECTION_SHEET.copies_in(folder)) > 1
        if has_more:
            table = replace(table, frame=_merged_sheet(folder, encoding), rest=())
    # A row's code says how it was drawn, wherever it has been copied to. In a sheet for training, it only trains.
    if CODE_COLUMN in table.frame and SELECTION_COLUMN not in table.frame:
        is_from_the_top = table.frame[CODE_COLUMN].astype(str).str.startswith(f"{Draw.TOP}-")
        if is_from_the_top.any():
            raise _from_the_top_error(table.name)
    return table


def refuse_labels_from_the_top(source: str) -> None:
    """The rows that certified a ranker are its highest scores, and would mislead any other command."""
    folder = folder_of_sheet(source)
    state = folder / STATE_FILE
    is_sheet = SELECTION_SHEET.is_named_by(Path(source)) or folder == Path(source).expanduser()
    if is_sheet and state.is_file() and json.loads(state.read_bytes()).get("rates"):
        raise _from_the_top_error(source)


def _from_the_top_error(name: str) -> ValueError:
    return ValueError(
        f"{name} holds the highest scores of a pool, which are no random sample. Only `hf-cbamr select` can use these "
        "labels."
    )


def _merged_sheet(folder: Path, encoding: str | None) -> "DataFrame":
    """The cells that the sheet would hold if `select` wrote it now."""
    import pandas as pd

    store = LabelStore(folder, SELECTION_SHEET, encoding, read_only=True)
    store.read_sheets()
    cells = [
        {name: _as_in_file(value) for name, value in row.items()} | {"label": row["label"]} for row in store.view()
    ]
    return pd.DataFrame(cells, index=range(2, len(cells) + 2), dtype=object)


def _as_in_file(value: Any) -> str:
    return "" if value is None else as_text(str(value)).strip()
