"""Find what a person has changed in the copies of a sheet.

Each cell is compared with what that very copy held before. So an old copy undoes nothing, and no file's time matters.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...modalities.texts import fold
from ..labels import parse_number
from ..rows import some_of
from .history import LABEL, Cell, Entry, History, RowKey, Typed, asked_event, typed_event
from .journal import Event
from .sheets import Copy, Sheet, SheetRow, digest_of_inputs, header_key, is_same_input

SHOWN_PREFIX = "shown"  # Starts the content of a row that came without a code, and is known only by what it shows.


class _Edit(NamedTuple):
    """A cell that a copy has changed."""

    copy: Copy
    cell: Cell
    before: str
    value: str


class Merge:
    """Works out the events that bring some copies into a store. It changes nothing itself."""

    def __init__(self, history: History, sheet: Sheet, keys: Mapping[str, RowKey] | None = None) -> None:
        self.history = history
        self.sheet = sheet
        self.keys = keys or {}
        self._adopted: dict[RowKey, Entry] = {}
        self._columns: list[str] = []

    def events_of(self, copies: Sequence[Copy], *, were_read: bool = False) -> list[Event]:
        """With `were_read`, the store has the copies' labels already, and only notes what they hold."""
        readings = []
        proposals: dict[tuple[RowKey, str | None], list[_Edit]] = {}
        for copy in copies:
            values = self._values_in(copy)
            edits = self._edits_in(copy, values)
            readings += [_read_event(edit) for edit in edits]
            for edit in self._without_parallel_blanks(copy, values, edits):
                is_known = were_read and edit.cell.column is LABEL
                if not is_known and not self._is_old_news(edit):
                    row = self._entry(edit.cell.key).current.key
                    proposals.setdefault((row, edit.cell.column), []).append(edit)
        events = [asked_event(entry.key, entry.drawn, entry.shown) for entry in self._adopted.values()]
        events += [{"event": "column", "name": name} for name in self._columns]
        return events + readings + self._changes(proposals)

    def _values_in(self, copy: Copy) -> dict[Cell, str]:
        values: dict[Cell, str] = {}
        for row in copy.rows:
            entry = self._entry_of(row, copy)
            if entry is None:
                continue
            for column, value in self._typed_in(row, entry).items():
                cell = Cell(entry.key, row.code.mark if row.code else "", column)
                # Of a row that is listed twice, the changed one counts.
                changed = {values.get(cell, value), value} - {self._as_written(cell, copy)}
                if len(changed - {""}) > 1:
                    raise ValueError(
                        f"{copy.path} lists {row.id!r} twice, with different {column or 'labels'}. Keep one of them."
                    )
                values[cell] = max(changed, default=value)
        return values

    def _edits_in(self, copy: Copy, values: dict[Cell, str]) -> list[_Edit]:
        edits = []
        for cell, value in values.items():
            before = self.history.readings.get(cell, {}).get(copy.name, self._as_written(cell, copy))
            if value != before:
                edits.append(_Edit(copy, cell, before, value))
        return edits

    def _as_written(self, cell: Cell, copy: Copy) -> str:
        if cell.mark in self.history.revisions:
            return self.history.revisions[cell.mark][1].get(cell.column, "")
        if not cell.mark and copy.name == self.sheet.name:
            return self._entry(cell.key).written.get(cell.column, "")
        return ""

    def _was_typed_in(self, cell: Cell, copy: Copy) -> bool:
        """Whether a file of this name has brought the cell's value, which its mark therefore does not vouch for."""
        unmarked = "" if cell.mark else self._as_written(cell, copy)
        return bool(self.history.readings.get(cell, {}).get(copy.name, unmarked))

    def _without_parallel_blanks(self, copy: Copy, values: dict[Cell, str], edits: list[_Edit]) -> list[_Edit]:
        """The edits, less the empty cells of a second person's copy that was saved over the first one's."""
        earlier = [value for cell, value in values.items() if cell.column is LABEL and self._was_typed_in(cell, copy)]
        brings_labels = any(edit.cell.column is LABEL and not edit.before for edit in edits)
        # Someone who erases goes on from their own work, and so keeps some of it.
        if not earlier or any(earlier) or (len(earlier) == 1 and not brings_labels):
            return edits
        warnings.warn(
            f"{copy.path} lacks all {len(earlier):,} labels that were typed into it before. It was taken for another "
            f"person's copy, and they were kept. To erase them, open {self.sheet.name} anew.",
            stacklevel=2,
        )
        return [edit for edit in edits if edit.value or not self._was_typed_in(edit.cell, copy)]

    def _typed_in(self, row: SheetRow, entry: Entry) -> Typed:
        typed: Typed = {LABEL: row.label}
        filled = {header_key(name): name for shown in [*entry.shown_before, entry.shown] for name in shown}
        for name, value in row.cells.items():
            own = filled.get(header_key(name))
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

    def _entry(self, key: RowKey) -> Entry:
        return self.history.entries.get(key) or self._adopted[key]

    def _entry_of(self, row: SheetRow, copy: Copy) -> Entry | None:
        """The row that the labeller had before them. One that the store does not know is adopted."""
        if row.code and row.code.mark in self.history.revisions:
            entry = self.history.revisions[row.code.mark][0]
            self._refuse_mixed_row(row, entry, copy)
            return entry
        if row.code:
            self._refuse_mixed_foreign_row(row, copy)
            return self._adopt(RowKey(row.id, row.code.content), row)
        content = row.cells.get(self.sheet.content_column or "", "")
        if content:
            return self._adopt(RowKey(row.id, content), row)
        if row.id in self.keys:
            return self._adopt(self.keys[row.id], row)
        if not row.id and not row.inputs:
            if row.label or any(row.cells.values()):
                raise ValueError(f"{copy.path}, line {row.line} has no id. Restore it, or take the row out.")
            return None
        return self._entry_by_id(row, copy)

    def _entry_by_id(self, row: SheetRow, copy: Copy) -> Entry:
        namesakes = self.history.by_id.get(row.id, [])
        if row.inputs:
            namesakes = [entry for entry in namesakes if self._shows(row, entry)]
        if not row.inputs and row.label and len({entry.current for entry in namesakes}) > 1:
            raise ValueError(
                f"{copy.path}, line {row.line}: several inputs have the id {row.id!r}. Type this label into a row of "
                f"{self.sheet.name} that has all of its columns."
            )
        if namesakes:
            return namesakes[-1]
        content = SHOWN_PREFIX + digest_of_inputs(row.inputs) if row.inputs else ""
        return self._adopt(RowKey(row.id, content), row)

    def _adopt(self, key: RowKey, row: SheetRow) -> Entry:
        if key not in self.history.entries and key not in self._adopted:
            drawn = row.code.drawn if row.code else self.sheet.drawn
            own = {name: value for name, value in row.cells.items() if name in self.sheet.own_columns}
            self._adopted[key] = Entry(key, drawn, row.inputs | own)
        return self._entry(key)

    def _shows(self, row: SheetRow, entry: Entry) -> bool | None:
        """Whether the row shows the entry's input. None if they have no filled column of inputs in common."""
        cells = {header_key(name): value for name, value in row.cells.items() if value}
        verdicts = []
        for shown in [entry.shown, *entry.shown_before]:
            inputs = {header_key(name): value for name, value in self.sheet.inputs_among(shown).items()}
            if inputs.keys() & cells.keys():
                verdicts.append(all(is_same_input(inputs[name], cells[name]) for name in inputs.keys() & cells.keys()))
        return any(verdicts) if verdicts else None

    def _refuse_mixed_row(self, row: SheetRow, entry: Entry, copy: Copy) -> None:
        """A label goes with the input that its row shows, so a wrong id matters only where it is all there is."""
        shows_input = self._shows(row, entry)
        if shows_input is False:
            raise _mixed_row_error(row, copy, f"its input is not that of {entry.key.id!r}")
        if shows_input is None and entry not in self.history.by_id.get(row.id, []):
            raise _mixed_row_error(row, copy, f"its id is {row.id!r}, and was {entry.key.id!r}")

    def _refuse_mixed_foreign_row(self, row: SheetRow, copy: Copy) -> None:
        assert row.code
        entry = self.history.entries.get(RowKey(row.id, row.code.content))
        if entry and self._shows(row, entry) is False:
            raise _mixed_row_error(row, copy, f"its input is not that of {row.id!r}")

    def _is_old_news(self, edit: _Edit) -> bool:
        """Whether a new file only repeats what the file that it was saved from has said."""
        readings = self.history.readings.get(edit.cell, {})
        return bool(edit.cell.mark) and edit.copy.name not in readings and edit.value in readings.values()

    def _changes(self, proposals: dict[tuple[RowKey, str | None], list[_Edit]]) -> list[Event]:
        events = []
        overruled = []
        for (key, column), edits in proposals.items():
            current = self._entry(key).typed.get(column, "")
            filled = [edit for edit in edits if edit.value]
            if len({fold(edit.value) for edit in filled}) > 1:
                said = " and ".join(f"{edit.value!r} in {edit.copy.path}" for edit in filled)
                raise ValueError(f"The {column or 'label'} of {key.id!r} was changed to {said}. Make them agree.")
            is_informed = any(edit.before == current for edit in filled or edits)
            value = filled[0].value if filled else ""
            # Whoever erased an older value has not seen the present one.
            if value == current or not (value or is_informed):
                continue
            if current and not is_informed and fold(value) != fold(current):
                overruled.append(f"{key.id!r} from {current!r} to {value!r}")
            events.append(typed_event(key, column, value))
        if overruled:
            warnings.warn(
                f"A copy of {self.sheet.name} has replaced what was typed elsewhere: {some_of(overruled)}.",
                stacklevel=2,
            )
        return events


def _is_edited(entry: Entry, column: str, value: str) -> bool:
    """Whether a person has typed over a cell that the command had filled, such as a wrong subject."""
    for shown in [entry.shown, *entry.shown_before]:
        written = str(shown.get(column, ""))
        if written == value or is_same_input(written, value):
            return False
        if parse_number(value) is not None and parse_number(value) == parse_number(written):
            return False
    return True


def _read_event(edit: _Edit) -> Event:
    key, mark, column = edit.cell
    return {"event": "read", "file": edit.copy.name, "row": key, "mark": mark, "column": column, "value": edit.value}


def _mixed_row_error(row: SheetRow, copy: Copy, problem: str) -> ValueError:
    return ValueError(
        f"{copy.path}, line {row.line}: {problem}. Was a cell edited, or were only some columns sorted? Undo that, or "
        "delete the rows that it has mixed up: the labels that earlier runs have read are kept. Nothing was changed."
    )
