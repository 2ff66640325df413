"""What a monitor finds in its new inputs, and in its audited labels."""

from collections import Counter

from ..data.rows import some_of
from ..evidence.guarantee import percent
from ..metrics.calibration import Calibration
from ..ranker.ranker import Ranker
from .audited_rates import Audit, count_tests, mistakes_in, run_tests
from .state import MonitorRun, State
from .traffic import Observed

# It holds over all runs and all rates.
BUDGET_LEVEL = 0.05
_MOST_UNREADABLE_SHARE = 0.05


def count_arrivals(state: State, run: MonitorRun, arrived: list[Observed]) -> None:
    """Add the new inputs' actions to their hours, and name those that are unreadable."""
    unreadable = []
    for one in arrived:
        names = ["inputs", one.action]
        if one.scores is None:
            names.append("unreadable")
            unreadable.append(one.arrival.row.id)
        counts = state.hours.setdefault(one.hour, {})
        for name in names:
            counts[name] = counts.get(name, 0) + 1
    state.compared += [one.arrival.key for one in arrived]
    run["rows"] = len(arrived) - len(unreadable)
    if unreadable:
        findings = run["alarms"] if len(unreadable) > _MOST_UNREADABLE_SHARE * len(arrived) else run["notes"]
        findings.append(f"{len(unreadable):,} inputs are unreadable, and were not counted: {some_of(unreadable)}.")


def check_budget(state: State, run: MonitorRun, ranker: Ranker, calibration: Calibration, audits: list[Audit]) -> float:
    """Test every promise on all labels as they now stand. Returns the evidence that raises the alarm."""
    state.tests = run_tests(ranker, calibration, audits, state.earlier_tests)
    if run["audited"]:
        _note_partly_audited_subjects(state, run, audits)
        _note_unknown_groups(run, ranker, calibration, audits)
        _note_misses(run, ranker, calibration, audits)

    limit = max(len(state.tests), count_tests(ranker, calibration)) / BUDGET_LEVEL
    over = {name: test for name, test in state.tests.items() if test.evidence >= limit}
    for name, test in over.items():
        counts = f"{test.errors:,} errors in {test.rows:,} audited rows"
        run["alarms"].append(f"The {name} is over its budget of {percent(test.rate)}: {counts}.")
    if not over:
        is_audited = bool(state.audited) or any(test.rows for test in state.tests.values())
        run["notes"].append(
            "The audited labels show no rate over its budget." if is_audited else "No labels have been audited."
        )
    return limit


def _note_partly_audited_subjects(state: State, run: MonitorRun, audits: list[Audit]) -> None:
    labelled = {row.unit for row in state.labelled.values() if row.rank is not None}
    counted = sum(audit.decisions[0].lowest == audit.decisions[0].highest for audit in audits)
    if counted < len(labelled):
        run["notes"].append(
            f"{len(labelled) - counted:,} subjects have labels for only some of their inputs, and cannot count in "
            "every test. Choose subjects at random, and label all of their inputs."
        )


def _note_unknown_groups(run: MonitorRun, ranker: Ranker, calibration: Calibration, audits: list[Audit]) -> None:
    if calibration.each != "group" or any(decision.row.group for audit in audits for decision in audit.decisions):
        return
    column = ranker.manifest.group_column
    remedy = f"Add the column {column!r} to the labels." if column else "Calibrate it again, to store their column."
    run["notes"].append(f"The rates are certified in each group, but only tested over all rows. {remedy}")


def _note_misses(run: MonitorRun, ranker: Ranker, calibration: Calibration, audits: list[Audit]) -> None:
    """Misses matter also where no promise caps them."""
    counts = Counter[str]()
    for _, mistakes in mistakes_in(audits, calibration, ranker.manifest.reverse):
        counts.update(cases=int(mistakes.is_case), missed=int(mistakes.is_missed))
    if counts["cases"]:
        run["notes"].append(
            f"Of {counts['cases']:,} audited cases, {counts['missed']:,} were missed or graded too low."
        )
