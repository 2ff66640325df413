"""Bring a monitor.json of an earlier format up to date."""

from typing import Any

# Of a stored row of `labelled`.
_UNIT = 0
_FIELDS_BEFORE_HOUR = 5


def migrate_state(stored: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        stored = _from_format_1(stored)
    if version < 3:
        stored = _from_format_2(stored)
    return stored


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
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
