"""How many rows to keep from training, and what they will certify, from counts alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .allotment import Claims, allot, lowest_rates
from .risk import log_utility

# Whole subjects are drawn, so a split can come out a little smaller than its share.
_SHORTFALL = 0.98
# How steeply the shares may fall with the number of negatives.
_SLOPES = (1, 1 / 3, 1 / 8, 0)


class Demand(NamedTuple):
    """The promises' claims if every row were held out, each one's highest class, and the rows of each class."""

    claims: Claims
    highest: np.ndarray
    class_sizes: np.ndarray

    def held_out(self, shares: tuple[float, ...]) -> Claims:
        """The claims that are expected if these shares of the classes are held out."""
        return self.claims.with_sizes(_SHORTFALL * np.array(shares)[self.highest] * self.claims.sizes)


def falling_shares(demand: Demand, first: float, least: float) -> list[tuple[float, ...]]:
    """Some ways to hold out a share of each class, from `first` down. A class that no promise needs gives `least`."""
    fewest = np.full(len(demand.class_sizes), np.inf)
    np.minimum.at(fewest, demand.highest, (demand.claims.sizes + 1e-9) * demand.claims.rates)
    ways = []
    for slope in _SLOPES:
        wanted = np.where(fewest < np.inf, first * (fewest.min() / fewest) ** slope, 0).clip(least)
        never_rising = np.maximum.accumulate(wanted[::-1])[::-1]
        ways.append(tuple(never_rising.round(2).tolist()))
    return list(dict.fromkeys(ways))


def worth_of_shares(demand: Demand, shares: tuple[float, ...], confidence: float, worth: float) -> tuple[int, float]:
    """How many promises these shares certify, and then a measure of the recall that they are expected to deliver."""
    claims = demand.held_out(shares)
    allowance = allot(claims, 1 - confidence)
    log_rates_reached = np.minimum(log_utility(allowance.errors) - np.log1p(claims.sizes), np.log(claims.rates))
    # A cut learns as much as the harmonic mean of the rows on its two sides.
    learnt = (1 - np.array(shares)) * demand.class_sizes.clip(1)
    below = learnt.cumsum()[:-1]
    log_rows_learnt = np.log(below * (1 - below / learnt.sum()))
    certified = int((allowance.certified_rate <= claims.rates).sum())
    return certified, log_rates_reached.mean() + worth * log_rows_learnt.mean()


def rise_of_rates(demand: Demand, shares: tuple[float, ...], confidence: float) -> float:
    """The logarithm of the factors by which the rates must rise with these shares, summed over the promises."""
    claims = demand.held_out(shares)
    return float(np.log(lowest_rates(claims, 1 - confidence) / claims.rates).sum())


def least_factor(suffices: Callable[[float], bool | np.bool_], most: float) -> float | None:
    """The smallest factor up to `most` that suffices, rounded up to within a tenth."""
    factors = 1.1 ** np.arange(1, np.log(most) / np.log(1.1))
    return next((float(factor) for factor in factors if suffices(factor)), None)


def least_count(suffices: Callable[[int], bool | np.bool_], start: int) -> int:
    """A count from `start` on that suffices, while the one before it does not."""
    low = start
    high = start
    while not suffices(high):
        low = high
        high *= 2
    while high - low > 1:
        middle = (low + high) // 2
        if suffices(middle):
            high = middle
        else:
            low = middle
    return high


def least_lasting_count(suffices: Callable[[int], bool | np.bool_], start: int, always_enough: int) -> int:
    """A count from which on all suffice, as far as steps of 0.2% show, while the one before it does not.

    One more row can let an earlier cut afford another error, which leaves less of the risk for a later one.
    """
    enough = always_enough
    while enough > start:
        fewer = max(start, enough - 1 - enough // 500)
        if not suffices(fewer):
            return next(count for count in range(fewer + 1, enough + 1) if all(map(suffices, range(count, enough))))
        enough = fewer
    return enough
