import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import GridSearchCV, train_test_split

from hf_cbamr.pairs import BilinearSimilarity, TreeRank


def from_features(distances, sums):
    return (sums + distances) / 2, (sums - distances) / 2


def auc(model, first, second, same):
    return roc_auc_score(same, model.similarity(first, second))


@pytest.fixture
def intervals():
    """Four distances, with positive masses .4, .3, .2, .1 and negative masses reversed."""
    distances = np.repeat([1.0, 2, 3, 4, 1, 2, 3, 4], [4, 3, 2, 1, 1, 2, 3, 4])[:, None]
    return *from_features(distances, 0), np.arange(20) < 10


@pytest.fixture(scope="module")
def wine():
    X, y = load_wine(return_X_y=True)
    return train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_depth": 1}, 0.70),
        ({"max_depth": 2}, 0.75),
        ({"max_depth": 9}, 0.75),
        ({"min_gain": 0.04}, 0.75),
        ({"min_gain": 0.1}, 0.70),
        ({"min_gain": 0.5}, 0.5),
        ({"max_fpr": 0.2}, 0.725),
        ({"max_fpr": 0.3}, 0.75),
    ],
)
def test_four_intervals(intervals, options, expected):
    assert auc(TreeRank(**options).fit_pairs(*intervals), *intervals) == pytest.approx(expected)


def test_leaves_score_by_their_place(intervals):
    scores = TreeRank().fit_pairs(*intervals).similarity(*from_features(np.arange(1.0, 5)[:, None], 0))
    assert scores.tolist() == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("seed", range(10))
def test_stump_is_the_best_of_all_thresholds(seed):
    rng = np.random.default_rng(seed)
    features, same = rng.random((80, 4)), rng.random(80) < 0.2
    pairs = *from_features(features[:, :2], features[:, 2:]), same
    best = max(np.abs(np.subtract(*roc_curve(same, column)[:2])).max() for column in features.T)
    assert auc(TreeRank(max_depth=1).fit_pairs(*pairs), *pairs) == pytest.approx(0.5 + best / 2)


def test_tree_splitter_unites_leaves_that_are_apart():
    pairs = *from_features(np.array([[1.0], [2], [3]]), 0), [True, False, True]
    assert auc(TreeRank(max_depth=1).fit_pairs(*pairs), *pairs) == 0.75
    assert auc(TreeRank(max_depth=1, splitter_depth=2).fit_pairs(*pairs), *pairs) == 1


@pytest.mark.slow
def test_cross_validation_prunes_noise():
    rng = np.random.default_rng(0)
    first, second = rng.random((2, 6000, 3))
    same = rng.random(6000) < np.where(np.abs(first - second)[:, 0] < 0.3, 0.8, 0.2)
    train, test = (first[:1000], second[:1000], same[:1000]), (first[1000:], second[1000:], same[1000:])
    full, pruned = (TreeRank(cv=cv, random_state=0).fit_pairs(*train) for cv in (None, 3))
    assert len(np.unique(pruned.similarity(*test[:2]))) < len(np.unique(full.similarity(*test[:2]))) / 2
    assert auc(pruned, *test) > 0.78


@pytest.mark.slow
def test_bagging_beats_one_tree_and_is_symmetric_and_repeatable(wine):
    train, test, y_train, y_test = wine
    options = {"n_estimators": 10, "max_features": "sqrt", "max_pairs": 1000, "max_depth": 4, "random_state": 0}
    forest = TreeRank(**options).fit(train, y_train)
    assert forest.score(test, y_test) > max(
        0.9, TreeRank(max_depth=4, random_state=0).fit(train, y_train).score(test, y_test)
    )
    again = pickle.loads(pickle.dumps(TreeRank(**options, n_jobs=2).fit(train, y_train)))
    assert (forest.similarity(train, test) == again.similarity(test, train)).all()


def test_works_in_a_grid_search(wine):
    train, _, y_train, _ = wine
    search = GridSearchCV(TreeRank(max_depth=3, random_state=0), {"min_gain": [2.0, 0.0]}, cv=2).fit(train, y_train)
    assert search.best_params_ == {"min_gain": 0.0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TreeRank().fit(np.eye(3), [0, 1, 2]), "no positive pair"),
        (lambda: TreeRank().fit(np.eye(3), [0, 0, 0]), "one identity"),
        (lambda: TreeRank().fit([[0], [np.nan], [1]], [0, 0, 1]), "NaN or infinite"),
        (lambda: TreeRank().fit([[0], [1e300], [1]], [0, 0, 1]), "too large"),
        (lambda: TreeRank(cv=3).fit(np.eye(3), [0, 0, 1]), "No fold"),
        (lambda: TreeRank(max_depth=0).fit(np.eye(3), [0, 0, 1]), "max_depth"),
        (lambda: TreeRank(max_features=4).fit(np.eye(3), [0, 0, 1]), "only 3 features"),
        (lambda: TreeRank().fit(np.eye(3), [0, 0, 1]).similarity([[1]], [[1]]), "fitted on 3"),
        (lambda: TreeRank().fit_pairs(np.eye(2), np.eye(2), [0, 0]), "no positive pair"),
        (lambda: TreeRank().fit_pairs(np.eye(2), np.eye(2), [1, -1]), "true or false"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unfitted_estimator_says_so():
    with pytest.raises(NotFittedError):
        TreeRank().similarity([[1]], [[1]])


@pytest.mark.parametrize("estimator", [BilinearSimilarity(), TreeRank(max_depth=1, random_state=0)])
def test_the_names_of_features_are_kept_and_checked(estimator):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))
    assert estimator.fit(frame, np.arange(40) // 4).feature_names_in_.tolist() == list("abc")
    with warnings.catch_warnings(action="error"):
        estimator.score(frame, np.arange(40) // 4)
    with pytest.raises(ValueError, match="same order"):
        estimator.similarity(frame, frame[list("cba")])
