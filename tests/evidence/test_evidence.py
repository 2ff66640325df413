import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from support.rankers import random_rows

from hf_cbamr.evidence.measure import measure
from hf_cbamr.evidence.results import Results
from hf_cbamr.metrics import UndefinedCutWarning, calibrate, paired_interval, tpr_at_fpr, tpr_interval
from hf_cbamr.report.tables import format_results, group_tables


def interval(results, key):
    return pytest.approx((results[key], results[f"{key}_low"], results[f"{key}_high"]))


@pytest.fixture
def calibration():
    rows = random_rows(3000, seed=9)
    return calibrate(rows.labels, rows.cut_scores, 0.1, grading="chained")


def test_flat_keys_are_the_public_metrics(calibration):
    subjects = [str(row // 2) for row in range(600)]
    rows, baseline = random_rows(subjects=subjects), random_rows(seed=1)
    results = measure(rows, calibration, [0.03], baseline=baseline, num_resamples=200).to_dict()
    options = {"subjects": subjects, "num_resamples": 200}
    assert results["fprs"] == [0.03, 0.1] and results["test_subjects"] == 300
    for fpr in results["fprs"]:
        assert tuple(tpr_interval(rows.labels, rows.cut_scores, fpr, **options)) == interval(results, f"test_tpr@{fpr}")
        difference = paired_interval(rows.labels, rows.cut_scores, baseline.cut_scores, fpr, **options)
        assert tuple(difference) == interval(results, f"difference_tpr@{fpr}")
        assert results[f"test_tpr@{fpr}_cut_1"] == tpr_at_fpr(rows.labels, rows.cut_scores, fpr).cut_tpr[1]


def test_rates_are_counted_at_the_shipped_thresholds(calibration):
    sites = np.array(["a", "b", None, "b"] * 150)
    rows = random_rows(groups={"site": sites.tolist()})
    results = measure(rows, calibration, num_resamples=10).to_dict()
    assert len(results["rates"]) == 2 + 3 * 2
    for rate in results["rates"]:
        cut, members = rate["cut"], rate["column"] is None or sites == rate["group"]
        flagged = rows.cut_scores[members & (rows.labels <= cut), cut] > calibration.thresholds[cut]
        exact = binomtest(flagged.sum(), len(flagged)).proportion_ci()
        assert (flagged.mean(), *exact) == interval(rate, "fpr")
    by_hand = np.mean([np.mean(rows.sides(cut)[1] > calibration.thresholds[cut]) for cut in range(2)])
    assert results["test_tpr_at_thresholds"] == pytest.approx(by_hand)


def test_groups_get_a_verdict(calibration):
    rows = random_rows(900, groups={"site": ["low"] * 420 + ["high"] * 420 + ["small"] * 60})
    shift = np.repeat([-3, 3, -3], [420, 420, 60])[:, None]
    results = measure(replace(rows, cut_scores=rows.cut_scores + shift), calibration, num_resamples=10)
    verdicts = {row[1]: row[-1] for row in group_tables(results)["site"][0].rows[:3]}
    assert verdicts == {"low": "within budget", "high": "over budget", "small": "too few to judge"}
    assert "clearly over budget at cut 0, 1" in " ".join(format_results(results).split())
    assert "over budget" not in format_results(measure(rows, calibration, num_resamples=10))


def test_an_undefined_cut_is_null_and_never_zero(calibration):
    rows = random_rows()
    with pytest.warns(UndefinedCutWarning):
        measured = measure(replace(rows, labels=rows.labels % 2), calibration, num_resamples=10)
    results = measured.to_dict()
    assert results["test_tpr@0.1_cut_1"] is None and results["test_tpr@0.1"] == results["test_tpr@0.1_cut_0"]
    assert json.loads(json.dumps(results, allow_nan=False)) == results
    assert "n/a" in format_results(measured) and Results.from_dict(results).to_dict() == results
