import itertools

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hf_cbamr.metrics import UndefinedCutWarning, multipartite_auc, partial_auc

RNG = np.random.default_rng(0)
LABELS = RNG.choice([0, 1, 3, 4], 400)
SCORES = (LABELS[:, None] + 2 * RNG.normal(size=(400, 4))).round()


def pair_auc(low, high, column):
    rows = np.isin(LABELS, [low, high])
    return roc_auc_score(LABELS[rows] == high, SCORES[rows, column])


def test_multipartite_auc_is_the_mean_over_pairs_of_classes():
    pairs = list(itertools.combinations([0, 1, 3, 4], 2))
    assert multipartite_auc(LABELS, SCORES[:, 0]) == pytest.approx(np.mean([pair_auc(*pair, 0) for pair in pairs]))
    per_cut = [np.mean([pair_auc(*pair, cut) for cut in range(*pair)]) for pair in pairs]
    assert multipartite_auc(LABELS, SCORES) == pytest.approx(np.mean(per_cut))


@pytest.mark.parametrize("size", range(1, 60, 4))
def test_a_perfect_score_has_an_auc_of_exactly_one(size):
    labels = np.repeat([0, 1, 2], [7, size, 3 * size + 1])
    assert multipartite_auc(labels, labels) == 1


def test_one_class_has_no_auc():
    with pytest.warns(UndefinedCutWarning):
        assert np.isnan(multipartite_auc([1, 1], [0, 1]))


@pytest.mark.parametrize("max_fpr", [0.01, 0.2, 0.9])
def test_partial_auc_matches_scikit_learn(max_fpr):
    expected = np.mean([roc_auc_score(cut < LABELS, SCORES[:, cut], max_fpr=max_fpr) for cut in range(4)])
    assert partial_auc(LABELS, SCORES, max_fpr, standardized=True) == pytest.approx(expected)


def test_partial_auc_keeps_its_last_strip():
    labels, scores = [1, 0, 1, 0], [0.4, 0.3, 0.2, 0.1]
    assert partial_auc(labels, scores, 0.2) == pytest.approx(0.1)
    assert partial_auc(labels, scores, 0.2, standardized=True) == pytest.approx(0.7222, abs=1e-4)
