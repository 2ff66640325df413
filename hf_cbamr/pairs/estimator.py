"""What the scikit-learn-style similarity learners share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .evaluation import evaluate_pairs
from .items import check_sides


class SimilarityEstimator(BaseEstimator, ABC):
    """Is fitted on items `X` with identities `y`, and then scores pairs."""

    n_features_in_: int

    def similarity(self, first: Any, second: Any) -> np.ndarray:
        """The score of each pair of rows. Swapping the two sides changes no bit of it."""
        check_is_fitted(self)
        return self._similarity(*check_sides(first, second, self.n_features_in_))

    def score(self, X: Any, y: Any) -> float:
        """The AUC over all pairs, which scikit-learn's searches maximise."""
        # The AUC does not depend on the rate, and one half never warns of too few negatives.
        return evaluate_pairs(X, y, 0.5, similarity=self.similarity, num_resamples=0).auc

    @abstractmethod
    def _similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray: ...
