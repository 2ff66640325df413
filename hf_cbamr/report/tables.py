"""The tables of results.json, worded once for the terminal, the model card and the report."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..data.describe import cut_names
from ..metrics import Calibration
from ..metrics.groups import binomial_bounds
from ..metrics.operating_point import false_positive_budget
from ..metrics.summary import tpr_key
from .guarantee import percent, state_guarantee

Results = Mapping[str, Any]

_GAPS = {
    "roc_gap_negatives": "FPR gap",
    "roc_gap_positives": "TPR gap",
    "intra_group": "Intra-group",
    "bnsp": "BNSP",
    "bpsn": "BPSN",
    "xauc": "xAUC",
    "equality_gap": "Equality",
}
_UNDEFINED = "n/a"
OVER_BUDGET = "over budget"


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


def calibration_of(results: Results) -> Calibration | None:
    return Calibration.from_dict(results["calibration"]) if results["calibration"] else None


def cuts_over_budget(results: Results) -> list[int]:
    overall = [rate for rate in results.get("rates", ()) if rate["column"] is None]
    return [rate["cut"] for rate in overall if _verdict(rate, results["target_fpr"]) == OVER_BUDGET]


def headline(results: Results) -> str:
    """The guarantee, and whether the measured rows speak against it."""
    guarantee = state_guarantee(calibration_of(results))
    if results["calibration"] and (cuts := cuts_over_budget(results)):
        return (
            f"{guarantee} On the rows measured here, the rate is clearly over budget at cut "
            f"{', '.join(map(str, cuts))}: calibrate on more rows like these."
        )
    return guarantee


def summary_tables(results: Results) -> list[Table]:
    tables = [_thresholds(results)] if results["calibration"] else []
    if "rates" in results:
        tables.append(_rates(results, None))
    if "test_auc" in results:
        tables.append(_operating_points(results))
    if "baseline_auc" in results:
        tables.append(_comparison(results))
    return tables


def group_tables(results: Results, column: str) -> list[Table]:
    return [_rates(results, column), _gaps(results, column)]


def all_group_tables(results: Results) -> list[Table]:
    return [table for column in results.get("fairness", ()) for table in group_tables(results, column)]


def format_results(results: Results, *, groups: bool = False) -> str:
    """The guarantee and the tables, for a terminal."""
    blocks = [textwrap.fill(headline(results), 110)]
    for table in summary_tables(results) + (all_group_tables(results) if groups else []):
        lines = [table.header, *([" ".join(cell.split()) for cell in row] for row in table.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        blocks.append("\n".join([table.title, *body, textwrap.indent(textwrap.fill(table.note, 108), "  ")]))
    return "\n\n".join(blocks)


def format_interval(figures: Results, key: str, *, sign: str = "", digits: int = 1) -> str:
    """A rate and its bounds in percent, such as `61.2 (55.0 to 67.3)`."""
    values = [figures[key], figures[f"{key}_low"], figures[f"{key}_high"]]
    if None in values:
        return _UNDEFINED
    return "{} ({} to {})".format(*(f"{100 * value:{sign}.{digits}f}" for value in values))


def numbered_cuts(results: Results) -> list[str]:
    return [f"{cut}: {name}" for cut, name in enumerate(cut_names(results["labels"]))]


def _fpr_digits(results: Results) -> int:
    return 2 if results["target_fpr"] >= 0.001 else 4


def _thresholds(results: Results) -> Table:
    stored = results["calibration"]
    rows = []
    for cut, name in enumerate(numbered_cuts(results)):
        threshold, kept = stored["thresholds"][cut], stored["certified_fpr"][cut]
        if stored["confidence"] is None:
            status = "empirical"
        elif stored["certified"][cut]:
            status = f"certified at {percent(kept)}"
        else:
            status = f"not certified: needs {stored['negatives_needed']:,} negatives"
            status += "" if threshold is None else f", keeps {percent(kept)}"
        shown = "never flags" if threshold is None else f"{threshold:.6g}"
        rows.append([name, shown, f"{stored['negatives'][cut]:,}", status])
    note = (
        "An input is flagged at a cut when its score there is strictly above the threshold. ranker.json has all digits."
    )
    return Table("Thresholds", note, ["Cut", "Threshold", "Calibration negatives", "Status"], rows)


def _verdict(rate: Results, fpr: float) -> str:
    if not rate["negatives"]:
        return "no negatives"
    if rate["fpr_low"] > fpr:
        return OVER_BUDGET
    if rate["fpr_high"] <= fpr:
        return "within budget"
    could_pass = binomial_bounds(0, rate["negatives"]).high <= fpr
    return "undecided" if could_pass else "too few to judge"


def _rates(results: Results, column: str | None) -> Table:
    cuts, fpr = numbered_cuts(results), results["target_fpr"]
    rates = sorted((rate for rate in results["rates"] if rate["column"] == column), key=lambda rate: rate["cut"])
    rows = [
        [
            cuts[rate["cut"]],
            *([] if column is None else ["(unknown)" if rate["group"] is None else str(rate["group"])]),
            f"{rate['negatives']:,}",
            format_interval(rate, "fpr", digits=_fpr_digits(results)),
            f"{rate['positives']:,}",
            format_interval(rate, "tpr"),
            _verdict(rate, fpr),
        ]
        for rate in rates
    ]
    header = ["Cut", *([] if column is None else ["Group"]), "Negatives", "FPR, %", "Positives", "TPR, %"]
    note = "Exact 95% binomial bounds, each on its own. The last column compares the bounds with the budget."
    if results["test_subjects"] < results["test_rows"]:
        note += " A subject counts once on each side of a cut, as flagged if any of its rows there is."
    if not results["calibration"]:
        note += " These same rows set the thresholds, so expect a higher FPR on new ones."
    title = "Rates at the thresholds" if column is None else f"Rates by {column}"
    return Table(title, note, [*header, f"Against {percent(fpr)}"], rows)


def _operating_points(results: Results) -> Table:
    fprs, class_rows = results["fprs"], results["test_class_rows"]
    parts = [*((name, f"_cut_{cut}") for cut, name in enumerate(numbered_cuts(results))), ("Mean", "")]
    rows = [[name, *(format_interval(results, f"test_{tpr_key(fpr)}{end}") for fpr in fprs)] for name, end in parts]
    note = (
        f"Each threshold is set on these {results['test_rows']:,} rows, so this measures the ranking and promises "
        f"nothing. 95% intervals from {results['num_resamples']:,} resamples of {results['test_subjects']:,} subjects. "
        f"AUC: {_number(results['test_auc'], '.4f')}."
    )
    negatives = [sum(class_rows[: cut + 1]) for cut in range(len(class_rows) - 1)]
    if thin := [percent(fpr) for fpr in fprs if any(n and not false_positive_budget(fpr, n) for n in negatives)]:
        note += f" At {', '.join(thin)}, a cut has too few negatives to allow one false positive."
    return Table("TPR at fixed FPR, %", note, ["Cut", *(f"FPR {percent(fpr)}" for fpr in fprs)], rows)


def _comparison(results: Results) -> Table:
    rows = [
        [
            percent(fpr),
            format_interval(results, f"test_{tpr_key(fpr)}"),
            format_interval(results, f"baseline_{tpr_key(fpr)}"),
            format_interval(results, f"difference_{tpr_key(fpr)}", sign="+"),
        ]
        for fpr in results["fprs"]
    ]
    note = (
        "Both models are measured on each resample, so the difference has its own 95% interval; one that holds zero "
        f"settles nothing. Baseline AUC: {_number(results['baseline_auc'], '.4f')}."
    )
    return Table("Mean TPR against the baseline, %", note, ["FPR", "Model", "Baseline", "Difference"], rows)


def _gaps(results: Results, column: str) -> Table:
    summary, cuts = results["fairness"][column], numbered_cuts(results)
    rows = [
        [cuts[row["cut"]], f"{row['group']} against {row['reference']}", *(_number(row[gap], "+.3f") for gap in _GAPS)]
        for row in summary["comparisons"]
    ]
    notes = [
        "Zero is fair. The FPR gap is how much more often the group's negatives are flagged at the threshold that "
        f"flags {percent(summary['fpr'])} of the reference's; the TPR gap is the same among positives, at the cut's "
        f"TPR. The other five are differences of AUCs. {_UNDEFINED}: too few rows to judge.",
        *summary["notes"],
    ]
    return Table(f"Gaps by {column}", " ".join(notes), ["Cut", "Group", *_GAPS.values()], rows)


def _number(value: float | None, spec: str) -> str:
    return _UNDEFINED if value is None else format(value, spec)
