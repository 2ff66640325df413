import json
import runpy
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kendalltau, rankdata
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import top_k_accuracy_score
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from hf_cbamr.label_ranking import OneVsOneRanker, kendall_distance, sample_btlp, top_k_risk

RECIPE = Path(__file__).parents[1] / "recipes" / "label_ranking.py"


class ScriptedVote(ClassifierMixin, BaseEstimator):
    """Learns which two classes it separates from the one feature, and answers from a table."""

    def __init__(self, second_wins=None):
        self.second_wins = second_wins

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.probability_ = self.second_wins[tuple(np.unique(X))]
        return self

    def predict(self, X):
        return np.full(len(X), int(self.probability_ > 0.5))


class ScriptedProbability(ScriptedVote):
    def predict_proba(self, X):
        return np.tile([1 - self.probability_, self.probability_], (len(X), 1))


def scripted_ranker(kind, second_wins):
    return OneVsOneRanker(kind(second_wins)).fit([[0], [1], [2]], ["a", "b", "c"])


@pytest.mark.slow
def test_passes_scikit_learn_checks():
    check_estimator(OneVsOneRanker(LogisticRegression()), on_skip=None)


def test_cycle_is_broken_by_summed_probabilities():
    # b beats a, c beats b, a beats c. Sums: a 0.4 + 0.7, b 0.6 + 0.1, c 0.9 + 0.3.
    ranker = scripted_ranker(ScriptedProbability, {(0, 1): 0.6, (1, 2): 0.9, (0, 2): 0.3})
    assert ranker.rank([[0]]).tolist() == [[2, 3, 1]]
    assert ranker.predict_order([[0]]).tolist() == [["c", "a", "b"]]
    assert ranker.cycle_rate([[0]]) == 1


def test_cycle_without_probabilities_is_broken_by_class_index():
    ranker = scripted_ranker(ScriptedVote, {(0, 1): 1, (1, 2): 1, (0, 2): 0})
    assert ranker.rank([[0]]).tolist() == [[1, 2, 3]]


def test_wins_outrank_probabilities():
    # a wins twice, narrowly; b has the larger sum.
    ranker = scripted_ranker(ScriptedProbability, {(0, 1): 0.49, (0, 2): 0.49, (1, 2): 0.0})
    assert ranker.rank([[0]]).tolist() == [[1, 2, 3]]
    assert ranker.cycle_rate([[0]]) == 0


def test_recovers_the_ranking_of_three_gaussians():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=20_000)
    X = rng.normal(y - 1.0)[:, None]
    ranker = OneVsOneRanker(LogisticRegression()).fit(X[:10_000], y[:10_000])
    boundaries = [-duel.intercept_[0] / duel.coef_[0, 0] for duel in ranker.estimators_]
    assert boundaries == pytest.approx([-0.5, 0, 0.5], abs=0.07)
    ranks = ranker.rank(X[10_000:])
    assert top_k_risk(y[10_000:], ranks) == pytest.approx(0.411, abs=0.015)
    assert kendall_distance(ranks, rankdata(np.abs(X[10_000:] - [-1, 0, 1]), axis=1)).mean() < 0.06


@pytest.mark.parametrize("base", [RidgeClassifier(), DecisionTreeClassifier(random_state=0), SVC(kernel="precomputed")])
def test_any_base_classifier_gives_permutations(base):
    X, y = load_iris(return_X_y=True)
    X = X @ X.T if isinstance(base, SVC) else X
    ranks = OneVsOneRanker(base).fit(X, y).rank(X)
    assert (np.sort(ranks, axis=1) == [1, 2, 3]).all()
    assert top_k_risk(y, ranks) < 0.05


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [([[0], [1]], [3, 3], "one class"), ([[0], [np.nan]], [0, 1], "NaN"), ([[0], [np.inf]], [0, 1], "infinity")],
)
def test_bad_training_data_is_refused(X, y, message):
    with pytest.raises(ValueError, match=message):
        OneVsOneRanker(LogisticRegression()).fit(X, y)


def test_btlp_matches_its_closed_forms():
    ranks = sample_btlp([0.5, 0.3, 0.2], 100_000, seed=0)
    assert (ranks == [1, 2, 3]).all(axis=1).mean() == pytest.approx(0.3, abs=0.005)
    assert (ranks[:, 0] < ranks[:, 1]).mean() == pytest.approx(0.625, abs=0.005)
    assert kendall_distance(ranks, [1, 2, 3]).mean() == pytest.approx(1.0607, abs=0.01)
    best = np.tile([1, 2, 3], (len(ranks), 1))
    assert [top_k_risk(ranks.argmin(axis=1), best, k) for k in (1, 2, 3)] == pytest.approx([0.5, 0.2, 0], abs=0.005)


def test_btlp_puts_weightless_labels_last_in_random_order():
    ranks = sample_btlp([[0, 1, 0], [1, 0, 0]], 2000, seed=0)
    assert ranks.mean(axis=0) == pytest.approx(np.array([[2.5, 1, 2.5], [1, 2.5, 2.5]]), abs=0.05)


def test_kendall_distance_agrees_with_scipy():
    reference = [2, 4, 1, 3]
    ranks = list(permutations([1, 2, 3, 4]))
    expected = [3 * (1 - kendalltau(rank, reference).statistic) for rank in ranks]
    assert kendall_distance(ranks, reference) == pytest.approx(expected)
    assert kendall_distance(np.arange(1, 8), np.arange(7, 0, -1)) == 21


def test_top_k_risk_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels, scores = np.array(list("abcde")), rng.random((200, 5))
    y = rng.choice(labels, 200)
    risk = top_k_risk(y, rankdata(-scores, axis=1)[:, ::-1], 2, labels=labels[::-1])
    assert risk == pytest.approx(1 - top_k_accuracy_score(y, scores, k=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample_btlp([1, -1]), "Negative"),
        (lambda: sample_btlp([0, 0]), "all zeros"),
        (lambda: kendall_distance([0, 1, 2], [1, 2, 3]), "permutations of 1 to 3"),
        (lambda: kendall_distance([1, 2], [1, 2, 3]), "2 and 3 labels"),
        (lambda: top_k_risk([0], [[1, 2]], 0), "at least 1"),
        (lambda: top_k_risk([0, 1], [[1, 2]]), "one row of ranks"),
        (lambda: top_k_risk(["cat"], [[1, 2]]), "classes_"),
    ],
)
def test_bad_rankings_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_recipe_compares_both_rankers(tmp_path):
    runpy.run_path(str(RECIPE))["main"](["--dataset", "wine", "--output_dir", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert min(results["test_top_1"], results["multinomial_top_1"]) > 0.9
    assert results["test_top_3"] == results["test_top_5"] == 1


def test_features_are_left_to_the_estimator():
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    y = np.arange(60) % 3
    words = np.array(["red", "green", "blue"])[y].tolist()
    assert OneVsOneRanker(make_pipeline(TfidfVectorizer(), LogisticRegression())).fit(words, y).score(words, y) == 1


def test_labels_that_could_start_at_0_or_at_1_must_be_named():
    ranks = [[1, 2, 3], [2, 1, 3]]
    with pytest.raises(ValueError, match="Pass labels"):
        top_k_risk([1, 2], ranks)
    assert top_k_risk([1, 2], ranks, labels=[1, 2, 3]) == 0
