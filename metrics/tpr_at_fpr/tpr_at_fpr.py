"""TPR@FPR as an `evaluate` module, over hf-cbamr's implementation."""

from typing import Any

import datasets
import evaluate
import numpy as np

from hf_cbamr.metrics import multipartite_auc, partial_auc, tpr_at_fpr
from hf_cbamr.metrics.inputs import to_numpy

_DESCRIPTION = """
The true positive rate at a fixed false positive rate, for binary or ordered classes. Each cut between two
neighbouring classes gets the lowest threshold that keeps the rate; the result is the mean over the cuts.
"""

_INPUTS = """
Args:
    predictions: One score per row, or one score per cut and row. Higher means a higher class.
    references: Class indices in rank order, from 0.
    fpr: The false positive rate, strictly between 0 and 1. Default 0.01.
    cut_weights: The weight of each cut in the mean. Default equal.
    num_classes: The number of classes, for when the highest are absent from `references`.
Returns:
    tpr_at_fpr: The mean over the cuts that have both negatives and positives.
    cut_tpr, cut_fpr, thresholds: One entry per cut, NaN where it is undefined.
    multipartite_auc: The mean AUC over all pairs of classes.
    partial_auc: The area under the ROC curve up to `fpr`, averaged over the cuts.
Example:
    >>> metric = evaluate.load("tpr_at_fpr")
    >>> metric.compute(predictions=[0.1, 0.6, 0.4, 0.9], references=[0, 0, 1, 1], fpr=0.5)["tpr_at_fpr"]
    1.0
"""


class TprAtFpr(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        # Float64 for both: float32 would merge close scores, and an integer type would truncate a label of 0.7.
        number = datasets.Value("float64")
        return evaluate.MetricInfo(
            description=_DESCRIPTION,
            citation="When False Positive is Intolerant: End-to-End Optimization with Low FPR for Multipartite "
            "Ranking. NeurIPS 2021.",
            inputs_description=_INPUTS,
            features=[
                datasets.Features({"predictions": number, "references": number}),
                datasets.Features({"predictions": datasets.Sequence(number), "references": number}),
            ],
        )

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Add scores and labels, as lists, arrays or tensors."""
        scores, labels = to_numpy(predictions, "predictions"), to_numpy(references, "references")
        for name, values in (("predictions", scores), ("references", labels)):
            if values.ndim == 0:
                raise ValueError(
                    f"{name} is missing or a single value. Pass a list of scores as predictions and of labels as "
                    "references, or use add() for one row."
                )
        if len(scores) != len(labels):
            raise ValueError(f"There are {len(scores)} predictions for {len(labels)} references: pass one per row.")
        if len(scores) == 0:
            raise ValueError("predictions is empty: pass at least one row.")
        if scores.shape[1:] == (1,):
            scores = scores[:, 0]
        super().add_batch(predictions=scores.astype(np.float64), references=labels.astype(np.float64), **kwargs)

    def _compute(
        self,
        predictions: Any,
        references: Any,
        fpr: float = 0.01,
        cut_weights: Any = None,
        num_classes: int | None = None,
        **other_metrics_options: Any,  # `evaluate.combine` passes every option to every metric
    ) -> dict[str, Any]:
        point = tpr_at_fpr(references, predictions, fpr, cut_weights=cut_weights, num_classes=num_classes)
        return {
            "tpr_at_fpr": point.tpr,
            "cut_tpr": point.cut_tpr.tolist(),
            "cut_fpr": point.cut_fpr.tolist(),
            "thresholds": point.thresholds.tolist(),
            "multipartite_auc": multipartite_auc(references, predictions, num_classes=num_classes),
            "partial_auc": partial_auc(references, predictions, fpr, cut_weights=cut_weights, num_classes=num_classes),
        }
