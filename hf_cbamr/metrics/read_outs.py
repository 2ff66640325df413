"""From a classifier's outputs to cut scores, and from cut scores to a plain estimate of the class."""

from typing import Any

import numpy as np

from .inputs import check_scores


def cut_scores(logits: Any) -> np.ndarray:
    """Turn a column per class, lowest first, into a column per cut: the log-odds of the classes above it.

    Args:
        logits: Shape (N, M). Rows of probabilities, as from scikit-learn's `predict_proba`, are recognised.

    Returns:
        Shape (N, M - 1). A single column stays as it is.

    Examples:
        >>> cut_scores([[0.5, 0.25, 0.25]]).round(2)
        array([[ 0. , -1.1]])
    """
    values = check_scores(logits)
    if values.shape[1] == 1:
        return values
    return cut_scores_of_logits(log_probabilities(values) if are_probabilities(values) else values)


def are_probabilities(values: np.ndarray) -> bool:
    return bool((values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=1e-2))


def log_probabilities(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, np.finfo(float).tiny))


def cut_scores_of_logits(values: np.ndarray) -> np.ndarray:
    above = np.logaddexp.accumulate(values[:, ::-1], axis=1)[:, ::-1]
    return above[:, 1:] - np.logaddexp.accumulate(values, axis=1)[:, :-1]


def class_logits(scores: np.ndarray) -> np.ndarray:
    """The log-probability of each class, from the log-odds at each cut. No cut counts as likelier than a lower one."""
    scores = np.minimum.accumulate(scores, axis=1)
    edge = np.full((len(scores), 1), np.inf)
    lower = np.hstack([edge, scores])
    upper = np.hstack([scores, -edge])
    # The logarithm of sigmoid(lower) - sigmoid(upper), in a form that does not round large scores together.
    return -np.logaddexp(0, -lower) - np.logaddexp(0, upper) + np.log(np.maximum(-np.expm1(upper - lower), 1e-30))


def best_guesses(scores: np.ndarray, thresholds: Any = None) -> np.ndarray:
    """The number of cuts that are more likely passed than not: for log-odds, the median class."""
    return (scores > (0 if thresholds is None else np.asarray(thresholds))).sum(axis=1)


def fit_guess_thresholds(labels: np.ndarray, scores: np.ndarray) -> list[float] | None:
    """None if the scores serve as log-odds. A shared score or a pure ranking loss has no such zero, and gets the
    thresholds that give each class its true share."""
    if len(np.unique(labels)) <= scores.shape[1]:
        return None
    fitted = [float(np.quantile(column, np.mean(labels <= cut))) for cut, column in enumerate(scores.T)]
    error_at_zero = np.abs(best_guesses(scores) - labels).mean()
    error_if_fitted = np.abs(best_guesses(scores, fitted) - labels).mean()
    return fitted if error_if_fitted < 0.9 * error_at_zero else None
