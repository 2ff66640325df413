"""Bring a monitor.json, or a log's entry, of an earlier format up to date."""

from typing import Any

from .log_reader import Entry
from .traffic import Arrival, unit_of

# Of a stored row of `labelled`.
_UNIT = 0
_FIELDS_BEFORE_HOUR = 5


def migrate_state(stored: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        stored = _from_format_1(stored)
    if version < 3:
        stored = _from_format_2(stored)
    return stored


def migrate_entry(entry: Entry, decide_per: str) -> Entry:
    if entry.version != 1:
        return entry
    # The monitors that have counted such a line know it by this.
    entry = entry._replace(content=f"{entry.time} {entry.scores}")
    if decide_per == "subject":
        # Format 1 has a line for each subject, whose highest scores are not those of an input.
        return entry._replace(subject=entry.id, statistics=None)
    return entry


def stored_units_of(arrival: Arrival) -> list[str]:
    """The digests that a state may have for the row's subject. Format 1 did not fold the subjects' names."""
    return [arrival.unit, unit_of(arrival.row.subject or "")]


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It kept no labels, so its tests go on from the evidence that they had."""
    return stored | {"labelled": {}, "earlier_tests": stored["tests"]}


def _from_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    """It bet on one subject at a time, so each is a batch of its own, and the evidence stays what it was."""
    units = list(dict.fromkeys(row[_UNIT] for row in stored["labelled"].values()))
    batches = {unit: position - len(units) for position, unit in enumerate(units)}
    labelled = {}
    for key, row in stored["labelled"].items():
        hour = row[_FIELDS_BEFORE_HOUR:] or [""]
        labelled[key] = [*row[:_FIELDS_BEFORE_HOUR], *hour, batches[row[_UNIT]]]
    return stored | {"labelled": labelled, "waiting": {"histograms": stored["waiting"]}, "stretch": {}}
