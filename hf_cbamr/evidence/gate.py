"""Compare two rankers at their own thresholds, and say whether the challenger may replace the baseline."""

from pathlib import Path

import numpy as np

from ..data.spreadsheet import write_csv
from ..metrics import Calibration
from ..metrics.actions import ACTIONS, actions_of
from ..metrics.calibration import budget_of, cuts_in_use, rates_of
from ..metrics.constraints import split_into_sides
from ..metrics.groups import binomial_bounds
from ..metrics.inputs import check_subjects
from ..metrics.paired import paired_difference
from .results import Gate
from .scored_rows import ScoredRows

CHANGES_FILE = "changed.csv"
_LEVEL = 0.05

# Scored rows, and the thresholds that they are decided by.
Shipped = tuple[ScoredRows, Calibration]


def compare_shipped(challenger: Shipped, baseline: Shipped, group_column: str | None) -> Gate:
    """Both have the same rows in the same order. These must have set neither's thresholds."""
    rows, cuts = challenger[0], np.arange(len(challenger[0].label_names) - 1)
    ours, theirs = (calibration.grades(own.cut_scores) for own, calibration in (challenger, baseline))
    subjects, is_on = check_subjects(rows.subjects, len(ours)), cuts_in_use(challenger[1]) | cuts_in_use(baseline[1])
    is_case = rows.labels[:, None] > cuts
    recall, false_alarms = (
        paired_difference(ours[:, None] > cuts, theirs[:, None] > cuts, side & is_on, subjects)
        for side in (is_case, ~is_case)
    )
    over_budget = _cuts_over_budget(*challenger, group_column)
    is_better = recall.p_value <= _LEVEL and not over_budget
    changes = int(np.sum(ours > theirs)), int(np.sum(ours < theirs))
    return Gate(
        len(ours), recall.cuts, false_alarms.cuts, recall.mean, recall.p_value, *changes, over_budget, is_better
    )


def write_changes(path: Path, challenger: Shipped, baseline: Shipped, reverse: bool) -> None:
    """List the rows whose grade or action differs."""
    rows, decided = challenger[0], []
    for own, calibration in (challenger, baseline):
        low, high = calibration.grade_bounds(own.cut_scores)
        decided += [low, actions_of(calibration, low, high, reverse)]
    names = [rows.label_names, ACTIONS] * 2
    changed = np.flatnonzero((decided[0] != decided[2]) | (decided[1] != decided[3])).tolist()
    lines = (
        [rows.ids[row], rows.label_names[rows.labels[row]], *(n[v[row]] for n, v in zip(names, decided, strict=True))]
        for row in changed
    )
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        write_csv(file, ["id", "label", "grade_label", "action", "baseline_grade_label", "baseline_action"], lines)


def _cuts_over_budget(rows: ScoredRows, calibration: Calibration, group_column: str | None) -> list[int]:
    """The cuts at which the rows speak against any promise, with the level shared among the promises."""
    groups = rows.labels if calibration.each == "class" else rows.groups.get(group_column or "")
    sides = split_into_sides(budget_of(calibration), rows.labels, rows.cut_scores, rows.subjects, groups, rows.repeats)
    low, high = calibration.grade_bounds(rows.cut_scores)
    confidence, over = 1 - 2 * _LEVEL / sum(len(side.constraints) for side in sides), set()
    for side in sides:
        grades = len(rates_of(calibration)) - high if side.is_mirrored else low
        for one in side.constraints:
            errors, trials = (len(set(side.events[own])) for own in (one.rows[grades[one.rows] > one.cut], one.rows))
            if binomial_bounds(errors, trials, confidence).low > one.rate:
                over.add(side.original_cut(one.cut))
    return sorted(over)
