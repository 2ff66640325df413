"""Find likely wrong labels, and outliers, from features and the order of the classes."""

from typing import NamedTuple

import numpy as np

_PENALTIES = np.logspace(0, 5, 11)
_NEIGHBOURS = 5
_OUTLYING_SPREADS = 4.0
_MOST_COMPARED = 2000


class Suspicion(NamedTuple):
    """Per row: the odds against its label, weighted by how far off it would be, and the class that others suggest."""

    odds: np.ndarray
    suggested: np.ndarray


def suspect_labels(features: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> Suspicion:
    """Each row's class is predicted by models of the other folds: a ridge regression per cut, made probabilities by a
    logistic regression. A label two classes off outranks one next door."""
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.preprocessing import StandardScaler

    scale = StandardScaler().fit_transform
    classes = np.unique(labels)
    is_above = (labels[:, None] > classes[:-1]).astype(float)
    per_cut = cross_val_predict(RidgeCV(_PENALTIES), scale(features), is_above, cv=PredefinedSplit(folds))
    per_cut = scale(per_cut.reshape(is_above.shape))
    chances = LogisticRegression(max_iter=1000).fit(per_cut, labels).predict_proba(per_cut)
    gaps = np.abs(classes - labels[:, None])
    # Squared, since graders often differ by one class and such a label does little harm.
    expected_harm = (chances * np.maximum(gaps - 0.5, 0) ** 2).sum(axis=1)
    chance_of_label = np.maximum(chances[gaps == 0], 1e-9)
    median_class = classes[(chances.cumsum(axis=1) < 0.5).sum(axis=1)]
    return Suspicion(expected_harm / chance_of_label, median_class)


def find_outliers(features: np.ndarray) -> np.ndarray:
    """Rows that are much further from their nearest neighbours than rows usually are."""
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    points = normalize(features)
    # A sample stands for all rows, so that the cost grows only in proportion to them.
    sample = np.random.default_rng(0).permutation(len(features))[:_MOST_COMPARED]
    count = min(_NEIGHBOURS, len(sample) - 1)
    nearest = NearestNeighbors(n_neighbors=count + 1).fit(points[sample]).kneighbors(points)[0]
    distances = nearest[:, :count].mean(axis=1)
    distances[sample] = nearest[sample, 1:].mean(axis=1)  # each of these is its own nearest
    low, middle, high = np.quantile(distances, [0.16, 0.5, 0.84])
    return distances > middle + _OUTLYING_SPREADS * (high - low) / 2
