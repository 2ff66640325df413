import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from support.worlds import WORLDS, World

from hf_cbamr import calibrate, cut_scores, tpr_at_fpr
from hf_cbamr.metrics import Calibration, FewNegativesWarning
from hf_cbamr.metrics.budget import Budget, rates_by_name
from hf_cbamr.metrics.risk import errors_per_order, share_by_need
from hf_cbamr.metrics.thresholds import set_thresholds

pytestmark = pytest.mark.slow

TRIALS = 300


def rows_of(world, count=3000, seed=0):
    labels, scores, _ = world.draw(np.random.default_rng(seed), count)
    return labels.ravel(), scores.reshape(-1, 3)


def recall(labels, is_above):
    return np.array([is_above[labels > cut, cut].mean() for cut in range(3)])


def above(grades):
    return grades[:, None] > np.arange(3)


@pytest.mark.parametrize("name", WORLDS)
def test_every_certified_mode_keeps_its_confidence(name):
    broken = WORLDS[name].overshoots(TRIALS)
    assert stats.binomtest(broken, TRIALS, 0.05, alternative="greater").pvalue > 0.001


def test_the_simulation_catches_thresholds_without_a_margin_of_safety():
    assert World(options={"confidence": 0.3}).overshoots(100) > 20


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4000), st.sampled_from([0.003, 0.01, 0.05, 0.4])), min_size=1, max_size=6))
@pytest.mark.parametrize("max_orders", [1, 4])
def test_the_risk_is_never_overspent_and_certifies_as_many_as_equal_shares(max_orders, promises):
    sizes, rates = map(np.array, zip(*promises, strict=True))
    errors, kept, orders = share_by_need(sizes, rates, 0.05, max_orders)
    for single in (False, True):
        plans = zip(sizes.tolist(), kept, errors, orders, strict=True)
        risks = [
            stats.binom.cdf(errors_per_order(n, a, c, m, 1 if single else m), n, a).sum() for n, a, c, m in plans if n
        ]
        assert sum(risks) <= 0.05 + 1e-9
    assert (kept >= rates).all() and (kept == rates).sum() >= ((1 - rates) ** sizes <= 0.05 / len(sizes)).sum()


def test_the_plan_is_the_best_of_all_plans():
    sizes, rates = np.array([500, 1500, 4000]), np.full(3, 0.01)
    plans = np.array(list(itertools.product(range(5), range(15), range(40))))
    best = np.log(0.5 + plans[stats.binom.cdf(plans, sizes, rates).sum(axis=1) <= 0.05]).sum(axis=1).max()
    assert np.log(0.5 + share_by_need(sizes, rates, 0.05).errors).sum() == pytest.approx(best)


def test_a_scarce_cut_gets_the_risk_that_the_others_do_not_need():
    labels = np.repeat([0, 1, 2, 3], [360, 3000, 3000, 10])  # an equal share would need 408
    assert calibrate(labels, labels).certified.all() and calibrate(labels, labels, [0.01] * 3).certified.all()


@pytest.mark.parametrize("signal", [(0, 1.5, 1.5), (1.5, 0, 1.5), (1.5, 1.5, 0)])
def test_a_useless_cut_erases_no_other(signal):
    (labels, scores), (truth, new) = (rows_of(World(signal=signal), 6000, seed) for seed in (0, 1))
    alone = recall(truth, calibrate(labels, scores, 0.03, grading="chained").flags(new))
    nested = recall(truth, above(calibrate(labels, scores, 0.03, grading="nested").grades(new)))
    assert (nested > alone - 0.03).all() and np.sort(alone)[1] > 0.4


def test_cuts_that_are_off_spend_no_risk_and_are_skipped():
    labels, scores = rows_of(World())
    calibration = calibrate(labels, scores, [None, 0.05, None], grading="nested")
    assert calibration.thresholds[1] == calibrate(labels > 1, scores[:, 1], 0.05).thresholds[0]
    assert calibration.certified.tolist() == [False, True, False] and not calibration.flags(scores)[:, ::2].any()
    assert calibration.grades(scores).tolist() == (2 * (scores[:, 1] > calibration.thresholds[1])).tolist()


def test_capping_misses_mirrors_capping_false_positives():
    labels, scores = rows_of(World())
    low, high = calibrate(labels, scores, None, fnr=[0.02, 0.05, 0.1], grading="nested").grade_bounds(scores)
    mirror = calibrate(3 - labels, -scores[:, ::-1], [0.1, 0.05, 0.02], grading="nested")
    assert not low.any() and (high == 3 - mirror.grades(-scores[:, ::-1])).all()
    assert (calibrate(labels, scores).grade_bounds(scores)[1] == 3).all()


def test_bounds_that_would_cross_are_closed():
    labels, scores = rows_of(World(signal=(9, 9, 9)))
    low, high = (calibration := calibrate(labels, scores, 0.2, fnr=0.2)).grade_bounds(scores)
    assert (low == high).all() and (low == calibration.grades(scores)).all()


def test_a_cut_is_certified_only_if_both_sides_are():
    labels = np.repeat([0, 1], [500, 5])
    with pytest.warns(FewNegativesWarning, match=r"\[5\] independent positives"):
        assert not calibrate(labels, labels, 0.05, fnr=0.05, allow_uncertified=True).certified[0]


def test_each_rate_names_the_rows_that_it_needs_itself():
    labels = np.repeat([0, 1], [5000, 20])
    with pytest.warns(FewNegativesWarning, match="needs 72"):  # 0.95 ** 72 < 0.05 / 2 < 0.95 ** 71
        assert calibrate(labels, labels, 0.01, fnr=0.05, allow_uncertified=True).negatives_needed == 368


def test_each_class_is_protected_and_an_absent_one_is_not_certified():
    labels, scores = rows_of(World(shares=(0.85, 0.05, 0.05, 0.05)), 8000)
    pooled, each = (calibrate(labels, scores, 0.05, groups=groups).flags(scores) for groups in (None, labels))
    assert each[labels == 2, 2].mean() <= 0.05 < 0.3 < pooled[labels == 2, 2].mean()
    with pytest.warns(FewNegativesWarning, match="in some class"):
        few = calibrate(
            labels[labels != 1], scores[labels != 1], 0.05, groups=labels[labels != 1], allow_uncertified=True
        )
    assert few.certified.tolist() == [True, False, False]


def test_a_repeated_input_is_an_error_each_time_and_evidence_once():
    scores, subjects = np.r_[np.arange(200), [999] * 50], np.r_[np.arange(200), [200] * 50]
    options = {"subjects": subjects, "repeats": np.r_[[0] * 200, np.arange(50)].astype(int)}
    calibration = set_thresholds(Budget(0.1), np.zeros(250), scores, **options)
    assert (calibration.thresholds[0], calibration.negatives[0]) == (999, 201)


@pytest.mark.parametrize("name", WORLDS)
def test_every_mode_survives_strict_json(name):
    world = WORLDS[name]
    calibration, scores = world.calibration(*world.draw(np.random.default_rng(0), world.subjects)), rows_of(world)[1]
    loaded = Calibration.from_dict(json.loads(json.dumps(calibration.to_dict(), allow_nan=False)))
    assert loaded.to_dict() == calibration.to_dict() and loaded.to_dict()["format_version"] == 2
    np.testing.assert_array_equal(loaded.grade_bounds(scores), calibration.grade_bounds(scores))


def test_cuts_are_named_by_the_lowest_class_that_they_flag():
    labels = ["None", "Mild", "Moderate", "Severe"]
    assert rates_by_name(labels, ["severe", "Mild"], [0.01, 0.05], "--fpr") == (0.05, None, 0.01)
    for cuts, rates, words in [(["None"], 0.1, "Mild, Moderate, Severe"), (["Mild"], [0.1, 0.2], "2 rates for 1")]:
        with pytest.raises(ValueError, match=words):
            rates_by_name(labels, cuts, rates, "--fpr")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fpr": [None] * 3}, "switched off"),
        ({"fnr": [0.1]}, "fnr has 1 rates"),
        ({"grading": "x"}, "chained or nested"),
    ],
)
def test_a_wrong_budget_is_explained(options, words):
    with pytest.raises(ValueError, match=words):
        calibrate(*rows_of(World()), **options)


def test_cut_scores_are_the_log_odds_of_the_higher_classes():
    labels, features = rows_of(World())
    model = LogisticRegression().fit(features, labels)
    expected = special.logit(1 - model.predict_proba(features).cumsum(axis=1)[:, :3])
    for outputs in (model.predict_proba(features), model.decision_function(features)):
        np.testing.assert_allclose(cut_scores(outputs), expected, atol=1e-6)
    assert np.isfinite(cut_scores([[1.0, 0.0], [0.0, 1.0]])).all()


@pytest.mark.parametrize("function", [calibrate, tpr_at_fpr])
def test_class_logits_are_never_calibrated_and_are_measured_only_with_a_warning(function):
    labels, features = rows_of(World())
    with pytest.raises(ValueError, match=r"logits of 4 classes.*cut_scores"):
        function(labels, LogisticRegression().fit(features, labels).decision_function(features))
    with pytest.raises(ValueError, match="cut_scores") if function is calibrate else pytest.warns(match="cut_scores"):
        function(labels, np.c_[features, labels])
