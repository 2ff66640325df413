"""A monitor's two checks: have the inputs changed, and do audited labels show a broken budget?"""

import numpy as np

from ..data.labels import fold
from ..evidence.guarantee import percent
from ..inference.input_statistics import NAMES, measures_of
from ..inference.ranker import Ranker
from ..inference.scorer import Scored
from ..metrics.calibration import Calibration
from ..metrics.drift import LEAST_ROWS
from .audited_rates import AuditedRow, count_promises, run_tests
from .state import MonitorRun, State
from .traffic import Arrival

# The budget's level holds over all runs. The comparison of inputs is made anew each time, so it gets a lower one.
BUDGET_LEVEL, DRIFT_LEVEL = 0.05, 0.01


def compare_inputs(state: State, run: MonitorRun, ranker: Ranker, scored: list[Scored]) -> None:
    """Add the new inputs to those that wait, and compare them with the ranker's reference once they are enough."""
    if (reference := ranker.manifest.reference) is None:
        run["notes"].append(f"The ranker has no reference to compare inputs with. Calibrate it on {LEAST_ROWS} rows.")
        return
    if scored:
        traits, scores = np.array([one.traits for one in scored]), np.array([one.scores for one in scored])
        counts = reference.histograms(measures_of(traits, scores, ranker.scorer.modality))
        state.waiting = [np.add(*pair).tolist() for pair in zip(counts, state.waiting, strict=False)] or counts
        run["unusual"] = int(reference.is_unusual(traits).sum())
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
    labelled: list[tuple[Arrival, Scored]],
) -> float:
    """Test every promise with the newly `labelled` rows and any corrected labels. Returns the alarm's limit."""
    # In the order of their digests: that of a file may follow its labels or its scores.
    labelled = sorted(labelled, key=lambda pair: (pair[0].unit, pair[0].key))
    groups = [group and fold(group) for one, _ in labelled for group in one.row.groups[:1] or [None]]
    scores = np.array([scored.scores for _, scored in labelled]).reshape(len(labelled), len(ranker.labels) - 1)
    rows = AuditedRow.of(
        [one.unit for one, _ in labelled], [one.rank or 0 for one, _ in labelled], groups, scores, calibration
    )
    corrected = {
        one.key: known._replace(rank=one.rank)
        for one in arrivals
        if one.rank is not None and (known := state.labelled.get(one.key)) and known.rank != one.rank
    }
    state.labelled |= corrected | {one.key: row for (one, _), row in zip(labelled, rows, strict=True)}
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
