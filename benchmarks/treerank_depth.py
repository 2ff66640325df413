"""Reproduce the depth table of TreeRank for similarities (Clémençon and Vogel, 2019).

The truth is a random tree of depth 3 on the pair features of three-dimensional items. Its eight cells hold
geometrically rising shares of the positives and falling shares of the negatives, so the best ROC curve is known.
"""

import argparse

import numpy as np
from sklearn.metrics import roc_curve

from hf_cbamr.pairs import TreeRank

TRAINING_PAIRS = 1117
# (depth, share of positives): the published (AUC deficit, largest ROC error).
PUBLISHED = {
    (1, 0.5): (0.21, 0.65),
    (2, 0.5): (0.11, 0.43),
    (3, 0.5): (0.07, 0.30),
    (8, 0.5): (0.06, 0.28),
    (3, 0.1): (0.08, 0.31),
    (3, 0.001): (0.42, 0.75),
    (3, 0.0002): (0.45, 0.81),
}
POSITIVE_MASS = 100 ** (np.arange(8) / 8) / (100 ** (np.arange(8) / 8)).sum()
NEGATIVE_MASS = POSITIVE_MASS[::-1]
FPRS = np.linspace(0, 1, 2001)
BEST_ROC = np.interp(FPRS, np.cumsum([0, *NEGATIVE_MASS[::-1]]), np.cumsum([0, *POSITIVE_MASS[::-1]]))


def random_cells(rng: np.random.Generator) -> np.ndarray:
    """The corners of eight boxes, shape (8, 2, 6). Each cut falls uniformly along a uniformly chosen feature."""
    cells = [np.array([[0, 0, 0, -1, -1, -1], [1, 1, 1, 1, 1, 1]], dtype=float)]
    while len(cells) < 8:
        lower = cells.pop(0)
        feature = rng.integers(6)
        upper = lower.copy()
        lower[1, feature] = upper[0, feature] = rng.uniform(*lower[:, feature])
        cells += [lower, upper]
    return rng.permutation(cells)


def draw_pairs(cells: np.ndarray, same: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    cell = np.where(same, rng.choice(8, len(same), p=POSITIVE_MASS), rng.choice(8, len(same), p=NEGATIVE_MASS))
    distances, sums = np.hsplit(rng.uniform(cells[cell, 0], cells[cell, 1]), 2)
    return (sums + distances) / np.sqrt(2), (sums - distances) / np.sqrt(2)


def one_run(seed: int, test_pairs: int) -> list[tuple[float, float]]:
    """The AUC deficit and the largest ROC error of each setting, on one random truth."""
    rng = np.random.default_rng(seed)
    cells = random_cells(rng)
    test_same = np.arange(test_pairs) % 2 == 0
    test = draw_pairs(cells, test_same, rng)
    errors = []
    for depth, share in PUBLISHED:
        same = rng.random(TRAINING_PAIRS) < share
        scores = np.zeros(test_pairs)  # without a positive pair there is nothing to learn
        if same.any():
            tree = TreeRank(max_depth=depth, random_state=seed).fit_pairs(*draw_pairs(cells, same, rng), same)
            scores = tree.similarity(*test)
        gap = BEST_ROC - np.interp(FPRS, *roc_curve(test_same, scores)[:2])
        errors.append((np.trapezoid(gap, FPRS), np.abs(gap).max()))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--test_pairs", type=int, default=20_000)
    args = parser.parse_args()
    errors = np.array([one_run(seed, args.test_pairs) for seed in range(args.runs)])
    means = errors.mean(axis=0)
    margins = 1.96 * errors.std(axis=0, ddof=1) / np.sqrt(args.runs)
    print(f"Means of {args.runs} runs, with 95% margins.\n")
    print("| Depth | Positives | AUC deficit | Published | Largest ROC error | Published |\n" + "|---" * 6 + "|")
    for ((depth, share), published), mean, margin in zip(PUBLISHED.items(), means, margins, strict=True):
        cells = [f"{mean[i]:.3f} ± {margin[i]:.3f} | {published[i]:.2f}" for i in range(2)]
        print(f"| {depth} | {share:g} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
