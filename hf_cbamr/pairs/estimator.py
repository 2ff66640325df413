"""What the scikit-learn-style similarity learners share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from .evaluation import evaluate_pairs
from .items import check_sides


class SimilarityEstimator(BaseEstimator, ABC):
    """Is fitted on items `X` with identities `y`, and then scores pairs."""

    n_features_in_: int

    def similarity(self, first: Any, second: Any) -> np.ndarray:
        """Score pairs. Swapping the two sides changes no bit of a score.

        Args:
            first: The features of each pair's first item, of shape (n, D).
            second: Those of its second item, of the same shape.

        Returns:
            The n scores. A higher one means more alike.
        """
        check_is_fitted(self)
        sides = check_sides(first, second, self.n_features_in_)
        self._check_columns(first, second, reset=False)
        return self._similarity(*sides)

    def score(self, X: Any, y: Any) -> float:
        """Measure the similarity, for scikit-learn's searches to maximise.

        Args:
            X: The items' features, of shape (N, D).
            y: Each item's identity.

        Returns:
            The AUC over all pairs.
        """
        check_is_fitted(self)
        self._check_columns(X, reset=False)
        # The AUC does not depend on the rate, and one half never warns of too few negatives.
        return evaluate_pairs(X, y, 0.5, similarity=self._similarity, num_resamples=0).auc

    def _check_columns(self, *tables: Any, reset: bool) -> None:
        """Keep scikit-learn's `feature_names_in_`, and refuse other columns or another order of them."""
        for position, table in enumerate(tables):
            validate_data(self, table, skip_check_array=True, reset=reset and position == 0)

    @abstractmethod
    def _similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray: ...
