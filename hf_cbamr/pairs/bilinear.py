"""Pointwise ROC optimisation over bilinear similarities, in closed form (Vogel, Bellet and Clémençon, 2018)."""

from typing import Any, Self

import numpy as np

from .estimator import SimilarityEstimator
from .items import Items, loosened_level, unit_rows

# Below this, the norm of a mean of unit-norm matrices is rounding error.
_NEGLIGIBLE = 1e-12


def solve_bilinear(positive: np.ndarray, negative: np.ndarray, level: float) -> np.ndarray:
    """The A that maximises <positive, A> subject to (1 + <negative, A>) / 2 <= level and a Frobenius norm <= 1."""
    bound = 2 * level - 1
    negative_norm = np.linalg.norm(negative)
    if bound < -negative_norm:
        raise ValueError(
            f"No bilinear similarity averages at most {level:g} on these negative pairs: the least is "
            f"{(1 - negative_norm) / 2:.6g}. Raise alpha or tolerance."
        )
    unconstrained = _direction(positive)
    if negative_norm <= _NEGLIGIBLE or np.vdot(unconstrained, negative) <= bound:
        return unconstrained
    # The bound fixes A's part along `negative`. The rest of its norm goes across, towards `positive`.
    along = negative / negative_norm
    across = _direction(positive - np.vdot(positive, along) * along)
    length_along = bound / negative_norm
    length_across = np.sqrt(max(0.0, 1 - length_along**2))
    return length_along * along + length_across * across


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

    Examples:
        >>> items = [[1.0, 0.1], [1.0, -0.1], [0.1, 1.0], [-0.1, 1.0]]
        >>> model = BilinearSimilarity().fit(items, ["ann", "ann", "bo", "bo"])
        >>> model.similarity([[1, 0], [1, 0]], [[1, 0], [0, 1]]).round(2).tolist()
        [0.85, 0.5]
    """

    def __init__(self, *, alpha: float = 0.5, tolerance: float = 0.0) -> None:
        self.alpha = alpha
        self.tolerance = tolerance

    def fit(self, X: Any, y: Any) -> Self:
        """Solve over all pairs. Sums per identity stand in for the pairs, so the cost is linear in the rows.

        Args:
            X: The items' features, of shape (N, D).
            y: Each item's identity.

        Returns:
            This estimator, fitted.
        """
        level = loosened_level(self.alpha, self.tolerance, "alpha")
        items = Items.group(X, y)
        rows = unit_rows(items.features)
        identity_sums = np.add.reduceat(rows, items.starts)
        total = rows.sum(axis=0)
        # Sums of the outer products x z' over ordered pairs of rows.
        with_itself = rows.T @ rows
        within_identities = identity_sums.T @ identity_sums
        over_all = np.outer(total, total)
        positive_mean = (within_identities - with_itself) / (2 * items.num_positives)
        negative_mean = (over_all - within_identities) / (2 * items.num_negatives)
        self.matrix_ = solve_bilinear(positive_mean, negative_mean, level)
        self._check_columns(X, reset=True)
        return self

    def _similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # The polarisation identity: x + z and |x - z| do not depend on the order of the sides, even in rounding.
        first = unit_rows(first)
        second = unit_rows(second)
        total = first + second
        difference = first - second
        return 0.5 + (self._quadratic_form(total) - self._quadratic_form(difference)) / 8

    def _quadratic_form(self, rows: np.ndarray) -> np.ndarray:
        return np.vecdot(rows @ self.matrix_, rows)
