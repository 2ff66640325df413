"""Order all labels from most to least likely, learning from ordinary classification data.

A ranking is a *rank vector*: entry k is the place of label k, and 1 is the best place.
"""

from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from scipy.stats import rankdata
from sklearn.base import clone
from sklearn.multiclass import OneVsOneClassifier
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

__all__ = ["OneVsOneRanker", "kendall_distance", "sample_btlp", "top_k_risk"]


class OneVsOneRanker(OneVsOneClassifier):
    """Rank labels by the duels they win, with one copy of `estimator` for each pair of labels.

    Duels that form a cycle leave labels level on wins. Those are ordered by their summed duel probabilities, then
    by their position in `classes_`, so the ranking is always a permutation. Features are checked by `estimator`:
    missing values are refused unless it supports them.

    Args:
        estimator: A scikit-learn classifier, or a pipeline that ends in one.
        n_jobs: The number of duels that are fitted at once.

    Examples:
        >>> from sklearn.linear_model import LogisticRegression
        >>> sizes = [[0], [1], [4], [5], [8], [9]]
        >>> ranker = OneVsOneRanker(LogisticRegression()).fit(sizes, ["S", "S", "M", "M", "L", "L"])
        >>> ranker.predict_order([[6]]).tolist()
        [['M', 'L', 'S']]
    """

    _takes_raw_features = False

    def fit(self, X: Any, y: ArrayLike, **fit_params: Any) -> Self:
        """Fit a copy of `estimator` on the rows of each pair of labels.

        Args:
            X: The rows' features. Texts and data frames reach `estimator` as they are.
            y: Each row's label.
            **fit_params: Routed to `estimator`, as in `OneVsOneClassifier`.

        Returns:
            This ranker, fitted.
        """
        is_pairwise = get_tags(self).input_tags.pairwise
        self._takes_raw_features = _is_raw(X) and not is_pairwise and not fit_params
        if not self._takes_raw_features:
            return super().fit(X, y, **fit_params)
        validate_data(self, X, skip_check_array=True)
        labels = column_or_1d(y, warn=True)
        check_consistent_length(X, labels)
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        self.pairwise_indices_ = None
        if len(self.classes_) == 1:
            raise ValueError("OneVsOneRanker can not be fit when only one class is present.")
        self.estimators_ = Parallel(n_jobs=self.n_jobs)(
            delayed(_fit_duel)(self.estimator, X, labels, first, second)
            for first, second in combinations(self.classes_, 2)
        )
        return self

    def rank(self, X: ArrayLike) -> np.ndarray:
        """Give each label its place.

        Args:
            X: The rows' features.

        Returns:
            Rank vectors of shape (N, K), with columns in the order of `classes_`.
        """
        return rankdata(-self._label_scores(X), method="ordinal", axis=1).astype(np.int64)

    def predict_order(self, X: ArrayLike) -> np.ndarray:
        """List the labels, most likely first.

        Args:
            X: The rows' features.

        Returns:
            Each row's labels, of shape (N, K).
        """
        order = np.argsort(self.rank(X), axis=1)
        return self.classes_[order]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Choose the most likely label.

        Args:
            X: The rows' features.

        Returns:
            Each row's first label, of shape (N,).
        """
        return self.predict_order(X)[:, 0]

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Score the labels.

        Args:
            X: The rows' features.

        Returns:
            Duels won plus a tie-break below 1, of shape (N, K). For two classes, the second's lead, of shape (N,).
        """
        scores = self._label_scores(X)
        return scores[:, 1] - scores[:, 0] if self.n_classes_ == 2 else scores

    def cycle_rate(self, X: ArrayLike) -> float:
        """Measure how often the duels form a cycle.

        Args:
            X: The rows' features.

        Returns:
            The share of rows whose duels contradict every order of the labels.
        """
        wins, _ = self._duels(X)
        # A tournament has no cycle exactly when its win counts all differ.
        gaps = np.diff(np.sort(wins, axis=1), axis=1)
        has_cycle = (gaps == 0).any(axis=1)
        return float(has_cycle.mean())

    def _label_scores(self, X: ArrayLike) -> np.ndarray:
        wins, probabilities = self._duels(X)
        return wins + probabilities / self.n_classes_

    def _duels(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each label's count of wins and its summed probability of winning."""
        check_is_fitted(self)
        is_raw = self._takes_raw_features
        X = validate_data(self, X, accept_sparse=True, ensure_all_finite=False, reset=False, skip_check_array=is_raw)
        num_rows = X.shape[0] if hasattr(X, "shape") else len(X)  # A sparse matrix has no length.
        wins = np.zeros((num_rows, self.n_classes_))
        probabilities = np.zeros_like(wins)
        for duel, (first, second) in enumerate(combinations(range(self.n_classes_), 2)):
            features = X if self.pairwise_indices_ is None else X[:, self.pairwise_indices_[duel]]
            won, probability = _duel(self.estimators_[duel], features)
            wins[:, [first, second]] += np.column_stack([~won, won])
            probabilities[:, [first, second]] += np.column_stack([1 - probability, probability])
        return wins, probabilities


def _is_raw(X: Any) -> bool:
    """Whether turning `X` into an array of numbers would fail, or lose its columns' names and types."""
    if hasattr(X, "columns") or hasattr(X, "iloc"):
        return True
    if not isinstance(X, list | tuple | np.ndarray) or np.size(X[:1]) == 0:
        return False
    return isinstance(X[0], str | dict)


def _fit_duel(estimator: Any, X: Any, labels: np.ndarray, first: Any, second: Any) -> Any:
    """A copy of `estimator` that tells the `second` label (1) from the `first` (0)."""
    rows = np.flatnonzero(np.isin(labels, [first, second]))
    is_second = labels[rows] == second
    return clone(estimator).fit(_safe_indexing(X, rows), is_second.astype(int))


def _duel(classifier: Any, features: Any) -> tuple[np.ndarray, np.ndarray]:
    """Whether the duel's second label wins, and with what probability."""
    won = classifier.predict(features) == 1
    if hasattr(classifier, "predict_proba"):
        return won, classifier.predict_proba(features)[:, 1]
    if hasattr(classifier, "decision_function"):
        return won, expit(np.ravel(classifier.decision_function(features)))
    return won, won.astype(float)


def sample_btlp(weights: ArrayLike, size: int | None = None, *, seed: int | None = None) -> np.ndarray:
    """Draw rank vectors from the Bradley-Terry-Luce-Plackett model.

    Labels are drawn one after another, in proportion to the weights that remain; labels of weight 0 come last, in
    random order.

    Args:
        weights: Each label's weight, of shape (K,) or (N, K).
        size: Adds a leading axis of this many draws.
        seed: Seeds the draws.

    Returns:
        Rank vectors in the shape of `weights`, or `size` of those.

    Examples:
        >>> ranks = sample_btlp([0, 5, 1], size=100, seed=0)
        >>> ranks.shape, set(ranks[:, 0].tolist())
        ((100, 3), {3})
    """
    values = check_array(weights, ensure_2d=False, dtype=float, ensure_non_negative=True, input_name="weights")
    if not values.any(axis=-1).all():
        raise ValueError("A row of weights is all zeros. Give at least one label a positive weight.")
    shape = values.shape if size is None else (size, *values.shape)
    # Sorting the log-weights plus Gumbel noise is the same as drawing one label after another.
    noise = np.random.default_rng(seed).gumbel(size=shape)
    with np.errstate(divide="ignore"):
        keys = np.log(values) + noise
    best_first = np.lexsort((-noise, -keys))  # The noise alone orders the labels of weight 0.
    return best_first.argsort(axis=-1) + 1


def kendall_distance(ranks: ArrayLike, other_ranks: ArrayLike) -> np.ndarray:
    """Count the pairs of labels that two rankings order differently.

    Args:
        ranks: Rank vectors, of shape (K,) or (N, K).
        other_ranks: Those to compare with. The two shapes broadcast.

    Returns:
        The count for each row, or a single one for two single rank vectors.

    Examples:
        >>> kendall_distance([1, 2, 3], [[1, 2, 3], [2, 1, 3], [3, 2, 1]]).tolist()
        [0, 1, 3]
    """
    first = _check_ranks(ranks, "ranks")
    second = _check_ranks(other_ranks, "other_ranks")
    if first.shape[-1] != second.shape[-1]:
        raise ValueError(f"The rankings hold {first.shape[-1]} and {second.shape[-1]} labels. Rank the same labels.")
    discordant = []
    for label in range(first.shape[-1]):
        is_ahead_in_first = first[..., [label]] < first
        is_behind_in_second = second[..., [label]] > second
        discordant.append((is_ahead_in_first & is_behind_in_second).sum(axis=-1))
    return np.sum(discordant, axis=0)


def top_k_risk(y_true: ArrayLike, ranks: ArrayLike, k: int = 1, *, labels: ArrayLike | None = None) -> float:
    """Measure how often the true label is ranked below place `k`.

    Args:
        y_true: Each row's true label, of shape (N,).
        ranks: Rank vectors, of shape (N, K).
        k: The last place that counts as right.
        labels: The names of the columns of `ranks`, such as a ranker's `classes_`. The default is 0 to K-1, if 0
            occurs in `y_true`.

    Returns:
        The share of such rows: one minus the top-k accuracy.

    Examples:
        >>> top_k_risk(["cat", "dog"], [[1, 2, 3], [1, 3, 2]], k=2, labels=["cat", "dog", "fox"])
        0.5
    """
    places = _check_ranks(ranks, "ranks")
    truth = np.asarray(y_true)
    names = np.arange(places.shape[-1]) if labels is None else np.asarray(labels)
    if k < 1 or k != int(k):
        raise ValueError(f"k must be a whole number of at least 1, got {k}.")
    are_distinct = len(np.unique(names)) == len(names)
    if truth.ndim != 1 or not are_distinct or places.shape != (len(truth), len(names)):
        raise ValueError(
            f"ranks has shape {places.shape}, y_true {truth.shape} and labels {names.shape}. "
            "Give one row of ranks per true label and one distinct label per column."
        )
    known = np.isin(truth, names)
    if not known.all():
        raise ValueError(f"y_true holds unranked labels {np.unique(truth[~known])[:5]}. Pass labels=ranker.classes_.")
    if labels is None and 0 not in truth:
        raise ValueError("y_true has no label 0, so its labels could start at 0 or at 1. Pass labels=ranker.classes_.")
    true_places = places[truth[:, None] == names]
    return float((true_places > k).mean())


def _check_ranks(ranks: ArrayLike, name: str) -> np.ndarray:
    values = check_array(ranks, ensure_2d=False, input_name=name)
    if (np.sort(values, axis=-1) != np.arange(1, values.shape[-1] + 1)).any():
        raise ValueError(
            f"{name} must hold permutations of 1 to {values.shape[-1]}, where entry k is the place of label k. "
            "Convert scores with scipy.stats.rankdata(-scores, method='ordinal', axis=-1)."
        )
    return values
