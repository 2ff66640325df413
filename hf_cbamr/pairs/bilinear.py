"""Pointwise ROC optimisation over bilinear similarities, in closed form (Vogel, Bellet and Clémençon, 2018)."""

from typing import Any, Self

import numpy as np

from .estimator import SimilarityEstimator
from .items import Items, loosened_level, unit_rows

# Below this, the norm of a mean of unit-norm matrices is rounding error.
_NEGLIGIBLE = 1e-12


def solve_bilinear(positive: np.ndarray, negative: np.ndarray, level: float) -> np.ndarray:
    """The A that maximises <positive, A> subject to (1 + <negative, A>) / 2 <= level and a Frobenius norm <= 1."""
    bound, reach = 2 * level - 1, np.linalg.norm(negative)
    if bound < -reach:
        raise ValueError(
            f"No bilinear similarity averages at most {level:g} on these negative pairs: the least is "
            f"{(1 - reach) / 2:.6g}. Raise alpha or tolerance."
        )
    best = _direction(positive)
    if reach <= _NEGLIGIBLE or np.vdot(best, negative) <= bound:
        return best
    along, share = negative / reach, bound / reach
    across = _direction(positive - np.vdot(positive, along) * along)
    return share * along + np.sqrt(max(0.0, 1 - share**2)) * across


def _direction(matrix: np.ndarray) -> np.ndarray:
    norm = np.linalg.norm(matrix)
    return matrix / norm if norm > _NEGLIGIBLE else np.zeros_like(matrix)


class BilinearSimilarity(SimilarityEstimator):
    """The similarity (1 + x' A z) / 2 with the highest mean on positive pairs, given a bound on its negatives' mean.

    Rows are scaled to unit length, and A has a Frobenius norm of at most 1, so scores lie in [0, 1].

    Args:
        alpha: The bound on the mean score of negative pairs: the FPR of accepting a pair with its score as the
            probability. To threshold the score at an FPR, use `evaluate_pairs` or `calibrate_pairs`.
        tolerance: Added to `alpha`, to allow for sampling error in the training pairs.

    Attributes:
        matrix_: A, symmetric, of shape (D, D).
    """

    def __init__(self, *, alpha: float = 0.5, tolerance: float = 0.0) -> None:
        self.alpha = alpha
        self.tolerance = tolerance

    def fit(self, X: Any, y: Any) -> Self:
        """Solve over all pairs. Sums per identity stand in for the pairs, so the cost is linear in the rows."""
        level = loosened_level(self.alpha, self.tolerance, "alpha")
        items = Items.group(X, y)
        rows = unit_rows(items.features)
        sums, total = np.add.reduceat(rows, items.starts), rows.sum(axis=0)
        within = sums.T @ sums
        positive = (within - rows.T @ rows) / (2 * items.num_positives)
        negative = (np.outer(total, total) - within) / (2 * items.num_negatives)
        self.matrix_ = solve_bilinear(positive, negative, level)
        self._check_columns(X, reset=True)
        return self

    def _similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # The polarisation identity: x + z and |x - z| do not depend on the order of the sides, even in rounding.
        first, second = unit_rows(first), unit_rows(second)
        total, difference = first + second, first - second
        return 0.5 + (np.vecdot(total @ self.matrix_, total) - np.vecdot(difference @ self.matrix_, difference)) / 8
