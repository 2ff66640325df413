"""A monitor's checks: have the inputs changed, and do audited labels show a broken budget?"""

import numpy as np

from ..data.labels import fold
from ..data.rows import some_of
from ..evidence.guarantee import percent
from ..inference.input_statistics import NAMES
from ..inference.ranker import Ranker
from ..metrics.actions import highest_per_subject
from ..metrics.calibration import Calibration
from ..metrics.drift import LEAST_ROWS
from .audited_rates import AuditedRow, count_promises, run_tests
from .state import MonitorRun, State
from .traffic import Arrival, Observed

# The budget's level holds over all runs. The comparison of inputs is made anew each time, so it gets a lower one.
BUDGET_LEVEL, DRIFT_LEVEL = 0.05, 0.01
_MOST_UNREADABLE_SHARE = 0.05


def count_arrivals(state: State, run: MonitorRun, arrived: list[Observed]) -> None:
    """Add the new inputs' actions to their hours, and name those that are unreadable."""
    for one in arrived:
        counts = state.hours.setdefault(one.hour, {})
        for name in ("inputs", one.action, *["unreadable"] * (one.scores is None)):
            counts[name] = counts.get(name, 0) + 1
    if unreadable := [one.arrival.row.id for one in arrived if one.scores is None]:
        findings = run["alarms"] if len(unreadable) > _MOST_UNREADABLE_SHARE * len(arrived) else run["notes"]
        findings.append(f"{len(unreadable):,} inputs are unreadable, and were not counted: {some_of(unreadable)}.")


def compare_inputs(state: State, run: MonitorRun, ranker: Ranker, observed: list[Observed]) -> None:
    """Add the new inputs to those that wait, and compare them with the ranker's reference once they are enough."""
    if (reference := ranker.manifest.reference) is None:
        run["notes"].append(f"The ranker has no reference to compare inputs with. Calibrate it on {LEAST_ROWS} rows.")
        return
    if described := [(one.statistics, one.scores) for one in observed if one.statistics is not None]:
        counts = reference.histograms(np.hstack([np.array(part) for part in zip(*described, strict=True)]))
        state.waiting = [np.add(*pair).tolist() for pair in zip(counts, state.waiting, strict=False)] or counts
        run["unusual"] = sum(one.is_unusual for one in observed)
    if (size := sum(state.waiting[0]) if state.waiting else 0) < LEAST_ROWS:
        run["notes"].append(f"Inputs are compared once there are {LEAST_ROWS} new ones; {size} are waiting.")
        return
    names = [*NAMES[ranker.scorer.modality], *(f"the score at cut {cut}" for cut in range(len(ranker.labels) - 1))]
    if changed := [name for name, p in zip(names, reference.p_values(state.waiting), strict=True) if p < DRIFT_LEVEL]:
        run["alarms"].append(
            f"The inputs have changed, in {', '.join(changed)}. Audit some labels, or calibrate again."
        )
    else:
        run["notes"].append(f"No change was found in {size:,} inputs. That does not show that the rate holds.")
    state.waiting = []


def check_budget(
    state: State,
    run: MonitorRun,
    ranker: Ranker,
    calibration: Calibration,
    arrivals: list[Arrival],
    labelled: list[Observed],
) -> float:
    """Test every promise with the newly `labelled` rows and any corrected labels. Returns the alarm's limit."""
    # In the order of their digests: that of a file may follow its labels or its scores.
    labelled = sorted(labelled, key=lambda one: (one.arrival.unit, one.arrival.key))
    groups = [group and fold(group) for one in labelled for group in one.arrival.row.groups[:1] or [None]]
    scores = np.array([one.scores for one in labelled]).reshape(len(labelled), len(ranker.labels) - 1)
    units, ranks = [one.arrival.unit for one in labelled], [one.arrival.rank or 0 for one in labelled]
    if ranker.manifest.decide_per == "subject" and labelled:
        subjects = np.unique(units, return_inverse=True)[1]
        scores = highest_per_subject(scores, subjects, ranker.manifest.reverse)[subjects]
    rows = AuditedRow.of(units, ranks, groups, scores, calibration)
    corrected = {
        one.key: known._replace(rank=one.rank)
        for one in arrivals
        if one.rank is not None and (known := state.labelled.get(one.key)) and known.rank != one.rank
    }
    state.labelled |= corrected | {
        one.arrival.key: row._replace(hour=one.hour) for one, row in zip(labelled, rows, strict=True)
    }
    state.audited += dict.fromkeys(row.unit for row in rows)
    if corrected:
        run["notes"].append(f"{len(corrected):,} audited labels were corrected.")
    again = (state.labelled.values(), state.earlier_tests) if corrected else (rows, state.tests)
    state.tests = run_tests(ranker, calibration, *again)
    if calibration.each == "group" and labelled and not any(groups):
        column = ranker.manifest.group_column
        remedy = f"Give a table with the column {column!r}." if column else "Calibrate it again, to store their column."
        run["notes"].append(f"The rates are certified in each group, but only tested over all rows. {remedy}")

    limit = max(len(state.tests), count_promises(ranker, calibration)) / BUDGET_LEVEL
    over = {name: test for name, test in state.tests.items() if test.evidence >= limit}
    run["alarms"] += [
        f"The {name} is over its budget of {percent(test.rate)}: {test.errors:,} errors in {test.rows:,} audited rows."
        for name, test in over.items()
    ]
    if not over:
        is_audited = any(test.rows for test in state.tests.values())
        run["notes"].append(
            "The audited labels show no rate over its budget." if is_audited else "No labels have been audited."
        )
    return limit
