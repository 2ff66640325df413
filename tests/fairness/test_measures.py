import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.fair_data import disc, square

from hf_cbamr.fairness import auc_gap, constraint_from_mixtures, elementary_measures, fairness_summary, roc_gap

NAMES = ["intra_group", "bnsp", "bpsn", "xauc", "equality_gap"]


def auc(low, high):
    return roc_auc_score([0] * len(low) + [1] * len(high), np.concatenate([low, high]))


def tied_sample(seed, size=600, num_groups=2, num_classes=2):
    rng = np.random.default_rng(seed)
    labels = rng.integers(num_classes, size=size)
    groups = rng.binomial(num_groups - 1, 0.3 + 0.3 * (labels > 0))
    return labels, np.round(rng.normal(labels + 0.5 * groups, 1 + 0.5 * groups), 1), groups


def split_cells(labels, scores, groups):
    return [scores[(labels == label) & (groups == group)] for label, group in product((0, 1), repeat=2)]


@pytest.mark.parametrize("seed", range(3))
def test_each_gap_equals_its_definition_and_gamma_times_the_elementary_measures(seed):
    sample = tied_sample(seed)
    h0, h1, g0, g1 = split_cells(*sample)
    h, g = np.concatenate([h0, h1]), np.concatenate([g0, g1])
    measures = elementary_measures(*sample)
    crossed = np.array([auc(h0, g0), auc(h0, g1), auc(h1, g0), auc(h1, g1)])
    assert measures == pytest.approx([auc(h0, h1) - 0.5, 0.5 - auc(g0, g1), *-np.diff(crossed)], abs=1e-12)
    expected = {
        "intra_group": (auc(h0, g0) - auc(h1, g1), (0, 0, 1, 1, 1)),
        "bnsp": (auc(h, g0) - auc(h, g1), (0, 0, len(h0) / len(h), 0, len(h1) / len(h))),
        "bpsn": (auc(h0, g) - auc(h1, g), (0, 0, len(g0) / len(g), 1, len(g1) / len(g))),
        "xauc": (auc(h0, g1) - auc(h1, g0), (0, 0, 0, 1, 0)),
        "equality_gap": (auc(g, g0) - auc(g, g1), (0, 1, 0, 0, 0)),
    }
    for name, (gap, gamma) in expected.items():
        assert auc_gap(*sample, name) == pytest.approx(gap, abs=1e-12)
        assert auc_gap(*sample, gamma) == pytest.approx(gap, abs=1e-12)
        assert measures @ gamma == pytest.approx(gap, abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_gamma_from_mixtures_gives_the_gap_between_their_aucs(seed):
    sample, rng = tied_sample(seed), np.random.default_rng(seed)
    cells = split_cells(*sample)
    aucs = np.array([[auc(low, high) for high in cells] for low in cells])
    # Both AUCs put 0.4 more weight on negatives in their first mixture.
    p, q, p_other, q_other = (
        np.concatenate([share * rng.dirichlet([1, 1]), (1 - share) * rng.dirichlet([1, 1])])
        for share in (0.9, 0.5, 0.6, 0.2)
    )
    gamma = constraint_from_mixtures(p, q, p_other, q_other)
    assert auc_gap(*sample, gamma) == pytest.approx(p @ aucs @ q - p_other @ aucs @ q_other, abs=1e-12)


def test_mixtures_that_do_not_measure_fairness_are_refused():
    h0, h1, g0, _ = np.eye(4)
    with pytest.raises(ValueError, match="identically distributed"):
        constraint_from_mixtures(h0, g0, h0, h1)
    with pytest.raises(ValueError, match="sum to 1"):
        constraint_from_mixtures(h0, g0, h1, [0, 0, 1, 1])


def test_known_gaps_of_the_square_and_the_disc():
    x, labels, groups = square(200_000, seed=0)
    assert auc_gap(labels, x @ [0.15, 0.85], groups, "intra_group") == pytest.approx(-0.273, abs=0.01)
    assert auc_gap(labels, x @ [1, 1], groups, "intra_group") == pytest.approx(0, abs=0.01)
    x, labels, groups = disc(200_000, seed=0)
    assert roc_gap(labels, x @ [-1, 1], groups, 0.75) == pytest.approx(-0.372, abs=0.01)
    assert roc_gap(labels, x @ [-np.sin(0.2104), np.cos(0.2104)], groups, 0.75) == pytest.approx(0, abs=0.01)


def test_roc_gap_counts_rows_strictly_above_the_reference_threshold():
    scores = np.concatenate([np.arange(100), np.arange(100) + 10])
    groups = ["a"] * 100 + ["b"] * 100
    assert roc_gap([0] * 200, scores, groups, 0.29) == pytest.approx(0.10)
    assert roc_gap([1] * 200, scores, groups, 0.29, among="positives", group="a") == pytest.approx(-0.10)
    assert roc_gap([0] * 200, np.zeros(200), groups, 0.29) == 0


def test_each_group_stands_against_the_rest_at_each_cut():
    labels, scores, groups = tied_sample(0, size=3000, num_groups=3, num_classes=3)
    scores = np.stack([scores, -scores + 3 * labels], axis=1)
    rows = json.loads(json.dumps(fairness_summary(labels, scores, groups, fpr=0.1), allow_nan=False))["comparisons"]
    assert [(row["cut"], int(row["group"])) for row in rows] == list(product(range(2), range(3)))
    for row in rows:
        cut, group = row["cut"], int(row["group"])
        binary = labels > cut, scores[:, cut], groups == group
        assert row["reference"] == "the rest"
        assert [row[name] for name in NAMES] == [auc_gap(*binary, name) for name in NAMES]
        assert [row[f"c{index}"] for index in range(1, 6)] == elementary_measures(*binary).tolist()
        assert row["roc_gap_negatives"] == roc_gap(*binary, 0.1)
        assert row["roc_gap_positives"] == roc_gap(*binary, row["tpr"], among="positives")
        assert row["xauc"] == auc_gap(labels, scores, groups, "xauc", cut=cut, group=group)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.DataFrame, lambda v: pd.array(v, dtype="Int64")])
def test_rows_without_a_group_are_left_out_and_counted(container):
    labels, scores, groups = tied_sample(0)
    partly_known = container([None] * 50 + groups[50:].tolist())
    with pytest.warns(UserWarning, match="50 of 600 rows have no group"):
        gap = auc_gap(labels, scores, partly_known, "bpsn", group=1)
    assert gap == auc_gap(labels[50:], scores[50:], groups[50:], "bpsn")
    assert fairness_summary(labels, scores, partly_known, fpr=0.1)["unknown_rows"] == 50


def test_a_small_group_is_never_a_zero():
    labels, scores, groups = tied_sample(0)
    groups[np.flatnonzero((labels == 0) & (groups == 1))[5:]] = 0
    with pytest.raises(ValueError, match="'1' has 5 negatives at cut 0, too few"):
        auc_gap(labels, scores, groups, "xauc")
    (row,) = fairness_summary(labels, scores, groups, fpr=0.01)["comparisons"]
    assert row["xauc"] is None and row["roc_gap_negatives"] is None
    assert row["equality_gap"] == auc_gap(labels, scores, groups, "equality_gap")
    assert "needs 100" in row["notes"][0]


@pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.UndefinedCutWarning")
def test_summary_explains_one_group_and_an_empty_cut():
    labels, scores, groups = tied_sample(0)
    summary = fairness_summary(labels, scores, ["a"] * 600, fpr=0.1)
    assert summary["comparisons"] == [] and "needs two groups" in summary["notes"][0]
    top = fairness_summary(labels, np.stack([scores, scores], axis=1), groups, fpr=0.1)["comparisons"][1]
    assert top["tpr"] is None and top["roc_gap_positives"] is None and top["roc_gap_negatives"] > 0


def test_separated_classes_have_no_gap_in_tpr():
    labels, scores, groups = tied_sample(0)
    (row,) = fairness_summary(labels, scores + 100 * labels, groups, fpr=0.1)["comparisons"]
    assert (row["tpr"], row["roc_gap_positives"]) == (1, 0)


def test_mistakes_are_named():
    labels, scores, groups = tied_sample(0, num_groups=3, num_classes=3)
    for message, arguments, options in [
        ("Pass a cut from 0 to 1", (groups, "xauc"), {"group": 0}),
        ("Pass the group", (groups, "xauc"), {"cut": 0}),
        ("Pass the group", (groups, "xauc"), {"cut": 0, "group": "z"}),
        ("Unknown AUC constraint", (groups, "parity"), {"cut": 0, "group": 0}),
        ("Unknown AUC constraint", (groups, [0] * 5), {"cut": 0, "group": 0}),
        ("each of the 600 rows", (groups[1:], "xauc"), {}),
        ("each of the 600 rows", ("gender", "xauc"), {}),
        ("needs two groups", ([0] * 600, "xauc"), {"cut": 0}),
    ]:
        with pytest.raises(ValueError, match=message):
            auc_gap(labels, scores, *arguments, **options)
    with pytest.raises(ValueError, match="among"):
        roc_gap(labels, scores, groups, 0.1, among="H")
