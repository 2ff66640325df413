import numpy as np
import pytest
from scipy import stats

from hf_cbamr import tpr_at_fpr
from hf_cbamr.metrics import group_rates, paired_interval, tpr_interval
from hf_cbamr.metrics.intervals import resample_tpr


def test_each_resample_is_the_metric_on_the_drawn_subjects():
    rng = np.random.default_rng(0)
    labels, subjects = rng.integers(3, size=300), np.arange(300) % 9
    scores = (labels[:, None] + rng.normal(size=(300, 2))).round(1)
    tprs = resample_tpr(labels, [scores], [0.05, 0.2], subjects=subjects, num_resamples=5, seed=7)
    draws = np.random.default_rng(7)
    for resample in tprs[1:, 0]:
        rows = np.concatenate([np.flatnonzero(subjects == subject) for subject in draws.integers(9, size=9)])
        assert resample == pytest.approx(
            np.array([tpr_at_fpr(labels[rows], scores[rows], a).cut_tpr for a in (0.05, 0.2)])
        )
    assert tprs[0, 0, 0] == pytest.approx(tpr_at_fpr(labels, scores, 0.05).cut_tpr)


@pytest.mark.slow
def test_intervals_cover_the_true_rate():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 400)
    truth = stats.norm.sf(stats.norm.isf(0.1) - 1.5)
    intervals = [tpr_interval(labels, 1.5 * labels + rng.normal(size=800), 0.1, num_resamples=200) for _ in range(150)]
    assert 0.89 <= np.mean([low <= truth <= high for _, low, high in intervals]) <= 0.995


def test_repeated_rows_narrow_an_interval_only_without_subjects():
    labels = np.repeat([0, 1], 300)
    scores = labels + np.random.default_rng(0).normal(size=600)
    once, by_row, by_subject = (
        np.ptp(tpr_interval(np.tile(labels, n), np.tile(scores, n), 0.2, subjects=subjects, num_resamples=400)[1:])
        for n, subjects in ((1, None), (9, None), (9, np.tile(np.arange(600), 9)))
    )
    assert by_subject == pytest.approx(once, rel=0.2) and by_row < once / 2


def test_paired_intervals():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 500)
    weak = labels + rng.normal(size=1000)
    assert paired_interval(labels, weak, 3 * weak + 1, 0.1) == (0, 0, 0)
    lead = paired_interval(labels, weak + 0.2 * labels, weak, 0.1)
    assert lead.estimate == pytest.approx(
        tpr_at_fpr(labels, weak + 0.2 * labels, 0.1).tpr - tpr_at_fpr(labels, weak, 0.1).tpr
    )
    assert 0 < lead.low < lead.estimate < lead.high


def test_group_rates_have_exact_bounds_and_keep_missing_groups():
    labels, scores = [0] * 10 + [1, 1, 0], [1] * 3 + [0] * 7 + [1, 0, 1]
    known, missing = group_rates(labels, scores, [0.5], ["a"] * 12 + [float("nan")])
    assert known.fpr == pytest.approx((0.3, *stats.binomtest(3, 10).proportion_ci(method="exact")))
    assert known.tpr.estimate == 0.5
    assert (missing.group, missing.fpr.estimate, missing.tpr[1:]) == (None, 1, (0, 1)) and np.isnan(
        missing.tpr.estimate
    )


def test_group_rates_count_a_subject_once():
    [rate] = group_rates([0, 0, 0, 1], [1, 1, 0, 1], 0.5, list("aaaa"), subjects=list("xxyz"))
    assert (rate.negatives, rate.fpr.estimate) == (2, 0.5)


@pytest.mark.parametrize("digits", [8, 1])
def test_resampling_blocks_gives_the_interval_of_resampling_subjects(digits, monkeypatch):
    rng = np.random.default_rng(0)
    labels, subjects = rng.integers(3, size=12_000), np.arange(12_000) // 2
    scores = (rng.normal(labels) + rng.normal(size=6000)[subjects]).round(digits)
    exact = tpr_interval(labels, scores, 0.05, subjects=subjects)
    monkeypatch.setattr("hf_cbamr.metrics.intervals._MOST_SUBJECTS", 100)
    assert tpr_interval(labels, scores, 0.05, subjects=subjects) == pytest.approx(
        exact, abs=0.15 * (exact.high - exact.low)
    )
