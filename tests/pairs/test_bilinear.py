from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.preprocessing import normalize

from hf_cbamr.pairs import BilinearSimilarity
from hf_cbamr.pairs.bilinear import solve_bilinear

Y = np.arange(18) % 3
X = 1 + np.eye(3)[Y] + np.random.default_rng(0).normal(size=(18, 3)) / 3
FIRST, SECOND = np.array(list(combinations(range(18), 2))).T
SAME = Y[FIRST] == Y[SECOND]


@pytest.mark.parametrize(
    ("positive", "negative", "level", "expected"),
    [
        ([1, 0], [0.5, 0.5], 0.5, [0.5**0.5, -(0.5**0.5)]),
        ([1, 0], [0.5, 0.5], 0.9, [1, 0]),
        ([1, 0], [0.5, 0], 0.4, [-0.4, 0]),
        ([1, 0], [0, 0], 0.5, [1, 0]),
        ([0, 0], [0.5, 0], 0.4, [-0.4, 0]),
        ([0, 0], [0.5, 0], 0.6, [0, 0]),
    ],
)
def test_closed_form_cases(positive, negative, level, expected):
    assert solve_bilinear(np.diag(positive), np.diag(negative), level) == pytest.approx(np.diag(expected))


@pytest.mark.parametrize(("alpha", "tolerance"), [(0.2, 0), (0.2, 0.3), (0.99, 0)])
def test_agrees_with_a_numerical_solver_on_listed_pairs(alpha, tolerance):
    rows = normalize(X)

    def scores(flat):
        matrix = flat.reshape(3, 3)
        return (1 + np.einsum("ij,jk,ik->i", rows[FIRST], (matrix + matrix.T) / 2, rows[SECOND])) / 2

    constraints = {"type": "ineq", "fun": lambda a: [alpha + tolerance - scores(a)[~SAME].mean(), 1 - a @ a]}
    best = minimize(lambda a: -scores(a)[SAME].mean(), np.zeros(9), constraints=constraints, tol=1e-12).x
    model = BilinearSimilarity(alpha=alpha, tolerance=tolerance).fit(X, Y)
    assert model.similarity(X[FIRST], X[SECOND]) == pytest.approx(scores(best), abs=1e-4)


def test_score_is_exactly_symmetric():
    model = BilinearSimilarity().fit(X, Y)
    assert (model.similarity(X[FIRST], X[SECOND]) == model.similarity(X[SECOND], X[FIRST])).all()


@pytest.mark.parametrize(("options", "message"), [({"alpha": 0.01}, "the least is"), ({"tolerance": -1}, "tolerance")])
def test_impossible_levels_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        BilinearSimilarity(**options).fit(X, Y)
