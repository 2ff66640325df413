"""Measure scored rows. The result is the content of results.json, from which cards and reports are drawn."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..fairness import fairness_summary
from ..metrics import Calibration, Interval, calibrate, group_rates, multipartite_auc
from ..metrics.intervals import percentile_interval, resample_tpr
from ..metrics.operating_point import mean_over_cuts
from ..metrics.summary import PAPER_FPRS, tpr_key
from .scores import ScoredRows

FORMAT_VERSION = 1
NUM_RESAMPLES = 1000
# What new thresholds make untrue.
THRESHOLD_KEYS = ("calibration", "thresholds", "rates", "test_tpr_at_thresholds", "fairness", "recalibrated_on")


def measure(
    rows: ScoredRows,
    calibration: Calibration | None,
    fprs: Sequence[float] = PAPER_FPRS,
    *,
    target_fpr: float = 0.01,
    baseline: ScoredRows | None = None,
    num_resamples: int = NUM_RESAMPLES,
) -> dict[str, Any]:
    """Every figure of a report, as strict JSON.

    Without a calibration, rates are taken at the rows' own empirical thresholds for `target_fpr`.
    `baseline` holds another model's scores for the same rows in the same order.
    """
    used = calibration or calibrate(rows.labels, rows.cut_scores, target_fpr, None, num_classes=len(rows.label_names))
    fprs, rates = sorted({*fprs, used.fpr}), _rates(rows, used.thresholds)
    return to_json(
        {
            **describe(rows.label_names, calibration),
            "fprs": fprs,
            "target_fpr": used.fpr,
            "num_resamples": num_resamples,
            "test_rows": len(rows.labels),
            "test_subjects": len(set(rows.subjects or range(len(rows.labels)))),
            "test_class_rows": np.bincount(rows.labels, minlength=len(rows.label_names)),
            **_ranking_figures(rows, baseline, fprs, num_resamples),
            "test_tpr_at_thresholds": mean_over_cuts(np.array([r["tpr"] for r in rates if r["column"] is None])),
            "thresholds": used.thresholds,
            "rates": rates,
            "fairness": {
                column: fairness_summary(rows.labels, rows.cut_scores, values, fpr=used.fpr)
                for column, values in rows.groups.items()
            },
        }
    )


def describe(labels: Sequence[str], calibration: Calibration | None) -> dict[str, Any]:
    """The results of a ranker that has not been measured."""
    stored = calibration.to_dict() if calibration else None
    return {"format_version": FORMAT_VERSION, "labels": list(labels), "calibration": stored}


def with_calibration(results: Mapping[str, Any], calibration: Calibration | None) -> dict[str, Any]:
    """`results` for a ranker with this calibration, less whatever was measured at other thresholds."""
    described = describe(results["labels"], calibration)
    if results.get("calibration") == described["calibration"]:
        return dict(results)
    return {key: value for key, value in results.items() if key not in THRESHOLD_KEYS} | described


def to_json(value: Any) -> Any:
    """Plain Python values, with null for what is undefined or infinite."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _with_bounds(key: str, interval: Interval) -> dict[str, float]:
    return {key: interval.estimate, f"{key}_low": interval.low, f"{key}_high": interval.high}


def _ranking_figures(
    rows: ScoredRows, baseline: ScoredRows | None, fprs: Sequence[float], num_resamples: int
) -> dict[str, float]:
    scores = {"test": rows.cut_scores} | ({"baseline": baseline.cut_scores} if baseline else {})
    num_classes = len(rows.label_names)
    resamples = resample_tpr(
        rows.labels,
        list(scores.values()),
        fprs,
        subjects=rows.subjects,
        num_resamples=num_resamples,
        num_classes=num_classes,
    )
    tprs = dict(zip(scores, resamples.swapaxes(0, 1), strict=True))
    if baseline:
        tprs["difference"] = tprs["test"] - tprs["baseline"]
    figures = {f"{name}_auc": multipartite_auc(rows.labels, s, num_classes=num_classes) for name, s in scores.items()}
    for name, of_model in tprs.items():
        for fpr, of_rate in zip(fprs, of_model.swapaxes(0, 1), strict=True):
            key = f"{name}_{tpr_key(fpr)}"
            figures |= _with_bounds(key, percentile_interval(mean_over_cuts(of_rate)))
            for cut, of_cut in enumerate(of_rate.T):
                figures |= _with_bounds(f"{key}_cut_{cut}", percentile_interval(of_cut))
    return figures


def _rates(rows: ScoredRows, thresholds: np.ndarray) -> list[dict[str, Any]]:
    """FPR and TPR at the thresholds: of everyone, with column None, and then of each group."""
    columns = [(None, [None] * len(rows.labels)), *rows.groups.items()]
    return [
        {
            "column": column,
            "group": rate.group,
            "cut": rate.cut,
            "negatives": rate.negatives,
            "positives": rate.positives,
            **_with_bounds("fpr", rate.fpr),
            **_with_bounds("tpr", rate.tpr),
        }
        for column, values in columns
        for rate in group_rates(rows.labels, rows.cut_scores, thresholds, values, subjects=rows.subjects)
    ]
