"""Find what a person has changed in one copy of a sheet, and what they had before them when they did.

A row's mark proves what it held when the command wrote it. Beyond that, a file is compared with what was last read
under its name. A name proves less, since a backup or a second person's copy may have taken it. No file's time matters.
"""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from ..rows import some_of
from .history import LABEL, Cell, History
from .journal import Event
from .recognise import RowFinder
from .sheets import Copy, SheetRow


class Edit(NamedTuple):
    """A cell that a copy has changed from `before` to `value`.

    Attributes:
        is_proven: The command itself wrote `before` into this row, so the person has seen it.
    """

    copy: Copy
    row: SheetRow
    cell: Cell
    before: str
    value: str
    is_proven: bool

    @property
    def place(self) -> str:
        return f"{self.copy.path}, line {self.row.line}"


class CopyReading:
    """The cells of a copy, compared with what is known of it. `sheet_name` is the file that the command writes."""

    def __init__(self, copy: Copy, finder: RowFinder, history: History, sheet_name: str) -> None:
        self._copy = copy
        self._history = history
        self._sheet_name = sheet_name
        self._is_the_sheet = copy.name == sheet_name
        self._values: dict[Cell, str] = {}
        self._rows: dict[Cell, SheetRow] = {}
        for row in copy.rows:
            for cell, value in finder.cells_of(row, copy).items():
                self._take_in(row, cell, value)
        self._changed = [cell for cell, value in self._values.items() if value != self._as_last_read(cell)]

    def events(self) -> list[Event]:
        """They note what the file holds now, for the next comparison."""
        return [
            {
                "event": "read",
                "file": self._copy.name,
                "row": cell.entry.key,
                "mark": cell.mark,
                "column": cell.column,
                "value": self._values[cell],
            }
            for cell in self._changed
        ]

    def edits(self, *, is_users_own: bool = False) -> list[Edit]:
        """The changes that are news. It warns of labels that are kept although this copy says otherwise.

        `is_users_own` says that the user has named this table, so that it is no other person's.
        """
        is_older = self._may_be_older_than_its_namesake(is_users_own)
        edits = []
        outdated = self._lacking_from_its_original()
        for cell in self._changed:
            if self._is_unseen_in_shared_sheet(cell):
                outdated.append(cell)
                continue
            value = self._values[cell]
            written = self._as_written(cell)
            has_own_past = self._copy.name in cell.readings.latest and not is_older
            if has_own_past:
                before = self._as_last_read(cell)
            elif (is_older and self._is_taken_back(cell)) or self._was_said_before(cell):
                outdated.append(cell)
                continue
            else:
                before = written
            edits.append(Edit(self._copy, self._rows[cell], cell, before, value, is_proven=before == written))
        self._warn_of_kept_labels(outdated)
        return edits

    def _take_in(self, row: SheetRow, cell: Cell, value: str) -> None:
        """Of a row that is listed twice, the changed one counts."""
        if cell in self._values:
            changed = {self._values[cell], value} - {self._as_written(cell)}
            if len(changed - {""}) > 1:
                raise ValueError(
                    f"{self._copy.path} lists {row.id!r} twice, with different {cell.column or 'labels'}. Keep one of "
                    "them."
                )
            if value != max(changed, default=value):
                return
        self._values[cell] = value
        self._rows[cell] = row

    def _as_written(self, cell: Cell) -> str:
        revision = self._history.revisions.get(cell.mark)
        if revision:
            return revision.typed.get(cell.column, "")
        if self._is_the_sheet and not cell.mark:
            return cell.entry.written.get(cell.column, "")
        return ""

    def _as_last_read(self, cell: Cell) -> str:
        return cell.readings.latest.get(self._copy.name, self._as_written(cell))

    def _was_typed_under_this_name(self, cell: Cell) -> bool:
        """Whether the cell's last value is known only by the name of its file."""
        vouched_for = self._as_written(cell) if cell.mark else ""
        return self._as_last_read(cell) != vouched_for

    def _is_taken_back(self, cell: Cell) -> bool:
        """Whether the cell is again as it was before anyone typed in it. An erasure looks so, and so does a backup."""
        untouched = self._as_written(cell) if cell.mark else ""
        return self._was_typed_under_this_name(cell) and self._values[cell] == untouched

    def _is_unseen_in_shared_sheet(self, cell: Cell) -> bool:
        """Anyone may have saved the sheet, so a label goes from it only if the row's code shows that it was there."""
        return self._is_the_sheet and bool(cell.mark) and cell.column is LABEL and self._is_taken_back(cell)

    def _may_be_older_than_its_namesake(self, is_users_own: bool) -> bool:
        """Whether a backup or a second person's copy may have been saved over the file that was read before."""
        changed = [cell for cell in self._changed if cell.column is LABEL]
        lacking = [cell for cell in changed if self._is_taken_back(cell)]
        brings_labels = any(not self._as_last_read(cell) for cell in changed)
        # Without this, nobody could erase a slip in a workbook of their own, whose codes are never renewed.
        if not lacking or (len(lacking) == 1 and not brings_labels):
            return False
        has_codes = any(cell.mark for cell in lacking)
        if has_codes and not is_users_own:
            return True
        # A table without codes has no other way to erase. Someone who erases keeps some of their work.
        earlier = [cell for cell in self._values if cell.column is LABEL and self._was_typed_under_this_name(cell)]
        if brings_labels:
            return len(lacking) > len(earlier) / 2
        return len(lacking) == len(earlier)

    def _was_said_before(self, cell: Cell) -> bool:
        """Whether the cell only repeats a copy that was read earlier, from which this one may have been saved."""
        if self._is_the_sheet and not cell.mark:
            return False
        return self._values[cell] in cell.readings.ever

    def _lacking_from_its_original(self) -> list[Cell]:
        """For a new file that was saved from another copy: the labels that it has left out."""
        originals: set[str] = set()
        for cell in self._changed:
            latest = cell.readings.latest
            if cell.mark and self._copy.name not in latest:
                originals.update(name for name, value in latest.items() if value == self._values[cell])
        if not originals:
            return []
        lacking = []
        for cell, value in self._values.items():
            latest = cell.readings.latest
            if not value and self._copy.name not in latest and any(latest.get(name) for name in originals):
                lacking.append(cell)
        return lacking

    def _warn_of_kept_labels(self, outdated: Iterable[Cell]) -> None:
        labels = [cell for cell in outdated if cell.column is LABEL]
        kept = [repr(cell.entry.key.id) for cell in labels if cell.stored != self._values[cell]]
        if kept:
            warnings.warn(
                f"{self._copy.path} was taken for a backup or another person's copy, so what was typed elsewhere for "
                f"{len(kept):,} of its rows was kept: {some_of(kept)}. To change or erase that, open "
                f"{self._sheet_name} anew.",
                stacklevel=2,
            )
