"""Share some risk among constraints whose counts tell nothing of each other's rows. `allotment` says which do.

A constraint is a rate to keep among n independent rows. Allowing c errors there risks BinomialCDF(c; n, rate), and
so does each further order of the inputs that it tries, with its own c.
"""

import bisect
import math
from typing import NamedTuple

import numpy as np

# Of an equal share: what a constraint that cannot be kept gets at least, to state the rate that it does keep.
_LEAST_SHARE = 0.1
# Of the risk: what is too little to be worth planning, and the number of parts that the rest is planned in.
_NEGLIGIBLE, _RISK_STEPS = 1e-3, 1000
# What comparing one to four orders is worth, on the scale of `log_utility`. A second order saves a cut from collapse.
_UTILITY_OF_ORDERS = np.array([0, 1.2, 1.3, 1.35])
MAX_ORDERS = len(_UTILITY_OF_ORDERS)
# Of the first order's risk: what each further one may take. It is seldom needed, and then gains a great deal.
_SHARE_OF_FURTHER_ORDERS = 0.2


class Allowance(NamedTuple):
    """For each constraint, its first order's errors, the rate that they keep (its own or more), and its orders."""

    errors: np.ndarray
    certified_rate: np.ndarray
    orders: np.ndarray


def negatives_needed(fpr: float, confidence: float, num_constraints: int) -> int:
    """With this many independent rows each, all constraints can be kept."""
    return math.ceil(math.log((1 - confidence) / num_constraints) / math.log1p(-fpr))


def share_by_need(sizes: np.ndarray, rates: np.ndarray, risk: float, max_orders: np.ndarray | int = 1) -> Allowance:
    """Keep as many constraints as the risk allows, then spend the rest where it gains most."""
    is_kept, left, short = _keep_most(sizes, rates, risk)
    reserved = min(risk / len(sizes), left / max(short, 1))
    errors, orders = np.zeros(len(sizes), dtype=np.int64), np.ones(len(sizes), dtype=np.int64)
    wanted = (values[is_kept].tolist() for values in np.broadcast_arrays(sizes, rates, max_orders))
    errors[is_kept], orders[is_kept] = _spend(list(zip(*wanted, strict=True)), left - short * reserved)
    certified_rate = np.where(is_kept, rates, np.maximum(rates, _rate_without_errors(sizes, reserved)))
    return Allowance(errors, certified_rate, orders)


def risk_spent(sizes: np.ndarray, allowance: Allowance) -> float:
    """The sum of the chances that a constraint exceeds the rate that it is said to keep."""
    spent = 0.0
    for size, errors, rate, orders in zip(sizes.tolist(), *allowance, strict=True):
        if size:
            spent += float(_risk_of(size, rate, np.array(errors), orders))
    return spent


def errors_per_order(size: int, rate: float, errors: int, planned: int, used: int) -> list[int]:
    """The errors of each order that is `used`. A single one gets the risk of all that were `planned`."""
    if used == 1 < planned:
        return [max(errors, most_errors(size, rate, float(_risk_of(size, rate, np.array(errors), planned))))]
    return [errors] + [int(_errors_of_further_orders(size, rate, np.array(errors)))] * (used - 1)


def _errors_of_further_orders(size: int, rate: float, errors: np.ndarray) -> np.ndarray:
    from scipy.special import bdtr

    risks = bdtr(np.arange(errors.max() + 1), size, rate)
    return np.minimum(errors, np.searchsorted(risks[1:], _SHARE_OF_FURTHER_ORDERS * risks[errors], "right"))


def _risk_of(size: int, rate: float, errors: np.ndarray, orders: np.ndarray | int) -> np.ndarray:
    from scipy.special import bdtr

    return bdtr(errors, size, rate) + (orders - 1) * bdtr(_errors_of_further_orders(size, rate, errors), size, rate)


def log_utility(errors: np.ndarray) -> np.ndarray:
    """Recall grows about as the logarithm of the errors allowed; faster at first, as wrong labels top the negatives."""
    return np.log(errors + 0.5)


def _keep_most(sizes: np.ndarray, rates: np.ndarray, risk: float) -> tuple[np.ndarray, float, int]:
    """Which constraints can be kept without errors, the risk that is then left, and how many others have any rows."""
    costs, is_kept = (1 - rates) ** sizes, sizes > 0
    for dearest in np.argsort(-costs, kind="stable"):
        if costs[is_kept].sum() + np.sum(~is_kept & (sizes > 0)) * _LEAST_SHARE * risk / len(sizes) <= risk:
            break
        is_kept[dearest] = False
    return is_kept, risk - costs[is_kept].sum(), int(np.sum(~is_kept & (sizes > 0)))


def _spend(wanted: list[tuple[int, float, int]], spare: float) -> tuple[list[int], list[int]]:
    """The errors and orders of the greatest utility, as a knapsack. Very many constraints split half of it evenly."""
    from scipy.special import bdtr  # not at the top: SciPy would treble the metric's import time

    prepaid = spare * (_NEGLIGIBLE if len(wanted) < _RISK_STEPS / 10 else 0.5)
    step, best, choices = max(spare - prepaid, 1e-300) / _RISK_STEPS, np.zeros(_RISK_STEPS + 1), []
    for size, rate, max_orders in wanted:
        paid = bdtr(0, size, rate) + prepaid / len(wanted)
        least, most = (most_errors(size, rate, risk) for risk in (paid / max_orders, paid + spare - prepaid))
        counts, orders = np.mgrid[least : most + 1, 1 : max_orders + 1].reshape(2, -1)
        costs = np.ceil((_risk_of(size, rate, counts, orders) - paid) / step).clip(0, _RISK_STEPS + 1).astype(int)
        utilities = log_utility(counts) + _UTILITY_OF_ORDERS[orders - 1]
        totals = np.full((len(counts), len(best)), -np.inf)
        for option in np.flatnonzero(costs <= _RISK_STEPS):
            totals[option, costs[option] :] = best[: len(best) - costs[option]] + utilities[option]
        best = totals.max(axis=0)
        choices.append((counts, orders, costs, totals.argmax(axis=0)))
    errors, chosen_orders, left = [], [], _RISK_STEPS
    for counts, orders, costs, chosen in reversed(choices):
        errors.append(int(counts[chosen[left]]))
        chosen_orders.append(int(orders[chosen[left]]))
        left -= costs[chosen[left]]
    return errors[::-1], chosen_orders[::-1]


def most_errors(size: int, rate: float, risk: float) -> int:
    """The largest count c with BinomialCDF(c; size, rate) <= risk, or 0."""
    from scipy.special import bdtr

    # Past the mean less one, the binomial no longer bounds a mix of classes.
    return bisect.bisect_right(range(1, math.floor(size * rate)), risk, key=lambda count: bdtr(count, size, rate))


def _rate_without_errors(sizes: np.ndarray, risk: float) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 1 - risk ** (1 / sizes)
