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
        """The score of each pair of rows. Swapping the two sides changes no bit of it."""
        check_is_fitted(self)
        sides = check_sides(first, second, self.n_features_in_)
        self._check_columns(first, second, reset=False)
        return self._similarity(*sides)

    def score(self, X: Any, y: Any) -> float:
        """The AUC over all pairs, which scikit-learn's searches maximise."""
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
