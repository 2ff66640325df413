"""How many years of daily runs on unchanged traffic see a false alarm, from labels and from the inputs.

Each year calibrates anew, and takes the monitor's own tests through 365 days. Only the files are left out.
"""

import argparse
import warnings
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from _timing import print_table

from hf_cbamr import Ranker, calibrate
from hf_cbamr.metrics.calibration import Calibration
from hf_cbamr.metrics.drift import Reference
from hf_cbamr.scorers.column_scorer import ColumnScorer
from hf_cbamr.service.audited_rates import audits_of
from hf_cbamr.service.checks import check_budget
from hf_cbamr.service.input_drift import compare_waiting
from hf_cbamr.service.state import AuditedRow, MonitorRun, State, Tally

DAYS = 365
RATE = 0.05
PREVALENCE = 0.1
CALIBRATION_SUBJECTS = 2000
SUBJECTS_A_DAY = 200
AUDITED_A_DAY = 10


class Traffic(NamedTuple):
    """Subjects have 1 to `most_rows` rows, whose scores share the part `likeness` of their variance.

    With a `fleet`, each day's subjects are drawn from so many, which keep their class and that part of their scores.
    """

    most_rows: int = 1
    likeness: float = 0.0
    decide_per: str = "row"
    fleet: int | None = None


TRAFFIC = {
    "Independent rows": Traffic(),
    "Subjects of 1 to 5 rows": Traffic(5, 0.5),
    "Subjects whose rows are all alike": Traffic(5, 1.0),
    "Decisions per subject": Traffic(5, 0.5, "subject"),
    "Subjects that return, of 1,000": Traffic(5, 0.5, fleet=1000),
    "Subjects that return daily, of 200": Traffic(5, 0.5, fleet=SUBJECTS_A_DAY),
}


class Subjects(NamedTuple):
    """Each one's name, its class, and the part of the score that all its rows share."""

    names: np.ndarray
    is_case: np.ndarray
    shared: np.ndarray


class Sample(NamedTuple):
    """`subjects` and `scores` are for each row; `names`, `is_case` and `highest` for each subject."""

    subjects: np.ndarray
    scores: np.ndarray
    names: np.ndarray
    is_case: np.ndarray
    highest: np.ndarray


def new_subjects(traffic: Traffic, size: int, rng: np.random.Generator) -> Subjects:
    is_case = rng.random(size) < PREVALENCE
    shared = 2.5 * is_case + np.sqrt(traffic.likeness) * rng.normal(size=size)
    return Subjects(np.arange(size), is_case, shared)


def subjects_of_a_year(traffic: Traffic, size: int, rng: np.random.Generator) -> Subjects:
    """`size` subjects for each day, in the order of the days."""
    if traffic.fleet is None:
        return new_subjects(traffic, DAYS * size, rng)
    fleet = new_subjects(traffic, traffic.fleet, rng)
    chosen = np.concatenate([rng.choice(traffic.fleet, size, replace=False) for _ in range(DAYS)])
    return Subjects(chosen, fleet.is_case[chosen], fleet.shared[chosen])


def rows_of(traffic: Traffic, present: Subjects, rng: np.random.Generator) -> Sample:
    sizes = rng.integers(1, traffic.most_rows + 1, len(present.names))
    subjects = np.repeat(np.arange(len(sizes)), sizes)
    scores = present.shared[subjects] + np.sqrt(1 - traffic.likeness) * rng.normal(size=len(subjects))
    highest = np.maximum.reduceat(scores, sizes.cumsum() - sizes)
    return Sample(subjects, scores, present.names, present.is_case, highest)


def draw(traffic: Traffic, size: int, rng: np.random.Generator) -> Sample:
    return rows_of(traffic, new_subjects(traffic, size, rng), rng)


def calibrated(traffic: Traffic, rng: np.random.Generator) -> tuple[Ranker, Calibration, Reference]:
    sample = draw(traffic, CALIBRATION_SUBJECTS, rng)
    calibration = calibrate(sample.is_case.astype(int), sample.highest, RATE)
    reference = Reference.of(np.empty((len(sample.scores), 0)), sample.scores[:, None])
    assert reference is not None
    grades = calibration.grades(sample.highest if traffic.decide_per == "subject" else sample.scores)
    reference = reference.with_decisions(grades, 2, sample.subjects.astype(str).tolist())
    ranker = Ranker(ColumnScorer(["score"], "cuts", False, 1), labels=["fine", "case"])
    ranker.manifest = replace(ranker.manifest, decide_per=traffic.decide_per, subject_column="subject")
    return ranker, calibration, reference


def new_run() -> MonitorRun:
    return MonitorRun(time="", rows=0, audited=0, alarms=[], notes=[])


def alarms_from_inputs(traffic: Traffic, rng: np.random.Generator) -> int:
    ranker, calibration, reference = calibrated(traffic, rng)
    state = State("")
    run = new_run()
    year = subjects_of_a_year(traffic, SUBJECTS_A_DAY, rng)
    for day in range(DAYS):
        today = slice(day * SUBJECTS_A_DAY, (day + 1) * SUBJECTS_A_DAY)
        sample = rows_of(traffic, Subjects(year.names[today], year.is_case[today], year.shared[today]), rng)
        grades = calibration.grades(sample.highest if traffic.decide_per == "subject" else sample.scores)
        subjects = {str(name): rows for name, rows in Counter(sample.names[sample.subjects].tolist()).items()}
        histograms = reference.histograms(sample.scores[:, None])
        state.waiting.add(Tally(histograms, np.bincount(grades, minlength=2).tolist(), subjects))
        compare_waiting(state, run, ranker, reference, calibration)
    return len(run["alarms"])


def has_alarm_from_labels(traffic: Traffic, threshold: float, rng: np.random.Generator) -> bool:
    """A test keeps its highest evidence, so one look at the end of the year tells of every day."""
    ranker, calibration, _ = calibrated(traffic, rng)
    sample = rows_of(traffic, subjects_of_a_year(traffic, AUDITED_A_DAY, rng), rng)
    scores = sample.highest[sample.subjects] if traffic.decide_per == "subject" else sample.scores
    first_days: dict[str, int] = {}
    rows = []
    for subject, flag in zip(sample.subjects.tolist(), (scores > threshold).tolist(), strict=True):
        name = str(sample.names[subject])
        day = subject // AUDITED_A_DAY
        visit = 0 if first_days.setdefault(name, day) == day else day
        rows.append(AuditedRow(name, int(sample.is_case[subject]), None, [flag], 1, batch=day, visit=visit))
    run = new_run()
    check_budget(State(""), run, ranker, calibration, audits_of(ranker, rows))
    return bool(run["alarms"])


def threshold_at(rate: float, traffic: Traffic, rng: np.random.Generator) -> float:
    """The threshold whose true rate this is. One that is right at the budget is the hardest to leave in peace."""
    sample = draw(traffic, 500_000, rng)
    return float(np.quantile(sample.highest[~sample.is_case], 1 - rate))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=int, default=200)
    years = range(parser.parse_args().years)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    table = []
    for name, traffic in TRAFFIC.items():
        threshold = threshold_at(RATE, traffic, rng)
        from_labels = np.array([has_alarm_from_labels(traffic, threshold, rng) for _ in years])
        from_inputs = np.array([alarms_from_inputs(traffic, rng) for _ in years])
        table.append(
            [name, f"{from_labels.mean():.1%}", f"{np.mean(from_inputs > 0):.1%}", f"{from_inputs.mean():.2f}"]
        )
    print_table(["Unchanged traffic", "Years with an alarm from labels", "From inputs", "Those alarms a year"], table)


if __name__ == "__main__":
    main()
