"""Decide what the edits in some copies of a sheet change in the store.

A stored value gives way only to someone who has seen it. Anything else that contradicts it stops the command, or is
named in a warning. All edits are checked before any is stored, so a refused file leaves nothing behind.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...modalities.texts import fold
from ..rows import some_of
from .edits import CopyReading, Edit
from .history import LABEL, Entry, History, typed_event
from .journal import Event
from .recognise import RowFinder
from .sheets import Copy

# Takes distinct labels, and raises ValueError unless the command can use them together.
LabelCheck = Callable[[list[str]], object]
_MOST_CONFLICTS_NAMED = 10


class Merge:
    """Works out the events that bring some copies into a store. It changes nothing itself."""

    def __init__(self, history: History, finder: RowFinder, copies: Sequence[Copy]) -> None:
        self._history = history
        self._finder = finder
        self._sheet_name = finder.sheet.name
        self._readings = [CopyReading(copy, finder, history, self._sheet_name) for copy in copies]

    def events(self, check_labels: LabelCheck | None, *, may_overrule: bool = False) -> list[Event]:
        """With `may_overrule`, the user has named the copies as corrections, so they replace what is stored."""
        changes = []
        conflicts = []
        for edits in self._edits_by_cell(is_users_own=may_overrule):
            # An erasure is no opinion on the class, so a typed value comes first.
            filled = [edit for edit in edits if edit.value]
            conflict = self._conflict_among(filled, may_overrule)
            if conflict:
                conflicts.append(conflict)
            else:
                changes.append(max(filled or edits, key=_has_seen_stored_value))
        _refuse_conflicts(conflicts)
        changes = self._without_blind_erasures([edit for edit in changes if edit.value != edit.cell.stored])
        if check_labels:
            self._refuse_unusable_labels(changes, check_labels)
        self._warn_of_unproven(changes)
        return self._events_with(changes)

    def events_without_labels(self) -> list[Event]:
        """For copies whose labels the store has already."""
        edits = [edits[0] for edits in self._edits_by_cell()]
        return self._events_with([edit for edit in edits if edit.cell.column is not LABEL])

    def _events_with(self, changes: list[Edit]) -> list[Event]:
        events = self._finder.adoptions()
        for reading in self._readings:
            events += reading.events()
        return events + [typed_event(edit.cell.entry.current.key, edit.cell.column, edit.value) for edit in changes]

    def _edits_by_cell(self, *, is_users_own: bool = False) -> list[list[Edit]]:
        by_cell: dict[tuple[Entry, str | None], list[Edit]] = defaultdict(list)
        for reading in self._readings:
            for edit in reading.edits(is_users_own=is_users_own):
                by_cell[edit.cell.entry.current, edit.cell.column].append(edit)
        return list(by_cell.values())

    def _conflict_among(self, filled: list[Edit], may_overrule: bool) -> str | None:
        """What to tell the user, if the edits of one cell contradict each other or a value that none has seen."""
        if not filled:
            return None
        first = filled[0]
        cell = first.cell
        subject = f"The {cell.column or 'label'} of {cell.entry.key.id!r}"
        if len({fold(edit.value) for edit in filled}) > 1:
            said = " and ".join(f"{edit.value!r} in {edit.place}" for edit in filled)
            return f"{subject} was changed to {said}. Make them agree."
        is_contradicted = bool(cell.stored) and fold(cell.stored) != fold(first.value)
        if may_overrule or not is_contradicted or any(map(_has_seen_stored_value, filled)):
            return None
        if first.copy.name == self._sheet_name:
            fix = f"Type {cell.stored!r} there, and run this again. If that is wrong, correct it afterwards."
        else:
            fix = f"Type the right one both there and in {self._sheet_name}."
        return f"{subject} is {first.value!r} in {first.place}, but {cell.stored!r} was typed in another copy. {fix}"

    def _without_blind_erasures(self, changes: list[Edit]) -> list[Edit]:
        """Whoever erased an older value has not seen the present one."""
        blind = [edit for edit in changes if not edit.value and not _has_seen_stored_value(edit)]
        if blind:
            kept = [f"{edit.cell.stored!r} for {edit.cell.entry.key.id!r} ({edit.place})" for edit in blind]
            warnings.warn(
                f"Some emptied cells had been corrected in another copy, and the corrections were kept: "
                f"{some_of(kept)}. To erase them, open {self._sheet_name} anew.",
                stacklevel=2,
            )
        return [edit for edit in changes if edit.value or _has_seen_stored_value(edit)]

    def _warn_of_unproven(self, changes: list[Edit]) -> None:
        """Where only a file's name says that its author had seen a label, the user must learn what it was."""
        replaced = defaultdict(list)
        for edit in changes:
            stored = edit.cell.stored
            is_proven = edit.is_proven and _has_seen_stored_value(edit)
            if edit.cell.column is LABEL and stored and fold(stored) != fold(edit.value) and not is_proven:
                replaced[edit.copy.path].append(f"{edit.cell.entry.key.id!r} from {stored!r} to {edit.value!r}")
        for path, said in replaced.items():
            warnings.warn(
                f"{path} has replaced or erased {len(said):,} labels: {some_of(said)}. If it is an old copy, type "
                f"them into {self._sheet_name} again.",
                stacklevel=2,
            )

    def _refuse_unusable_labels(self, changes: list[Edit], check_labels: LabelCheck) -> None:
        edits = {edit.cell.entry.current: edit for edit in changes if edit.cell.column is LABEL}
        new = {edit.value: edit for edit in edits.values() if edit.value}
        if not new:
            return
        accepted = {entry.label for entry in self._history.entries.values() if entry.label and entry not in edits}
        # A stored label that is unusable must not keep the others from being corrected.
        if accepted and _problem_with(accepted, check_labels):
            accepted = set()
        if not _problem_with(accepted.union(new), check_labels):
            return
        for label, edit in new.items():
            accepted.add(label)
            problem = _problem_with(accepted, check_labels)
            if problem:
                raise ValueError(f"{edit.place} ({edit.row.id!r}): {problem} Nothing was changed.")


def _has_seen_stored_value(edit: Edit) -> bool:
    return edit.before == edit.cell.stored


def _refuse_conflicts(conflicts: list[str]) -> None:
    if not conflicts:
        return
    lines = conflicts[:_MOST_CONFLICTS_NAMED]
    if len(conflicts) > len(lines):
        lines.append(f"The copies disagree in {len(conflicts) - len(lines):,} more cells.")
    raise ValueError("\n".join([*lines, "Nothing was changed."]))


def _problem_with(labels: set[str], check_labels: LabelCheck) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            check_labels(sorted(labels))
    except ValueError as error:
        return str(error)
    return None
