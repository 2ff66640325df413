"""to_label.csv: the rows to label, with whatever a person has typed. docs/formats.md has the format."""

import json
from pathlib import Path
from typing import Any

from .files import SHEET_SUFFIXES
from .labels import column_key
from .spreadsheet import from_text, write_csv

SHEET_FILE, STATE_FILE = "to_label.csv", "selection.json"
CHOSEN_FROM_FILE = "_chosen_from.npz"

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
    return path if (path := Path(source).expanduser()).is_dir() else path.parent


def refuse_labels_from_the_top(source: str) -> None:
    """The rows that certified a ranker are its highest scores, and would mislead any other command."""
    state = (folder := folder_of_sheet(source)) / STATE_FILE
    is_sheet = Path(source).stem == Path(SHEET_FILE).stem or folder == Path(source).expanduser()
    if is_sheet and state.is_file() and json.loads(state.read_bytes()).get("rates"):
        raise ValueError(
            f"{source} holds the highest scores of a pool, which are no random sample. Only `hf-cbamr select` can use "
            "these labels."
        )
