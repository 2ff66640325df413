"""How many rows to keep from training, and what they will certify, from counts alone."""

from collections.abc import Callable

import numpy as np

from .risk import log_utility, share_by_need

# Recall grows with the logarithms of the training rows and of the rate that a threshold reaches, in about these ratios.
_WORTH_OF_TRAINING, _WORTH_FOR_A_HEAD = 0.5, 0.2


def is_kept(sizes: np.ndarray, rates: np.ndarray, confidence: float) -> np.ndarray:
    """Whether each promise is certified with these numbers of independent rows."""
    return share_by_need(np.floor(sizes).astype(np.int64), rates, 1 - confidence).certified_rate <= rates


def best_share(
    sizes_at: Callable[[float], np.ndarray],
    rates: np.ndarray,
    confidence: float,
    shares: tuple[float, ...],
    frozen: bool,
    earlier: float | None = None,
) -> float:
    """The share of rows to hold out that certifies most promises, and then is expected to deliver most recall.

    An `earlier` share is kept if it certifies as many.
    """

    def worth(share: float) -> tuple[int, float]:
        sizes = np.floor(sizes_at(share)).astype(np.int64)
        errors, kept, _ = share_by_need(sizes, rates, 1 - confidence)
        reached = np.minimum(log_utility(errors) - np.log1p(sizes), np.log(rates))
        return int((kept <= rates).sum()), reached.mean() + (
            _WORTH_FOR_A_HEAD if frozen else _WORTH_OF_TRAINING
        ) * np.log1p(-share)

    best = max(shares, key=worth)
    return earlier if earlier is not None and worth(earlier)[0] >= worth(best)[0] else best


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
