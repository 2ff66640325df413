"""A classifier's outputs, with a column per class, are never read as the scores of cuts."""

import numpy as np
import pytest
from scipy.special import softmax

from hf_cbamr import compute_metrics, tpr_at_fpr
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


def test_cut_scores_without_the_highest_class_stay_cut_scores():
    labels = np.arange(600) % 3
    scores = np.random.default_rng(0).normal(2 * labels[:, None], size=(600, 3))
    metric = metric_class()(fpr=0.05, keep_in_memory=True)
    with pytest.warns(UserWarning, match="no class above|no positives"):
        for options in ({}, {"num_classes": 4}):
            result = metric.compute(predictions=scores, references=labels, **options)
            assert result["tpr_at_fpr"] == tpr_at_fpr(labels, scores[:, :2], 0.05).tpr
