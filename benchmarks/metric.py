"""The metric on a million rows and seven classes, the bootstrap, and start-up times."""

import argparse
import subprocess
import sys

import numpy as np
import torch
from _timing import print_table, time_in_turn
from sklearn.metrics import roc_curve
from torchmetrics.functional.classification import binary_sensitivity_at_specificity

from hf_cbamr import tpr_at_fpr
from hf_cbamr.metrics import tpr_interval

FPR = 0.01
CUTS = range(6)


def with_scikit_learn(labels: np.ndarray, scores: np.ndarray) -> float:
    curves = (roc_curve(labels > cut, scores[:, cut], drop_intermediate=False) for cut in CUTS)
    return float(np.mean([tpr[fpr <= FPR].max() for fpr, tpr, _ in curves]))


def with_torchmetrics(labels: torch.Tensor, scores: torch.Tensor) -> float:
    points = (binary_sensitivity_at_specificity(scores[:, cut], labels > cut, 1 - FPR) for cut in CUTS)
    return float(np.mean([float(tpr) for tpr, _ in points]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    rng = np.random.default_rng(0)
    labels = rng.integers(7, size=rows)
    scores = labels[:, None] + rng.normal(size=(rows, 6))
    shared = scores[:, 0].copy()
    assert np.isclose(tpr_at_fpr(labels, scores, FPR).tpr, with_scikit_learn(labels, scores))

    seconds = time_in_turn(
        {
            "tpr_at_fpr, shared score": lambda: tpr_at_fpr(labels, shared, FPR),
            "tpr_at_fpr, score per cut": lambda: tpr_at_fpr(labels, scores, FPR),
            "scikit-learn": lambda: with_scikit_learn(labels, np.broadcast_to(shared[:, None], scores.shape)),
            "torchmetrics": lambda: with_torchmetrics(torch.from_numpy(labels), torch.from_numpy(scores)),
        },
        rounds=3,
    )
    print_table(
        ["Metric", "ms", "Times as fast as scikit-learn"],
        ([name, f"{1e3 * value:.0f}", f"{seconds['scikit-learn'] / value:.1f}"] for name, value in seconds.items()),
    )

    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    seconds = time_in_turn(
        {
            "1,000 resamples of 33,000 rows": lambda: tpr_interval(labels[:33_000], scores[:33_000], FPR),
            "hf-cbamr --help": lambda: python("-m", "hf_cbamr", "--help"),
            "from hf_cbamr import tpr_at_fpr": lambda: python("-c", "from hf_cbamr import tpr_at_fpr"),
        },
        rounds=2,
    )
    print_table(["Task", "Seconds"], ([name, f"{value:.2f}"] for name, value in seconds.items()))


if __name__ == "__main__":
    main()
