"""Bring a split list of an earlier format up to date."""

from .spreadsheet import as_text


def migrate_listed_row(row: dict[str, str]) -> dict[str, str]:
    """Format 1 put no apostrophe before the texts that a spreadsheet would evaluate."""
    if row["format_version"] == "1":
        return {name: as_text(cell) for name, cell in row.items()}
    return row
