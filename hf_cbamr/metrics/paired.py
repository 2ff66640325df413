"""Compare two rankers' decisions on the same rows, subject by subject. docs/evaluation.md describes the test."""

from typing import NamedTuple

import numpy as np

from .intervals import Interval

_DRAWS, _MOST_CELLS = 4000, 2**22


class PairedDifference(NamedTuple):
    """A challenger's rate less a baseline's: at each cut, and as their mean, with its one-sided p-value."""

    cuts: list[Interval]
    mean: Interval
    p_value: float


def paired_difference(
    ours: np.ndarray, theirs: np.ndarray, among: np.ndarray, subjects: np.ndarray
) -> PairedDifference:
    """The difference in the share of the rows `among` that are hits. All three have shape (N, cuts).

    It is a Bayesian bootstrap over subjects. Each bound adds one worst subject, as a small sample may lack those.
    For one cut and single rows, the p-value is that of McNemar's exact test.
    """
    num_cuts, measured = among.shape[1], np.flatnonzero(among.any(axis=0))
    sums = np.zeros((subjects.max() + 1, 2 * num_cuts))
    np.add.at(sums, subjects, np.hstack([(ours.astype(int) - theirs) * among, among]))
    kinds, counts = np.unique(sums, axis=0, return_counts=True)
    rng, chunk = np.random.default_rng(0), max(1, _MOST_CELLS // len(kinds))
    sizes = np.diff([*range(0, _DRAWS, chunk), _DRAWS])
    gains, totals = np.split(np.vstack([rng.gamma(counts, size=(n, len(counts))) @ kinds for n in sizes]), 2, axis=1)
    worst = rng.exponential(size=(_DRAWS, 1)) * kinds[:, num_cuts:].max(axis=0)
    with np.errstate(invalid="ignore"):
        estimates = np.divide(*np.split(sums.sum(axis=0), 2))
        lows, highs = ((gains + sign * worst) / (totals + worst) for sign in (-1, 1))

    def interval(cuts: np.ndarray | list[int]) -> Interval:
        low, high = (np.quantile(draws[:, cuts].mean(axis=1), q) for draws, q in ((lows, 0.025), (highs, 0.975)))
        return Interval(float(estimates[cuts].mean()), float(low), float(high))

    by_cut = [interval([cut]) for cut in range(num_cuts)]
    if not len(measured):
        return PairedDifference(by_cut, Interval(np.nan, np.nan, np.nan), 1.0)
    p_value = (np.count_nonzero(lows[:, measured].mean(axis=1) <= 0) + 1) / (_DRAWS + 1)
    return PairedDifference(by_cut, interval(measured), float(p_value))
