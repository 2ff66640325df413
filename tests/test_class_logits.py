"""A classifier's outputs, with a column per class, are never read as the scores of cuts."""

import numpy as np
import pytest
from scipy.special import softmax

from hf_cbamr import compute_metrics, cut_scores, tpr_at_fpr
from hf_cbamr.evaluate_module import metric_class
from hf_cbamr.fairness import auc_gap, fairness_summary, plot_group_roc
from hf_cbamr.metrics import calibrate, multipartite_auc, partial_auc, tpr_interval

GROUPS = np.arange(600) // 300


def classifier(num_classes, anchor):
    """Labels, and the logits of the best classifier. Adding one number to a row of logits changes nothing."""
    rng = np.random.default_rng(0)
    classes = np.arange(num_classes)
    labels = rng.choice(classes, 600)
    feature = rng.normal(2 * labels)[:, None]
    logits = 2 * feature * classes - 2 * classes**2
    shifts = {"first": 0, "mean": -logits.mean(axis=1, keepdims=True), "rising": feature}
    return labels, logits + shifts[anchor]


@pytest.mark.slow
@pytest.mark.parametrize("anchor", ["first", "mean", "rising"])
@pytest.mark.parametrize("num_classes", [2, 3, 5])
def test_the_metric_gives_the_trainers_figure(num_classes, anchor):
    labels, logits = classifier(num_classes, anchor)
    expected = compute_metrics((logits, labels), [0.05])["tpr@0.05"]
    metric = metric_class()(fpr=0.05, keep_in_memory=True)
    for outputs, options in [(logits, {}), (softmax(logits, axis=1), {}), (logits, {"num_classes": num_classes})]:
        result = metric.compute(predictions=outputs, references=labels, **options)
        assert result["tpr_at_fpr"] == pytest.approx(expected)


@pytest.mark.parametrize("anchor", ["first", "mean", "rising"])
@pytest.mark.parametrize("num_classes", [2, 3, 5])
def test_the_functions_refuse_them_and_name_the_fix(num_classes, anchor):
    labels, logits = classifier(num_classes, anchor)
    for function in (
        tpr_at_fpr,
        tpr_interval,
        multipartite_auc,
        lambda *rows: partial_auc(*rows, 0.1),
        calibrate,
        lambda *rows: auc_gap(*rows, GROUPS, "bpsn", cut=0),
        lambda *rows: fairness_summary(*rows, GROUPS, fpr=0.1),
        lambda *rows: plot_group_roc(*rows, GROUPS),
    ):
        with pytest.raises(ValueError, match="cut_scores"):
            function(labels, logits)


@pytest.mark.parametrize("num_rows", [30, 600])
def test_cut_scores_without_the_highest_class_are_not_taken_for_logits(num_rows):
    labels = np.arange(num_rows) % 3
    scores = np.random.default_rng(0).normal(2 * labels[:, None], size=(num_rows, 3))
    metric = metric_class()(fpr=0.2, keep_in_memory=True)
    with pytest.raises(ValueError, match="num_classes=4 if it has one per cut"):
        metric.compute(predictions=scores, references=labels)
    with pytest.warns(UserWarning, match="no positives"):
        result = metric.compute(predictions=scores, references=labels, num_classes=4)
    assert result["tpr_at_fpr"] == tpr_at_fpr(labels, scores[:, :2], 0.2).tpr


@pytest.mark.parametrize("skill", [0, 0.3, -1, -3])
@pytest.mark.parametrize("num_classes", [2, 3])
def test_the_metric_reads_a_poor_models_logits_as_logits(num_classes, skill):
    labels = np.arange(90) % num_classes
    metric = metric_class()(fpr=0.1, keep_in_memory=True)
    for seed in range(10):
        logits = np.random.default_rng(seed).normal(skill * np.eye(num_classes)[labels])
        result = metric.compute(predictions=logits, references=labels)
        assert result["cut_tpr"] == tpr_at_fpr(labels, cut_scores(logits), 0.1).cut_tpr.tolist()


@pytest.mark.parametrize("highest", [2, 3])
def test_the_metric_refuses_references_that_may_count_from_one(highest):
    labels, logits = classifier(3, "mean")
    rows = labels < highest
    metric = metric_class()(fpr=0.05, keep_in_memory=True)
    with pytest.raises(ValueError, match="number the classes from 0"):
        metric.compute(predictions=logits[rows], references=labels[rows] + 1)


def test_num_classes_says_that_the_lowest_class_is_only_absent():
    labels, logits = classifier(3, "mean")
    rows = labels > 0
    metric = metric_class()(fpr=0.05, num_classes=3, keep_in_memory=True)
    with pytest.warns(UserWarning, match="no negatives"):
        result = metric.compute(predictions=logits[rows], references=labels[rows])
    assert result["tpr_at_fpr"] == tpr_at_fpr(labels[rows] - 1, cut_scores(logits[rows])[:, 1], 0.05).tpr
