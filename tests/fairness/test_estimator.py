import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from support.fair_data import disc, square

from hf_cbamr.fairness import FairScorer, auc_gap, roc_gap


def fit_linear(distribution, **settings):
    """Return the AUC on fresh rows, and those rows as the measures take them."""
    x, labels, groups = distribution(10_000, seed=0)
    scorer = FairScorer(hidden_layers=0, learning_rate=0.02, max_iter=600, random_state=0, **settings)
    scorer.fit(x, labels, sensitive_features=groups)
    x, labels, groups = distribution(100_000, seed=1)
    return scorer.score(x, labels), (labels, scorer.decision_function(x), groups)


@pytest.mark.slow
def test_square_without_a_constraint_finds_the_unfair_optimum():
    auc, rows = fit_linear(square, constraint=None)
    assert auc == pytest.approx(0.788, abs=0.005)
    assert auc_gap(*rows, "intra_group") == pytest.approx(-0.273, abs=0.03)


@pytest.mark.parametrize("validation_fraction", [0, 0.4])
@pytest.mark.slow
def test_square(validation_fraction):
    auc, rows = fit_linear(square, constraint="intra_group", weight=1, validation_fraction=validation_fraction)
    assert auc > 0.71 and abs(auc_gap(*rows, "intra_group")) < 0.07


@pytest.mark.parametrize("validation_fraction", [0, 0.4])
@pytest.mark.slow
def test_disc(validation_fraction):
    auc, rows = fit_linear(disc, fprs=[0.75], tprs=[], weight=1, validation_fraction=validation_fraction)
    assert auc > 0.73 and abs(roc_gap(*rows, 0.75)) < 0.06


@pytest.mark.slow
def test_three_groups_each_match_the_rest():
    def shifted_groups(size, seed):
        rng = np.random.default_rng(seed)
        groups = rng.integers(3, size=size)
        labels = rng.binomial(1, 0.3 + 0.2 * groups)
        return np.column_stack([rng.normal(labels + groups), np.eye(3)[groups]]), labels, groups

    _, rows = fit_linear(shifted_groups, fprs=[0.1], tprs=[])
    assert max(abs(roc_gap(*rows, 0.1, group=group)) for group in range(3)) < 0.03


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.slow
def test_scikit_learn_conventions():
    scorer = FairScorer(constraint=None, hidden_layers=0, max_iter=20, batch_size=32, learning_rate=0.3)
    check_estimator(scorer, expected_failed_checks={"check_classifiers_classes": "Its names show no order."})


def test_the_positive_class_never_comes_from_the_alphabet():
    X = np.linspace(-1, 1, 60)[:, None]
    names, scorer = (
        np.where(X[:, 0] > 0.5, "fraud", "ok"),
        FairScorer(constraint=None, hidden_layers=0, max_iter=100, learning_rate=0.3, random_state=0),
    )
    with pytest.raises(ValueError, match="which class is the positive one"):
        scorer.fit(X, names)
    scorer.fit(X, pd.Series(pd.Categorical(names, ["ok", "fraud"], ordered=True)))
    assert scorer.classes_.tolist() == ["ok", "fraud"] and scorer.predict([[-1], [1]]).tolist() == ["ok", "fraud"]


@pytest.mark.parametrize(
    "name",
    [
        lambda ranks: np.array(["low", "high"])[ranks],
        lambda ranks: np.array(["9", "10"])[ranks],
        lambda ranks: pd.Series(pd.Categorical.from_codes(ranks, ["ok", "fraud"], ordered=True)),
        lambda ranks: pd.Series(pd.Categorical.from_codes(ranks, [5, 1], ordered=True)),
        lambda ranks: ranks.astype(bool),
        lambda ranks: 2 * ranks - 1,
    ],
)
def test_every_method_agrees_on_the_positive_class(name):
    x, ranks, _ = square(300, seed=0)
    settings = {"constraint": None, "hidden_layers": 0, "max_iter": 20, "learning_rate": 0.3, "random_state": 0}
    expected = FairScorer(**settings).fit(x, ranks)
    scorer = FairScorer(**settings).fit(x, name(ranks))
    assert np.array_equal(scorer.decision_function(x), expected.decision_function(x))
    assert list(scorer.predict(x)) == list(name(expected.predict(x)))
    assert scorer.score(x, name(ranks)) == roc_auc_score(ranks, expected.decision_function(x)) > 0.7
    with pytest.raises(ValueError, match="fitted on the classes"):
        scorer.score(x, ranks + 7)


@pytest.mark.parametrize(("name", "meaning"), [("none", None), ("auc", "bpsn")])
def test_the_names_in_the_table_of_results_are_constraints(name, meaning):
    x, labels, groups = square(600, seed=0)
    named, meant = (
        FairScorer(constraint=one, max_iter=15, random_state=0).fit(x, labels, sensitive_features=groups)
        for one in (name, meaning)
    )
    assert np.array_equal(named.decision_function(x), meant.decision_function(x))


def test_a_pipeline_routes_named_groups_and_predicts_without_them():
    x, labels, groups = square(2000, seed=0)
    table, labels = pd.DataFrame(x, columns=["a", "b"]), np.array(["no", "yes"])[labels]
    groups = pd.Series(groups).map({0: "few", 1: "many"}).mask(np.arange(2000) == 0)
    scorer = FairScorer(constraint=np.ones(5), max_iter=40, fpr=0.1, validation_fraction=0.4, random_state=0)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(SimpleImputer(), scorer.set_fit_request(sensitive_features=True))
        assert cross_val_score(pipeline, table, labels, cv=2, params={"sensitive_features": groups}).min() > 0.6
    random_state = torch.get_rng_state()
    predicted = pickle.loads(pickle.dumps(scorer.fit(table, labels, sensitive_features=groups))).predict(table)
    assert np.mean(predicted[labels == "no"] == "yes") == pytest.approx(0.1, abs=0.001)
    assert torch.equal(random_state, torch.get_rng_state())


def test_mistakes_are_named():
    x, labels, groups = square(400, seed=0)
    tiny_group = np.arange(400) < 10
    for message, settings, features in [
        ("sensitive_features", {}, None),
        ("two groups", {}, np.zeros(400)),
        ("'True' has . negatives", {}, tiny_group),
        ("'True' has . negatives", {"constraint": "xauc"}, tiny_group),
        ("Unknown AUC constraint", {"constraint": "parity"}, groups),
        ("validation_fraction", {"validation_fraction": 1}, groups),
        ("max_iter", {"max_iter": 0}, groups),
    ]:
        with pytest.raises(ValueError, match=message):
            FairScorer(**settings).fit(x, labels, sensitive_features=features)
