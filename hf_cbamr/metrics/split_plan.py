"""How many rows to keep from training, and what they will certify, from counts alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .risk import log_utility, share_by_need

# Whole subjects are drawn, so a split can come out a little smaller than its share.
_SHORTFALL = 0.98
# How steeply the shares may fall with the number of negatives.
_SLOPES = (1, 1 / 3, 1 / 8, 0)


class Demand(NamedTuple):
    """For each promise, its independent rows, its rate and its highest class. `class_sizes` counts all rows."""

    sizes: np.ndarray
    rates: np.ndarray
    highest: np.ndarray
    class_sizes: np.ndarray


def is_kept(sizes: np.ndarray, rates: np.ndarray, confidence: float) -> np.ndarray:
    """Whether each promise is certified with these numbers of independent rows."""
    return share_by_need(np.floor(sizes).astype(np.int64), rates, 1 - confidence).certified_rate <= rates


def falling_shares(demand: Demand, first: float, least: float) -> list[tuple[float, ...]]:
    """Some ways to hold out a share of each class, from `first` down. A class that no promise needs gives `least`."""
    fewest = np.full(len(demand.class_sizes), np.inf)
    np.minimum.at(fewest, demand.highest, (demand.sizes + 1e-9) * demand.rates)
    wanted = (np.where(fewest < np.inf, first * (fewest.min() / fewest) ** slope, 0).clip(least) for slope in _SLOPES)
    return list(dict.fromkeys(tuple(np.maximum.accumulate(own[::-1])[::-1].round(2).tolist()) for own in wanted))


def worth_of_shares(demand: Demand, shares: tuple[float, ...], confidence: float, worth: float) -> tuple[int, float]:
    """How many promises these shares certify, and then a measure of the recall that they are expected to deliver."""
    sizes = np.floor(_SHORTFALL * np.array(shares)[demand.highest] * demand.sizes).astype(np.int64)
    errors, kept, _ = share_by_need(sizes, demand.rates, 1 - confidence)
    reached = np.minimum(log_utility(errors) - np.log1p(sizes), np.log(demand.rates))
    # A cut learns as much as the harmonic mean of the rows on its two sides.
    learnt = (1 - np.array(shares)) * demand.class_sizes.clip(1)
    below = learnt.cumsum()[:-1]
    return int((kept <= demand.rates).sum()), reached.mean() + worth * np.log(below * (1 - below / learnt.sum())).mean()


def least_factor(suffices: Callable[[float], bool | np.bool_], most: float) -> float | None:
    """The smallest factor up to `most` that suffices, rounded up to within a tenth."""
    factors = 1.1 ** np.arange(1, np.log(most) / np.log(1.1))
    return next((float(factor) for factor in factors if suffices(factor)), None)


def least_count(suffices: Callable[[int], bool | np.bool_], start: int) -> int:
    """A count from `start` on that suffices, while the one before it does not."""
    low, high = start, start
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 1:
        low, high = (low, middle) if suffices(middle := (low + high) // 2) else (middle, high)
    return high
