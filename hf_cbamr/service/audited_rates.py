"""Test a ranker's promises on audited labels. docs/monitoring.md describes the tests."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..evidence.guarantee import sides_of
from ..inference.ranker import Ranker
from ..metrics.calibration import Calibration, rates_of
from ..metrics.sequential import RateTest


class AuditedRow(NamedTuple):
    """A labelled input with the ranker's decisions. `unit` is a digest of its subject, or else of the row."""

    unit: str
    rank: int
    group: str | None
    flags: list[bool]
    at_most: int
    hour: str = ""

    @classmethod
    def of(
        cls, units: list[str], ranks: list[int], groups: list[str | None], scores: np.ndarray, calibration: Calibration
    ) -> "list[AuditedRow]":
        if not units:
            return []
        low, high = calibration.grade_bounds(scores)
        flags = calibration.flags(scores) | (low[:, None] > np.arange(scores.shape[1]))
        return [cls(*row) for row in zip(units, ranks, groups, flags.tolist(), high.tolist(), strict=True)]


def run_tests(
    ranker: Ranker, calibration: Calibration, rows: Iterable[AuditedRow], earlier: Mapping[str, RateTest]
) -> dict[str, RateTest]:
    """Each promise's test after `rows`, in their order. `earlier` are tests of rows that are no longer at hand."""
    tests, rows = copy.deepcopy(dict(earlier)), list(rows)
    for name, rate, cut, is_miss in _rates(calibration, ranker.manifest.reverse):
        errors: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list), {name: defaultdict(list)})
        for row in (row for row in rows if (row.rank > cut) == is_miss):
            stratum = {"class": ranker.labels[row.rank], "group": row.group, None: None}[calibration.each]
            for title in (name, *([f"{name} in {stratum}"] if stratum is not None else [])):
                errors[title][row.unit].append(row.at_most <= cut if is_miss else row.flags[cut])
        for title, units in errors.items():
            counted = (own[0] if calibration.rate_per == "row" else any(own) for own in units.values())
            tests.setdefault(title, RateTest(rate)).update(counted)
    return tests


def count_promises(ranker: Ranker, calibration: Calibration) -> int:
    """The tests that there can be, among which the level is shared from the start."""
    total = 0
    for _, _, cut, is_miss in _rates(calibration, ranker.manifest.reverse):
        classes = len(ranker.labels) - cut - 1 if is_miss else cut + 1
        total += 1 + {"class": classes, "group": ranker.manifest.num_groups or 0, None: 0}[calibration.each]
    return total


def _rates(calibration: Calibration, reverse: bool) -> Iterator[tuple[str, float, int, bool]]:
    for side, name, cuts in sides_of(calibration, reverse):
        for cut, rate in zip(cuts, rates_of(side).tolist(), strict=True):
            if rate > 0:
                yield f"{name} at cut {cut}", rate, cut, side is not calibration
