"""A challenger passes only with every promise of the baseline, and only by being better under them."""

from dataclasses import replace

import numpy as np
import pytest

from hf_cbamr import calibrate
from hf_cbamr.artifacts.manifest import Manifest
from hf_cbamr.evidence.gate import compare_rankers
from hf_cbamr.evidence.scored_rows import ScoredRows
from hf_cbamr.metrics.calibration import with_basis

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = ["none", "mild", "severe"]
WEAK, STRONG = 1.5, 3.0


def scored(separation, seed, size=1800):
    """Each subject has two rows of one class and one site, in two views."""
    labels = np.arange(size) // 2 % 3
    scores = separation * labels + np.random.default_rng(seed).normal(size=size)
    groups = {"site": [f"s{row // 6 % 2}" for row in range(size)], "view": [f"v{row % 2}" for row in range(size)]}
    subjects = [str(row // 2) for row in range(size)]
    return ScoredRows(LABELS, [*map(str, range(size))], labels, np.c_[scores, scores], scores, subjects, groups)


def ranker(separation, *, each=None, subject_column="patient", basis="checked", size=1800, **budget):
    rows = scored(separation, 0, size)
    groups = rows.labels if each == "class" else rows.groups.get(each)
    options = {"fpr": 0.05, "subjects": rows.subjects, "groups": groups, "grading": "chained"} | budget
    calibration = with_basis(calibrate(rows.labels, rows.cut_scores, **options), basis)
    manifest = Manifest(LABELS, "cbamr", "shared", "scores", calibration, subject_column=subject_column)
    if each in rows.groups:
        manifest = replace(manifest, group_column=each, num_groups=2)
    return scored(separation, 1), manifest


def gate(challenger, baseline, keep=lambda labels: labels >= 0):
    shipped = [(rows[keep(rows.labels)], manifest.calibration) for rows, manifest in (challenger, baseline)]
    return compare_rankers(*shipped, challenger[1], baseline[1])


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ({"fpr": 0.06}, {}, "allows a false positive rate at cut 0 of 6%"),
        ({"fpr": [0.05, None]}, {}, "does not cap the false positive rate at cut 1"),
        ({}, {"fnr": 0.1}, "does not cap the miss rate"),
        ({"fnr": [0.1, 0.2]}, {"fnr": 0.1}, "miss rate at cut 1 of 20%"),
        ({"confidence": 0.8}, {}, "its confidence is 80%"),
        ({"confidence": None}, {}, "is not certified"),
        ({"basis": "cross-fitted"}, {}, "is not certified"),
        ({"size": 60, "allow_uncertified": True}, {"size": 120, "allow_uncertified": True}, "vouch for less"),
        ({"rate_per": "row"}, {}, "count rows"),
        ({"subject_column": "none"}, {}, "by the column 'patient'"),
        ({}, {"each": "site"}, "within each group"),
        ({}, {"each": "class"}, "within each class"),
        ({"each": "view"}, {"each": "site"}, "those of 'view'"),
        ({"each": "view"}, {}, "which subjects span"),
    ],
)
def test_a_far_better_model_fails_without_a_promise_of_the_baseline(ours, theirs, reason):
    found = gate(ranker(STRONG, **ours), ranker(WEAK, **theirs))
    assert not found.is_better and reason in "; ".join(found.obstacles)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"fpr": 0.03, "confidence": 0.99, "fnr": 0.1}, {}),
        ({"fnr": 0.1}, {"fnr": 0.1}),
        ({"fpr": None, "fnr": 0.1}, {"fpr": None, "fnr": 0.1}),
        ({"each": "site"}, {}),
        ({"each": "view"}, {"each": "view"}),
        ({}, {"rate_per": "row", "confidence": None, "fpr": [None, 0.05]}),
    ],
)
def test_a_better_model_passes_with_the_same_promises_or_stronger_ones(ours, theirs):
    found = gate(ranker(STRONG, **ours), ranker(WEAK, **theirs))
    assert found.obstacles == [] and found.is_better


def test_a_further_cut_is_no_gain():
    baseline = ranker(WEAK, fpr=[0.05, None])
    rows, manifest = ranker(WEAK)
    thresholds = np.array([baseline[1].calibration.thresholds[0], manifest.calibration.thresholds[1]])
    manifest = replace(manifest, calibration=replace(manifest.calibration, thresholds=thresholds))
    found = gate((rows, manifest), baseline)
    assert found.raised > 100 and found.mean_recall.estimate == 0 and not found.is_better


def test_more_flags_do_not_make_up_for_a_far_longer_review():
    rows, manifest = ranker(1.7, fnr=0.1)
    never_clears = replace(manifest.calibration.misses, thresholds=np.full(2, np.inf))
    manifest = replace(manifest, calibration=replace(manifest.calibration, misses=never_clears))
    found = gate((rows, manifest), ranker(WEAK, fnr=0.1))
    assert found.recall[0].low > 0 > found.cleared[0].high and not found.is_better


@pytest.mark.parametrize(("absent", "cut"), [(0, 0), (2, 1)])
def test_a_cut_without_rows_on_one_side_cannot_pass(absent, cut):
    found = gate(ranker(STRONG), ranker(WEAK), keep=lambda labels: labels != absent)
    assert not found.is_better
    assert found.obstacles == [f"no row is of the class {LABELS[absent]}, so cut {cut} cannot be judged"]
