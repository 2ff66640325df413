from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import chisquare, norm
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

from hf_cbamr.metrics import FewNegativesWarning, tpr_at_fpr
from hf_cbamr.pairs import bootstrap, calibrate_pairs, evaluate_pairs, scoring
from hf_cbamr.pairs.items import Items
from hf_cbamr.pairs.verifier import explain_rates


def people(sizes, seed=0, noise=0.8, width=8):
    rng = np.random.default_rng(seed)
    identities = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centres = rng.normal(size=(len(sizes), width))
    return centres[identities] + noise * rng.normal(size=(len(identities), width)), identities


def listed(matrix, identities):
    first, second = np.triu_indices(len(identities), 1)
    return identities[first] == identities[second], matrix[first, second]


def closeness(first, second):
    return -np.abs(first - second).sum(axis=1)


@pytest.mark.parametrize("block_size", [1, 150, 2**22])
@pytest.mark.parametrize("sizes", [[1, 9, 2, 1, 1, 20, 3, 7], [30, 25]])
@pytest.mark.parametrize("fpr", [0.01, 0.29, 0.9])
def test_blocks_equal_the_metric_on_listed_pairs(monkeypatch, block_size, sizes, fpr):
    monkeypatch.setattr(scoring, "BLOCK_SIZE", block_size)
    X, y = people(sizes)
    same, scores = listed(cosine_similarity(X), y)
    point = evaluate_pairs(X, y, fpr, num_resamples=5)
    expected = tpr_at_fpr(same, scores, fpr)
    assert (point.tpr, point.observed_fpr) == (expected.tpr, expected.cut_fpr[0])
    assert (point.positives, point.negatives) == (same.sum(), (~same).sum())
    assert point.threshold == pytest.approx(expected.thresholds[0], abs=1e-7)
    assert point.auc == pytest.approx(roc_auc_score(same, scores))


@pytest.mark.parametrize("block_size", [64, 2**22])
def test_own_similarity_with_ties(monkeypatch, block_size):
    monkeypatch.setattr(scoring, "BLOCK_SIZE", block_size)
    X, y = people([6] * 8, width=2)
    X = X.round()
    same, scores = listed(-np.abs(X[:, None] - X).sum(axis=2), y)
    point = evaluate_pairs(X, [f"p{i}" for i in y], 0.2, similarity=closeness)
    expected = tpr_at_fpr(same, scores, 0.2)
    assert (point.tpr, point.observed_fpr, point.threshold) == (expected.tpr, *expected.cut_fpr, *expected.thresholds)
    assert point.auc == pytest.approx(roc_auc_score(same, scores))


@pytest.mark.parametrize("sampling", [{}, {"num_negatives": 500}, {"num_tuples": 5}])
def test_collapsed_embeddings_verify_nobody(sampling):
    X = np.tile(np.random.default_rng(0).normal(size=333).astype(np.float32), (150, 1))
    point = evaluate_pairs(X, np.arange(150) % 50, num_resamples=20, **sampling)
    assert (point.tpr, point.observed_fpr, point.auc, point.interval.high) == (0, 0, 0.5, 0)


def test_cosine_ignores_extreme_scales():
    X, y = people([5] * 6)
    assert evaluate_pairs(X * 2.0**600, y) == evaluate_pairs(X * 2.0**-600, y) == evaluate_pairs(X, y)


def test_optimal_score_reaches_its_known_roc_curve():
    rng = np.random.default_rng(0)
    x = rng.random((2000, 1))
    y = rng.random(2000) < x[:, 0]
    for fpr, tpr in [(0.01, 0.0694), (0.1, 0.2868), (0.375, 0.625)]:
        point = evaluate_pairs(
            2 * x - 1, y, fpr, similarity=lambda a, b: (a * b)[:, 0], num_negatives=50_000, num_resamples=0
        )
        assert point.tpr == pytest.approx(tpr, abs=0.024)


@pytest.mark.parametrize("same", [True, False])
def test_pairs_are_sampled_uniformly(same):
    items = Items.group(*people([1, 5, 2, 3]))
    sample = items.sample_positives if same else items.sample_negatives
    counts = Counter(map(tuple, np.sort(sample(200_000, np.random.default_rng(0)), axis=0).T.tolist()))
    assert set(counts) == {
        (i, j) for i, j in combinations(range(11), 2) if (items.identity[i] == items.identity[j]) == same
    }
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_tuples_weight_pairs_of_identities_equally():
    X, y = people([40, 2, 3, 2], noise=1.5)
    same, scores = listed(cosine_similarity(X), y)
    _, weights = listed(1 / np.outer(*[np.bincount(y)[y]] * 2), y)
    expected = roc_auc_score(same, scores, sample_weight=np.where(same, 1, weights))
    point = evaluate_pairs(X, y, num_tuples=20_000, num_resamples=0)
    assert point.negatives == 120_000
    assert point.auc == pytest.approx(expected, abs=0.003)
    assert evaluate_pairs(X, y, num_negatives=100_000).auc == pytest.approx(roc_auc_score(same, scores), abs=0.003)


@pytest.mark.slow
def test_interval_equals_a_bootstrap_that_copies_identities():
    X, y = people([2, 3, 4, 5, 6, 1] * 2)
    cosines = cosine_similarity(X)
    rng = np.random.default_rng(1)
    tprs = []
    for _ in range(1500):
        drawn = [np.flatnonzero(y == identity) for identity in rng.integers(12, size=12)]
        rows, copies = np.concatenate(drawn), np.repeat(np.arange(12), [len(rows) for rows in drawn])
        same_copy, scores = listed(cosines[np.ix_(rows, rows)], copies)
        kept = same_copy == listed(cosines[np.ix_(rows, rows)], y[rows])[0]
        tprs.append(tpr_at_fpr(same_copy[kept], scores[kept], 0.1).tpr)
    interval = evaluate_pairs(X, y, 0.1, confidence=0.8, num_resamples=3000).interval
    assert interval[1:] == pytest.approx(np.quantile(tprs, [0.1, 0.9]), abs=0.02)


def test_thinning_the_negatives_keeps_the_interval(monkeypatch):
    X, y = people([5] * 80)
    thinned = evaluate_pairs(X, y, 0.3, num_resamples=400).interval
    monkeypatch.setattr(bootstrap, "_RESAMPLED_FALSE_POSITIVES", 10**6)
    assert thinned == pytest.approx(evaluate_pairs(X, y, 0.3, num_resamples=400).interval, abs=0.008)


@pytest.mark.parametrize("sampling", [{}, {"num_negatives": 600}])
@pytest.mark.slow
def test_interval_covers_the_population_value(sampling):
    truth = evaluate_pairs(*people([4] * 3000), 0.05, num_negatives=300_000, num_resamples=0).tpr
    runs = [evaluate_pairs(*people([4] * 30, seed), 0.05, num_resamples=100, **sampling) for seed in range(100)]
    assert np.mean([run.interval.low <= truth <= run.interval.high for run in runs]) >= 0.9


@pytest.mark.slow
def test_threshold_keeps_its_rate_although_pairs_are_dependent():
    # x + z is dominated by each identity's own value: the worst case for treating all pairs as independent.
    rng = np.random.default_rng(0)
    exceeded = {0.9: [], None: []}
    for seed in range(300):
        X = rng.normal(size=(60, 1)).repeat(2, axis=0)
        y = np.arange(120) // 2
        for confidence, runs in exceeded.items():
            result = calibrate_pairs(X, y, 0.2, confidence, similarity=lambda a, b: (a + b)[:, 0], seed=seed)
            assert result.certified[0] == (confidence is not None)
            runs.append(norm.sf(result.thresholds[0] / np.sqrt(2)) > 0.2)
    assert 0.01 < np.mean(exceeded[0.9]) < 0.1
    assert np.mean(exceeded[None]) > 0.4


def test_certifying_one_percent_takes_598_identities():
    X, y = people([1] * 598)
    assert calibrate_pairs(X, y).certified[0]
    with pytest.raises(ValueError, match=r"298 independent.*598 identities.*fpr=0.011"):
        calibrate_pairs(X[1:], y[1:], 0.01)
    with pytest.warns(FewNegativesWarning):
        assert not calibrate_pairs(X[1:], y[1:], allow_uncertified=True).certified[0]
        assert calibrate_pairs(X[1:], y[1:]).certified_fpr[0] == 0.011


@pytest.mark.parametrize(
    ("options", "outcome"), [({}, "can certify is taken: 40%"), ({"allow_uncertified": True}, "not certified")]
)
def test_a_shortage_is_told_in_the_words_of_pairs(options, outcome):
    with pytest.warns(FewNegativesWarning) as caught:
        calibrate_pairs(*people([10] * 12), **options)
    [message] = [str(warning.message) for warning in caught]
    assert outcome in message and "6 independent pairs" in message and "598 identities" in message
    assert "cut" not in message


def test_the_evidence_says_why_it_certifies_more_than_the_measured_rate():
    with pytest.warns(FewNegativesWarning):
        calibration = calibrate_pairs(*people([10] * 12))
    explanation = explain_rates(0.01, calibration)
    assert "figures at 1% are measured" in explanation and "40% is what can be proved" in explanation
    assert explain_rates(0.01, calibrate_pairs(*people([1] * 598))) is None


def test_few_negatives_warn():
    with pytest.warns(FewNegativesWarning, match="4 negative pairs"):
        evaluate_pairs(*people([2, 2]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"identities": [0, 1, 2, 3]}, "no positive pair"),
        ({"identities": [7, 7, 7, 7]}, "one identity"),
        ({"identities": [0, 0, 1]}, "3 entries for 4 rows"),
        ({"identities": [0, 0, 1, None]}, "missing for 1"),
        ({"identities": [[0], [0], [1], [1]]}, "flat list"),
        ({"embeddings": [[1], [2], [np.nan], [np.inf]]}, "NaN or infinite values in 2 row"),
        ({"embeddings": [[1], [2], [0], [3]]}, "all zeros"),
        ({"embeddings": [1, 2, 3, 4]}, "shape"),
        ({"fpr": 1}, "between 0 and 1"),
        ({"num_negatives": 0}, "at least 1"),
        ({"num_negatives": 5, "num_tuples": 5}, "only one"),
        ({"similarity": "cosine"}, "function"),
        ({"similarity": lambda a, b: a @ b.T}, "one score each"),
        ({"similarity": lambda a, b: a[:, 0] * np.nan}, "finite score"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        evaluate_pairs(**{"embeddings": np.eye(4), "identities": [0, 0, 1, 1], "fpr": 0.5} | changes)
