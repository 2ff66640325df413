"""Find which row of the store each row of a copy is, and which of its cells a person has typed."""

from collections.abc import Mapping

from ..labels import parse_number
from .history import LABEL, Cell, Entry, History, RowKey, Typed, asked_event
from .journal import Event
from .sheets import Code, Copy, Sheet, SheetRow, digest_of_inputs, header_key, is_same_input

SHOWN_PREFIX = "shown"  # Starts the content of a row that came without a code, and is known only by what it shows.


class RowFinder:
    """Rows and columns that the store lacks are adopted: they count at once, and `adoptions` has their events.

    `keys` says which row an id stands for, where a row has no code.
    """

    def __init__(self, history: History, sheet: Sheet, keys: Mapping[str, RowKey] | None = None) -> None:
        self.history = history
        self.sheet = sheet
        self.keys = keys or {}
        self._adopted: dict[RowKey, Entry] = {}
        self._columns: list[str] = []

    def adoptions(self) -> list[Event]:
        rows = [asked_event(entry.key, entry.drawn, entry.shown) for entry in self._adopted.values()]
        columns = [{"event": "column", "name": name} for name in self._columns]
        return rows + columns

    def cells_of(self, row: SheetRow, copy: Copy) -> dict[Cell, str]:
        """The cells of the row that are a person's to fill, with their values."""
        entry = self._entry_of(row, copy)
        if entry is None:
            return {}
        typed = self._typed_in(row, entry)
        if row.code:
            return {Cell(entry, row.code.mark, column): value for column, value in typed.items()}
        return {Cell(entry.current, "", column): value for column, value in typed.items()}

    def _typed_in(self, row: SheetRow, entry: Entry) -> Typed:
        typed: Typed = {LABEL: row.label}
        own_columns = {header_key(name): name for shown in [*entry.shown_before, entry.shown] for name in shown}
        for name, value in row.cells.items():
            own = own_columns.get(header_key(name))
            if own is None:
                typed[self._added_column(name)] = value
            elif isinstance(entry.shown.get(own), str) and not self.sheet.is_input(own):
                typed[own] = value if _is_edited(entry, own, value) else ""
        return typed

    def _added_column(self, name: str) -> str:
        # An imported table may have its labels in another column, and still one of this name.
        column = f"{name} (own)" if header_key(name) == header_key(self.sheet.label_column) else name
        if column not in self.history.added_columns and column not in self._columns:
            self._columns.append(column)
        return column

    def _entry_of(self, row: SheetRow, copy: Copy) -> Entry | None:
        """The row that the labeller had before them, or None for an empty line."""
        if row.code:
            return self._entry_by_code(row, row.code, copy)
        content = row.cells.get(self.sheet.content_column or "", "")
        if content:
            return self._adopt(RowKey(row.id, content), row)
        if row.id in self.keys:
            return self._adopt(self.keys[row.id], row)
        if row.id or row.inputs:
            return self._entry_by_id(row, copy)
        if row.label or any(row.cells.values()):
            raise ValueError(f"{copy.path}, line {row.line} has no id. Restore it, or take the row out.")
        return None

    def _entry_by_code(self, row: SheetRow, code: Code, copy: Copy) -> Entry:
        revision = self.history.revisions.get(code.mark)
        if revision:
            self._refuse_mixed_row(row, revision.entry, copy)
            return revision.entry
        # Another store has written this row.
        key = RowKey(row.id, code.content)
        known = self.history.entries.get(key)
        if known and self._shows(row, known) is False:
            raise _mixed_row_error(row, copy, f"its input is not that of {row.id!r}")
        return self._adopt(key, row)

    def _entry_by_id(self, row: SheetRow, copy: Copy) -> Entry:
        namesakes = self.history.by_id.get(row.id, [])
        if row.inputs:
            namesakes = [entry for entry in namesakes if self._shows(row, entry)]
        elif row.label and len({entry.current for entry in namesakes}) > 1:
            raise ValueError(
                f"{copy.path}, line {row.line}: several inputs have the id {row.id!r}. Type this label into a row of "
                f"{self.sheet.name} that has all of its columns."
            )
        if namesakes:
            return namesakes[-1]
        content = SHOWN_PREFIX + digest_of_inputs(row.inputs) if row.inputs else ""
        return self._adopt(RowKey(row.id, content), row)

    def _adopt(self, key: RowKey, row: SheetRow) -> Entry:
        if key in self.history.entries:
            return self.history.entries[key]
        if key not in self._adopted:
            drawn = row.code.drawn if row.code else self.sheet.drawn
            own = {name: value for name, value in row.cells.items() if name in self.sheet.own_columns}
            self._adopted[key] = Entry(key, drawn, row.inputs | own)
        return self._adopted[key]

    def _shows(self, row: SheetRow, entry: Entry) -> bool | None:
        """Whether the row shows the entry's input. None if they have no filled column of inputs in common."""
        cells = {header_key(name): value for name, value in row.cells.items() if value}
        verdicts = []
        for shown in [entry.shown, *entry.shown_before]:
            inputs = {header_key(name): value for name, value in self.sheet.inputs_among(shown).items()}
            in_both = inputs.keys() & cells.keys()
            if in_both:
                verdicts.append(all(is_same_input(inputs[name], cells[name]) for name in in_both))
        return any(verdicts) if verdicts else None

    def _refuse_mixed_row(self, row: SheetRow, entry: Entry, copy: Copy) -> None:
        """A label goes with the input that its row shows, so a wrong id matters only where it is all there is."""
        shows_input = self._shows(row, entry)
        if shows_input is False:
            raise _mixed_row_error(row, copy, f"its input is not that of {entry.key.id!r}")
        if shows_input is None and entry not in self.history.by_id.get(row.id, []):
            raise _mixed_row_error(row, copy, f"its id is {row.id!r}, and was {entry.key.id!r}")


def _is_edited(entry: Entry, column: str, value: str) -> bool:
    """Whether a person has typed over a cell that the command had filled, such as a wrong subject."""
    number = parse_number(value)
    for shown in [entry.shown, *entry.shown_before]:
        written = str(shown.get(column, ""))
        if is_same_input(written, value):
            return False
        if number is not None and number == parse_number(written):
            return False
    return True


def _mixed_row_error(row: SheetRow, copy: Copy, problem: str) -> ValueError:
    return ValueError(
        f"{copy.path}, line {row.line}: {problem}. Was a cell edited, or were only some columns sorted? Undo that, or "
        "delete the rows that it has mixed up: the labels that earlier runs have read are kept. Nothing was changed."
    )
