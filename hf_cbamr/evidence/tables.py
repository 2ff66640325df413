"""The tables of results.json, worded once for the terminal, the model card and the report."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from ..data.describe import cut_names
from ..metrics import Calibration, GroupRate
from ..metrics.calibration import cuts_in_use, rates_of
from ..metrics.groups import binomial_bounds
from ..metrics.operating_point import false_positive_budget
from .guarantee import NOT_A_CHECK, is_short, percent, sides_of, state_guarantee
from .summary import delivery_tables, sentences
from .table import UNDEFINED, Table, format_interval, format_number, format_table, wrapped

if TYPE_CHECKING:
    from .results import Outcome, Ranking, Results

_GAPS = {
    "roc_gap_negatives": "FPR gap",
    "roc_gap_positives": "TPR gap",
    "intra_group": "Intra-group",
    "bnsp": "BNSP",
    "bpsn": "BPSN",
    "xauc": "xAUC",
    "equality_gap": "Equality",
}
OVER_BUDGET = "over budget"


def cuts_over_budget(results: Results) -> list[int]:
    if not (outcome := results.outcome):
        return []
    return [rate.cut for rate in outcome.rates[None] if _verdict(rate, results) == OVER_BUDGET]


def headline(results: Results) -> str:
    """The guarantee, and whether the measured rows speak against it."""
    guarantee = state_guarantee(results.calibration, results.reverse)
    if results.calibration and (cuts := cuts_over_budget(results)):
        return (
            f"{guarantee} On the rows measured here, the rate is clearly over budget at cut "
            f"{', '.join(map(str, cuts))}: calibrate on more rows like these."
        )
    return guarantee


def summary_tables(results: Results) -> list[Table]:
    cuts = _numbered_cuts(results)
    tables = delivery_tables(results)
    if results.calibration:
        tables.append(_thresholds(results.calibration, cuts, results.reverse))
    if results.outcome:
        tables.append(_rates(results, results.outcome, None))
    if results.ranking:
        tables.append(_operating_points(results.ranking, cuts))
    if results.ranking and "baseline" in results.ranking.aucs:
        tables.append(_comparison(results.ranking))
    return tables


def group_tables(results: Results) -> dict[str, list[Table]]:
    if not (outcome := results.outcome):
        return {}
    cuts = _numbered_cuts(results)
    return {column: [_rates(results, outcome, column), _gaps(outcome, column, cuts)] for column in outcome.fairness}


def format_results(results: Results, *, groups: bool = False) -> str:
    """What is delivered, the guarantee and the tables, for a terminal."""
    blocks = ["\n".join(sentences(results)), wrapped(headline(results))]
    blocks += map(format_table, chain(summary_tables(results), *(group_tables(results).values() if groups else ())))
    return "\n\n".join([*blocks, results.footer]).strip()


def _numbered_cuts(results: Results) -> list[str]:
    return [f"{cut}: {name}" for cut, name in enumerate(cut_names(results.labels))]


def _thresholds(calibration: Calibration, cuts: list[str], reverse: bool) -> Table:
    rows = []
    for side, name, places in sides_of(calibration, reverse):
        for entry in sorted(np.flatnonzero(~np.isnan(rates_of(side))).tolist(), key=places.__getitem__):
            borrows = side.borrowed is not None and np.isfinite(side.borrowed[entry]).any()
            shown = f"{side.thresholds[entry] * (1 if side is calibration else -1):.6g}"
            if np.isinf(side.thresholds[entry]):
                shown = "higher cuts only" if borrows else "never decides"
            rows.append([cuts[places[entry]], name, shown, f"{side.negatives[entry]:,}", _status(side, entry)])
    note = "An input is flagged at a cut when its score there is strictly above the threshold"
    note += ", or when a higher cut finds it." if calibration.borrowed is not None else "."
    if calibration.misses:
        note += " It is ruled out when its score is strictly below the second one."
    if not cuts_in_use(calibration).all():
        note += " The other cuts are off."
    header = ["Cut", "Caps the", "Threshold", "Calibration rows", "Status"]
    return Table("Thresholds", f"{note} ranker.json has all digits.", header, rows)


def _status(side: Calibration, entry: int) -> str:
    kept = percent(side.certified_fpr[entry])
    if side.confidence is None or side.basis in ("void", "cross-fitted"):
        return {"void": "void", "cross-fitted": "estimated"}.get(side.basis, "empirical")
    if not is_short(side)[entry]:
        return f"certified at {kept}"
    return f"not certified: needs {side.negatives_needed:,}" + (f", keeps {kept}" if side.negatives[entry] else "")


def _budget_at(results: Results, cut: int) -> float:
    assert results.outcome
    return rates_of(results.calibration)[cut] if results.calibration else results.outcome.target_fpr


def _verdict(rate: GroupRate, results: Results) -> str:
    fpr = _budget_at(results, rate.cut)
    if results.delivery and results.delivery.shared_rows:
        return NOT_A_CHECK
    if not rate.negatives:
        return "no negatives"
    if rate.fpr.low > fpr:
        return OVER_BUDGET
    if rate.fpr.high <= fpr:
        return "within budget"
    return "undecided" if binomial_bounds(0, rate.negatives).high <= fpr else "too few to judge"


def _rates(results: Results, outcome: Outcome, column: str | None) -> Table:
    cuts, fpr = _numbered_cuts(results), outcome.target_fpr
    is_shared = results.delivery and results.delivery.shared_rows
    rows = [
        [
            cuts[rate.cut],
            *([] if column is None else ["(unknown)" if rate.group is None else str(rate.group)]),
            f"{rate.negatives:,}",
            NOT_A_CHECK if is_shared else format_interval(rate.fpr, digits=2 if fpr >= 0.001 else 4),
            f"{rate.positives:,}",
            format_interval(rate.tpr),
            _verdict(rate, results),
        ]
        for rate in sorted(outcome.rates[column], key=lambda rate: rate.cut)
        if not np.isnan(_budget_at(results, rate.cut))
    ]
    header = [
        "Cut",
        *([] if column is None else ["Group"]),
        "Negatives",
        "Missed, %" if results.reverse else "FPR, %",
        "Positives",
        "TPR, %",
    ]
    note = "Exact 95% binomial bounds, each on its own. The last column compares the bounds with the budget."
    if results.ranking and results.ranking.subjects < results.ranking.rows:
        note += " A subject counts once on each side of a cut, as flagged if any of its rows there is."
    if not results.calibration:
        note += " These same rows set the thresholds, so expect a higher FPR on new ones."
    if is_shared:
        note += " These rows also set the thresholds. Their positives still measure recall."
        note += " To check the capped rate, evaluate the ranker on new rows."
    title = "Rates at the thresholds" if column is None else f"Rates by {column}"
    return Table(title, note, [*header, "Against the budget"], rows)


def _operating_points(ranking: Ranking, cuts: list[str]) -> Table:
    fprs, parts = ranking.fprs, [*enumerate(cuts), (None, "Mean")]
    rows = [[name, *(format_interval(ranking.tpr(fpr, cut)) for fpr in fprs)] for cut, name in parts]
    note = (
        f"Each threshold is set on these {ranking.rows:,} rows, so this is the ceiling of the ranking, and "
        f"promises nothing. 95% intervals from {ranking.num_resamples:,} resamples of {ranking.subjects:,} subjects. "
        f"AUC: {format_number(ranking.aucs['test'], '.4f')}."
    )
    negatives = np.cumsum(ranking.class_rows)[:-1].tolist()
    if thin := [percent(fpr) for fpr in fprs if any(n and not false_positive_budget(fpr, n) for n in negatives)]:
        note += f" At {', '.join(thin)}, a cut has too few negatives to allow one false positive."
    return Table("TPR at fixed FPR, %", note, ["Cut", *(f"FPR {percent(fpr)}" for fpr in fprs)], rows)


def _comparison(ranking: Ranking) -> Table:
    signs = {"test": "", "baseline": "", "difference": "+"}
    rows = [
        [percent(fpr), *(format_interval(ranking.tpr(fpr, None, model), sign=sign) for model, sign in signs.items())]
        for fpr in ranking.fprs
    ]
    note = (
        "Both models are measured on each resample, so the difference has its own 95% interval; one that holds zero "
        f"settles nothing. Baseline AUC: {format_number(ranking.aucs['baseline'], '.4f')}."
    )
    return Table("Mean TPR against the baseline, %", note, ["FPR", "Model", "Baseline", "Difference"], rows)


def _gaps(outcome: Outcome, column: str, cuts: list[str]) -> Table:
    summary = outcome.fairness[column]
    rows = [
        [
            cuts[row["cut"]],
            f"{row['group']} against {row['reference']}",
            *(format_number(row[gap], "+.3f") for gap in _GAPS),
        ]
        for row in summary["comparisons"]
    ]
    notes = [
        "Zero is fair. The FPR gap is how much more often the group's negatives are flagged at the threshold that "
        f"flags {percent(summary['fpr'])} of the reference's; the TPR gap is the same among positives, at the cut's "
        f"TPR. The other five are differences of AUCs. {UNDEFINED}: too few rows to judge.",
        *summary["notes"],
    ]
    return Table(f"Gaps by {column}", " ".join(notes), ["Cut", "Group", *_GAPS.values()], rows)
