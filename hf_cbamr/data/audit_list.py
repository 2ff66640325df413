"""audit.csv: every row with its suspicion, and what a person has typed beside it. docs/formats.md has the format."""

from pathlib import Path
from typing import Any

from .readers.tables import read_table
from .spreadsheet import from_text, write_csv

FORMAT_VERSION = 1
_HEADER = ["id", "label", "suggested", "issue", "suspicion", "corrected", "format_version", "content"]


def read_typed_cells(path: Path, encoding: str | None) -> list[dict[str, str]]:
    """The rows of an earlier list in which a person has typed, in `corrected` or in a column of their own."""
    if not path.is_file():
        return []
    table = read_table(path, expected=_HEADER, encoding=encoding).rename(
        columns=lambda name: low if (low := name.lower()) in _HEADER else name
    )
    if not {"id", "corrected"} <= set(table):
        raise ValueError(
            f"{path} is not an audit's list, so what it holds cannot be kept. Move it, or choose another folder."
        )
    own = [name for name in table if name == "corrected" or name not in _HEADER]
    rows = table.reindex(columns=["id", "content", *own], fill_value="").map(from_text).to_dict("records")
    return [row for row in rows if any(row[name] for name in own)]


def write_audit_list(path: Path, listed: dict[str, dict[str, Any]], typed: list[dict[str, str]]) -> None:
    """What was typed stays with its row. If that row is gone, or was typed in twice, it is listed at the end."""
    rows, unmatched = {name: {"id": name, **cells} for name, cells in listed.items()}, []
    by_content = {row["content"]: row for row in rows.values()}
    for row in typed:
        named = rows.get(row["id"])
        found = named if named and row["content"] in ("", named["content"]) else by_content.get(row["content"])
        if found and "corrected" not in found:
            found |= {name: cell for name, cell in row.items() if name not in ("id", "content")}
        else:
            unmatched.append(row)
    header = list(dict.fromkeys([*_HEADER, *(typed[0] if typed else ())]))
    cells = ([*map((row | {"format_version": FORMAT_VERSION}).get, header)] for row in [*rows.values(), *unmatched])
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        write_csv(file, header, cells)
