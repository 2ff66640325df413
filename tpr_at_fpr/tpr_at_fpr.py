"""Lets `evaluate.load("tpr_at_fpr")` find metrics/tpr_at_fpr by its bare name in the root of a clone."""

from hf_cbamr.evaluate_module import metric_class

TprAtFpr = metric_class()
