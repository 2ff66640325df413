"""How many moved labels the top of an audit's list holds, beside cleanlab's on the same features and folds."""

import argparse

import numpy as np
from _sources import SOURCES, backbone_of, load_rows
from _timing import print_table
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

from hf_cbamr.data.splits import assign_folds, read_column
from hf_cbamr.metrics.label_noise import suspect_labels

MOVED = 0.03
LISTED = 0.06
CLEANLAB_METHODS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")


def found_by_each(features: np.ndarray, truth: np.ndarray, folds: np.ndarray, seed: int) -> list[float]:
    rng = np.random.default_rng(seed)
    labels = truth.copy()
    classes = np.unique(truth)
    moved = rng.choice(len(labels), round(MOVED * len(labels)), replace=False)
    labels[moved] = [rng.choice(classes[np.abs(classes - label) >= 2]) for label in truth[moved]]
    model = LogisticRegression(C=0.01, max_iter=1000)
    chances = cross_val_predict(model, scale(features), labels, cv=PredefinedSplit(folds), method="predict_proba")
    orders = [-suspect_labels(features, labels, folds).odds]
    orders += [get_label_quality_scores(labels, chances, method=method) for method in CLEANLAB_METHODS]
    return [np.isin(moved, np.argsort(order)[: round(LISTED * len(labels))]).mean() for order in orders]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=SOURCES, default=["utkface", "knee"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    table = []
    for name in args.datasets:
        source = SOURCES[name]
        rows = load_rows(source)
        features = backbone_of(source, rows).features(rows).features.numpy()
        truth = np.array(read_column(rows, "label"))
        runs = [found_by_each(features, truth, assign_folds(rows, 5, seed), seed) for seed in range(args.seeds)]
        table.append([name, *(f"{share:.1%}" for share in np.mean(runs, axis=0))])
    print_table(["Data", "audit", *(f"cleanlab, {method}" for method in CLEANLAB_METHODS)], table)


if __name__ == "__main__":
    main()
