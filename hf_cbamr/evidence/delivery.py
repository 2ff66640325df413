"""Measure what a ranker's grades deliver."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..metrics import Calibration, FewNegativesWarning, Interval
from ..metrics.budget import distinct_rates
from ..metrics.calibration import budget_of, rates_of, undecided
from ..metrics.groups import binomial_bounds
from ..metrics.read_outs import best_guesses
from .results import Delivery
from .scored_rows import ScoredRows
from .shortfalls import find_shortfalls

_RATES_TO_CHOOSE_FROM = (0.003, 0.01, 0.03, 0.05, 0.1)


def measure_delivery(
    rows: ScoredRows,
    calibration: Calibration,
    *,
    guess_thresholds: Sequence[float] | None = None,
    shared_rows: int = 0,
    prevalence: Any = None,
    calibration_rows: ScoredRows | None = None,
) -> Delivery:
    """`shared_rows` of the rows also set the thresholds. Other budgets are tried on any `calibration_rows`."""
    size, cuts = len(rows.label_names), np.arange(len(rows.label_names) - 1)
    low, high = calibration.grade_bounds(rows.cut_scores)
    is_positive = rows.labels[:, None] > cuts
    guesses = _confusion(rows.labels, best_guesses(rows.cut_scores, guess_thresholds), size)
    return Delivery(
        confusion=_confusion(rows.labels, low, size).tolist(),
        recall=[_share(rows, low > cut, is_positive[:, cut]) for cut in cuts],
        missed=(is_positive & (high[:, None] <= cuts)).sum(axis=0).tolist(),
        review=int(undecided(calibration, low, high).any(axis=1).sum()),
        best_guess=_agreement(guesses),
        shared_rows=shared_rows,
        prevalence=check_prevalence(prevalence, ~np.isnan(rates_of(calibration))),
        by_budget=_by_budget(calibration_rows or rows, calibration),
        shortfalls=find_shortfalls(rows, calibration_rows or rows, calibration),
    )


def check_prevalence(prevalence: Any, is_on: np.ndarray) -> list[float | None] | None:
    """One share for each cut in use, or one for all, as a share per cut."""
    if prevalence is None:
        return None
    shares = np.atleast_1d(np.array(prevalence, dtype=float))
    if len(shares) not in (1, is_on.sum()) or not ((shares > 0) & (shares < 1)).all():
        raise ValueError(
            f"--prevalence is the share of inputs that a cut should flag, such as 0.02: one for all cuts, or one for "
            f"each of the {is_on.sum()} in use. Found {prevalence}."
        )
    given = iter(np.broadcast_to(shares, is_on.sum()).tolist())
    return [next(given) if on else None for on in is_on]


def _confusion(labels: np.ndarray, grades: np.ndarray, size: int) -> np.ndarray:
    return np.bincount(labels * size + grades, minlength=size**2).reshape(size, size)


def _share(rows: ScoredRows, is_hit: np.ndarray, among: np.ndarray) -> Interval:
    """The share of rows, with the binomial bounds of as many trials as there are subjects."""
    share = is_hit[among].mean() if among.any() else np.nan
    trials = len(set(np.array(rows.subjects)[among])) if rows.subjects else int(among.sum())
    return Interval(float(share), *binomial_bounds(round(share * trials) if trials else 0, trials)[1:])


def _agreement(confusion: np.ndarray) -> dict[str, float]:
    observed = confusion / confusion.sum()
    distance = np.abs(np.subtract(*np.indices(confusion.shape)))
    by_chance = (np.outer(observed.sum(axis=1), observed.sum(axis=0)) * distance**2).sum()
    kappa = 1 - (observed * distance**2).sum() / by_chance if by_chance else np.nan
    return {"accuracy": float(observed.trace()), "mae": float((observed * distance).sum()), "kappa": float(kappa)}


def _by_budget(rows: ScoredRows, calibration: Calibration) -> list[dict[str, Any]]:
    """What the same rows would deliver at other false positive rates."""
    if calibration.fpr is None or calibration.each == "group":
        return []
    budget, is_on, tried = budget_of(calibration), ~np.isnan(rates_of(calibration)), []
    for rate in sorted({*_RATES_TO_CHOOSE_FROM, *distinct_rates(calibration.fpr)}):
        rates = rate if isinstance(budget.fpr, float) else tuple(rate if on else None for on in is_on)
        with warnings.catch_warnings(action="ignore", category=FewNegativesWarning):
            other = (
                calibration
                if rates == budget.fpr
                else rows.calibrate(replace(budget, fpr=rates, if_short="allow"), calibration.each)
            )
        grades = other.grades(rows.cut_scores)
        above = [grades[rows.labels > cut] > cut for cut in range(len(is_on))]
        recall = [float(found.mean()) if len(found) and on else None for found, on in zip(above, is_on, strict=True)]
        tried.append({"fpr": rate, "recall": recall, "certified": other.certified.tolist()})
    return tried
