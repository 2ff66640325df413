"""Share the risk of a miss of the budget among promises, from counts alone. docs/guarantee.md has the argument.

A promise is a rate to keep among n independent rows. Allowing c errors there risks BinomialCDF(c; n, rate).
"""

import bisect
import math
from typing import NamedTuple

import numpy as np

# Of an equal share: what a promise that cannot be kept gets at least, to state the rate that it does keep.
_LEAST_SHARE = 0.1
# Of the risk: what is too little to be worth planning, and the number of parts that the rest is planned in.
_NEGLIGIBLE, _RISK_STEPS = 1e-3, 1000


class Allowance(NamedTuple):
    """For each promise, the errors to allow, and the rate that this keeps: its own, or else a higher one."""

    errors: np.ndarray
    kept: np.ndarray


def negatives_needed(fpr: float, confidence: float, num_promises: int) -> int:
    """With this many independent rows each, all promises can be kept."""
    return math.ceil(math.log((1 - confidence) / num_promises) / math.log1p(-fpr))


def share_equally(sizes: np.ndarray, rates: np.ndarray, risk: float) -> Allowance:
    share = risk / len(sizes)
    errors = np.array([_most_errors(size, rate, share) for size, rate in zip(sizes.tolist(), rates, strict=True)])
    return Allowance(errors, np.where((1 - rates) ** sizes <= share, rates, _rate_without_errors(sizes, share)))


def share_by_need(sizes: np.ndarray, rates: np.ndarray, risk: float) -> Allowance:
    """Keep as many promises as the risk allows, then spend the rest where it gains most."""
    costs, share = (1 - rates) ** sizes, risk / len(sizes)
    is_kept = sizes > 0
    for dearest in np.argsort(-costs, kind="stable"):
        if costs[is_kept].sum() + np.count_nonzero(~is_kept & (sizes > 0)) * _LEAST_SHARE * share <= risk:
            break
        is_kept[dearest] = False
    left, short = risk - costs[is_kept].sum(), np.count_nonzero(~is_kept & (sizes > 0))
    reserved = min(share, left / max(short, 1))
    errors = np.zeros(len(sizes), dtype=np.int64)
    errors[is_kept] = _spend(sizes[is_kept].tolist(), rates[is_kept].tolist(), left - short * reserved)
    return Allowance(errors, np.where(is_kept, rates, np.maximum(rates, _rate_without_errors(sizes, reserved))))


def worth_of(errors: np.ndarray) -> np.ndarray:
    """Recall grows about as the logarithm of the errors allowed; faster at first, as wrong labels top the negatives."""
    return np.log(errors + 0.5)


def _spend(sizes: list[int], rates: list[float], spare: float) -> list[int]:
    """The counts of the greatest total worth, as a knapsack: half of `spare` is split evenly if there are very many."""
    from scipy.special import bdtr  # not at the top: SciPy would treble the metric's import time

    prepaid = spare * (_NEGLIGIBLE if len(sizes) < _RISK_STEPS / 10 else 0.5)
    step, best, choices = (spare - prepaid) / _RISK_STEPS, np.zeros(_RISK_STEPS + 1), []
    for size, rate in zip(sizes, rates, strict=True):
        # Past the mean less one, the binomial no longer bounds a mix of classes.
        most = min(_most_errors(size, rate, spare + bdtr(0, size, rate)), max(0, math.floor(size * rate) - 1))
        counts = np.arange(min(most, _most_errors(size, rate, prepaid / len(sizes))), most + 1)
        risks = bdtr(counts, size, rate)
        costs = np.ceil((risks - risks[0]) / step).astype(int) if len(counts) > 1 else np.zeros(1, dtype=int)
        totals = np.full((len(counts), len(best)), -np.inf)
        for option in np.flatnonzero(costs <= _RISK_STEPS):
            totals[option, costs[option] :] = best[: len(best) - costs[option]] + worth_of(counts[option])
        best = totals.max(axis=0)
        choices.append((counts, costs, totals.argmax(axis=0)))
    errors, left = [], _RISK_STEPS
    for counts, costs, chosen in reversed(choices):
        errors.append(int(counts[chosen[left]]))
        left -= costs[chosen[left]]
    return errors[::-1]


def _most_errors(size: int, rate: float, risk: float) -> int:
    """The largest count c with BinomialCDF(c; size, rate) <= risk, or 0."""
    from scipy.special import bdtr

    return bisect.bisect_right(range(1, size), risk, key=lambda count: bdtr(count, size, rate))


def _rate_without_errors(sizes: np.ndarray, risk: float) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 1 - risk ** (1 / sizes)
