"""What the grades deliver, in plain sentences and in tables. Cards, reports and the terminal lead with these."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..metrics.calibration import Calibration, rates_of
from .guarantee import NOT_A_CHECK, percent
from .shortfalls import describe_shortfall, stale_grades_advice
from .table import Table, format_interval, format_number

if TYPE_CHECKING:
    from .results import Delivery, Results, TopLabels


def grade_meaning(reverse: bool) -> str:
    return "at most" if reverse else "at least"


def sentences(results: Results) -> list[str]:
    calibration, delivery = results.calibration, results.delivery
    if calibration is not None and results.top_labels:
        return _of_top_labels(results, calibration, results.top_labels)
    if calibration is None or delivery is None:
        return []
    confusion, reverse = np.array(delivery.confusion), results.reverse
    verb, error, other_error = (
        ("cleared", "missed", "false alarms") if reverse else ("caught", "false alarms", "missed")
    )
    lines = []
    for cut in _cuts_on(calibration):
        if not np.isnan(recall := delivery.recall[cut].estimate):
            lines.append(f"Of 100 cases {_beyond(results, cut)}, {100 * recall:.0f} are {verb}.")
        else:
            lines.append(f"No case {_beyond(results, cut)} was there to measure.")
        lines[-1] += f" Of 100 others, {_errors(calibration, cut, delivery, _false_rate(confusion, cut))} are {error}."
    if misses := calibration.misses:
        for cut in range(len(confusion) - 1):
            if not np.isnan(rates_of(misses)[mirror := len(confusion) - 2 - cut]):
                rate = delivery.missed[cut] / positives if (positives := confusion[cut + 1 :].sum()) else np.nan
                errors = _errors(misses, mirror, delivery, rate)
                lines.append(f"Of 100 cases {_beyond(results, cut)}, {errors} are {other_error}.")
        lines.append(f"Of 100 inputs, {100 * delivery.review / confusion.sum():.0f} go to review.")
    else:
        lines.append("Nothing goes to review, as only one kind of error is capped.")
    lines.append(f'A grade means "{grade_meaning(reverse)}": where the model is unsure, it says less.')
    for found in delivery.shortfalls:
        lines.append(describe_shortfall(found, _beyond(results, found["cut"]), delivery.recall[found["cut"]].estimate))
    return lines + stale_grades_advice(calibration, results.labels)


def _of_top_labels(results: Results, calibration: Calibration, top: TopLabels) -> list[str]:
    lines = [
        f"The thresholds rest on {top.labels:,} labels: {top.sample:,} random rows, and the top of a pool of "
        f"{top.pool:,}."
    ]
    for cut in _cuts_on(calibration):
        lines.append(
            f"In the pool, {top.flagged[cut]:,} rows are flagged as cases {_beyond(results, cut)}. By their labels, "
            f"{top.right[cut]:,} of them are right and {top.wrong[cut]:,} are wrong."
        )
        if top.stopped[cut] > top.flagged[cut] / 2:
            lines.append(f"A lower cut keeps {top.stopped[cut]:,} of them from that grade. --cuts leaves it out.")
    if top.skipped:
        lines.append(
            f"{top.skipped:,} rows have no label, and count against the certificate. Labelling them can only help."
        )
    if top.is_capped:
        lines.append(
            "The cap on labels was reached. With a higher --max_labels, the thresholds would come down further."
        )
    return [*lines, "These labels cannot show how many cases are caught. For that, evaluate on a random sample."]


def delivery_tables(results: Results) -> list[Table]:
    if results.calibration is None or results.delivery is None:
        return []
    builders = (_confusion, _class_rates, _precision, _by_budget)
    return [table for build in builders if (table := build(results, results.calibration, results.delivery)).rows]


def _cuts_on(calibration: Calibration) -> list[int]:
    return np.flatnonzero(~np.isnan(rates_of(calibration))).tolist()


def _beyond(results: Results, cut: int) -> str:
    further = "" if cut == len(results.labels) - 2 else " or lower" if results.reverse else " or higher"
    return f'of "{results.labels[cut + 1]}"{further}'


def _false_rate(confusion: np.ndarray, cut: int) -> float:
    return confusion[: cut + 1, cut + 1 :].sum() / total if (total := confusion[: cut + 1].sum()) else np.nan


def _promised(side: Calibration, cut: int) -> float:
    return side.certified_fpr[cut] if side.basis in ("assumed", "checked") else np.nan


def _errors(side: Calibration, cut: int, delivery: Delivery, measured: float) -> str:
    """The promise, and the count where it is an independent check."""
    is_check, promised = not delivery.shared_rows and not np.isnan(measured), _promised(side, cut)
    if np.isnan(promised):
        return f"about {100 * measured:.2g}" if is_check else f"an estimated {100 * rates_of(side)[cut]:.3g}"
    return f"at most {100 * promised:.3g}" + (f" (measured: {100 * measured:.1f})" if is_check else "")


def _confusion(results: Results, calibration: Calibration, delivery: Delivery) -> Table:
    given = [0, *(cut + 1 for cut in _cuts_on(calibration))]
    rows = [
        [name, *(f"{counts[grade]:,}" for grade in given)]
        for name, counts in zip(results.labels, delivery.confusion, strict=True)
    ]
    guess, kappa = delivery.best_guess, format_number(delivery.best_guess["kappa"], ".3f")
    note = (
        f"best_guess, the model's plain estimate, promises nothing. Its accuracy is {percent(guess['accuracy'])}, its "
        f"mean absolute error {guess['mae']:.2f} classes, and its quadratic kappa {kappa}."
    )
    title = f'Rows by true class and grade ("{grade_meaning(results.reverse)}")'
    return Table(title, note, ["True class", *(results.labels[grade] for grade in given)], rows)


def _class_rates(results: Results, calibration: Calibration, delivery: Delivery) -> Table:
    cuts, confusion = _cuts_on(calibration), np.array(delivery.confusion)
    rows = [
        [
            results.labels[rank],
            *(f"{100 * counts[cut + 1 :].sum() / counts.sum():.1f}" if rank <= cut else "" for cut in cuts),
        ]
        for rank, counts in enumerate(confusion[: max(cuts, default=-1) + 1])
        if counts.sum()
    ]
    note = "The share of each class that gets this grade or goes beyond it."
    if calibration.each != "class":
        note += " The budget is for all classes together; --certify_each class caps each."
    if delivery.shared_rows:
        note += f" These rows also set the thresholds, so this is {NOT_A_CHECK}."
    title = f"{'Misses' if results.reverse else 'False positives'} of each class, %"
    return Table(title, note, ["True class", *(results.labels[cut + 1] for cut in cuts)], rows)


def _precision(results: Results, calibration: Calibration, delivery: Delivery) -> Table:
    confusion, rows = np.array(delivery.confusion), []
    for cut in _cuts_on(calibration):
        share = (delivery.prevalence and delivery.prevalence[cut]) or confusion[cut + 1 :].sum() / confusion.sum()
        false_rate = _promised(calibration, cut)
        if np.isnan(false_rate):
            false_rate = rates_of(calibration)[cut] if delivery.shared_rows else _false_rate(confusion, cut)
        right, wrong = share * delivery.recall[cut].estimate, (1 - share) * false_rate
        precision = format_number(100 * right / (right + wrong) if right + wrong else None, ".1f")
        rows.append([results.labels[cut + 1], format_interval(delivery.recall[cut]), percent(share), precision])
    source = "the given prevalence" if delivery.prevalence else "the prevalence in these rows; --prevalence gives yours"
    note = (
        "Recall has 95% binomial bounds. Precision is the share of these grades that is right, if a promised rate is "
        f"used in full, at {source}."
    )
    return Table("Recall and precision of the grades", note, ["Grade", "Recall, %", "Prevalence", "Precision, %"], rows)


def _by_budget(results: Results, calibration: Calibration, delivery: Delivery) -> Table:
    cuts, promises = _cuts_on(calibration), calibration.confidence and calibration.basis != "cross-fitted"

    def cell(tried: dict, cut: int) -> str:
        recall = tried["recall"][cut]
        return format_number(recall and 100 * recall, ".1f") + ("*" if promises and not tried["certified"][cut] else "")

    rows = [[percent(tried["fpr"]), *(cell(tried, cut) for cut in cuts)] for tried in delivery.by_budget]
    note = (
        "What calibrating at another rate would deliver, on the rows that would set the thresholds. Choose the rate by "
        "what errors cost you: trying many on the same rows uses them up."
    )
    if any(text.endswith("*") for row in rows for text in row):
        note += " A star marks too few negatives to certify."
    return Table("Recall against the budget, %", note, ["Rate", *(results.labels[cut + 1] for cut in cuts)], rows)
