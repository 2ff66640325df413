"""The budget of a ranker that is calibrated again: what the user asked for before, with what they change now."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..metrics.budget import Budget, Rates, distinct_rates, per_cut, rates_by_name
from ..metrics.calibration import Calibration, asked_budget


def kept_budget(
    old: Calibration | None,
    labels: Sequence[str],
    *,
    fpr: Any = None,
    fnr: Any = None,
    cuts: str | Sequence[str] | None = None,
    confidence: float | None = None,
    grading: str | None = None,
    rate_per: str | None = None,
) -> Budget:
    """The arguments are a command's flags. One that is None stays as the user had it, and `fnr=0` lifts the cap."""
    before = asked_budget(old)
    named_cuts = [cuts] if isinstance(cuts, str) else cuts

    def changed(given: Any, previous: Rates, flag: str) -> Rates:
        if given is not None:
            return rates_by_name(labels, named_cuts or _wanted_cuts(before, labels), given, flag)
        if previous is None or not named_cuts:
            return previous
        if len(distinct_rates(previous)) > 1:
            raise ValueError(f"The ranker has a rate for each of its cuts. Give those of --cuts with {flag}.")
        return rates_by_name(labels, named_cuts, distinct_rates(previous), flag)

    lifts_cap = fnr is not None and not np.any(fnr)
    if confidence is None:
        confidence = before.confidence or Budget.confidence
    return Budget(
        fpr=changed(fpr, before.fpr, "--fpr"),
        confidence=confidence,
        fnr=None if lifts_cap else changed(fnr, before.fnr, "--fnr"),
        grading=grading or before.grading,
        rate_per=rate_per or before.rate_per,
        if_short=before.if_short if fpr is None else "refuse",
    )


def without_unseen_classes(budget: Budget, labels: Sequence[str], highest: int, reverse: bool) -> Budget:
    """Give up the cuts above the `highest` class in the rows, which say nothing about those cuts' negatives."""
    rates = per_cut(budget.fpr, len(labels) - 1)
    is_on = ~np.isnan(rates)
    is_seen = np.arange(len(rates)) <= highest
    if not (is_on & ~is_seen).any() or not (is_on & is_seen).any():
        return budget
    beyond = "below" if reverse else "above"
    warnings.warn(
        f"There are no rows {beyond} {labels[highest]!r}, so the cuts {beyond} {labels[highest + 1]!r} are off until a "
        "calibration has such rows. To certify them for these rows all the same, name them with --cuts.",
        stacklevel=3,
    )
    kept = np.where(is_on & is_seen, rates, None)  # type: ignore[call-overload]
    return budget.falling_back_to(tuple(kept))


def _wanted_cuts(budget: Budget, labels: Sequence[str]) -> list[str] | None:
    """The names of the cuts that have a rate, or None if all have."""
    num_cuts = len(labels) - 1
    is_off = np.isnan(per_cut(budget.fpr, num_cuts)) & np.isnan(per_cut(budget.fnr, num_cuts))
    if not is_off.any():
        return None
    return [labels[cut + 1] for cut in np.flatnonzero(~is_off).tolist()]
