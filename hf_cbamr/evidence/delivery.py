"""Measure what a ranker's grades deliver."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..metrics import Calibration, FewNegativesWarning, Interval
from ..metrics.actions import ACTIONS, actions_of
from ..metrics.budget import distinct_rates
from ..metrics.calibration import budget_of, cuts_in_use, rates_of, undecided
from ..metrics.groups import binomial_bounds
from ..metrics.inputs import check_subjects, encode
from ..metrics.read_outs import best_guesses
from .results import Delivery
from .scored_rows import ScoredRows
from .shortfalls import find_shortfalls

_RATES_TO_CHOOSE_FROM = (0.003, 0.01, 0.03, 0.05, 0.1)
_SHARES_TO_REVIEW = (0, 0.02, 0.05, 0.1, 0.2, 0.5)
_MOST_SUBJECTS_PER_ROW = 0.9  # Above it, a few copies aside, each row is its own subject.


def measure_delivery(
    rows: ScoredRows,
    calibration: Calibration,
    *,
    guess_thresholds: Sequence[float] | None = None,
    reverse: bool = False,
    rows_used: Mapping[str, int] | None = None,
    shared_rows: int = 0,
    prevalence: Any = None,
    calibration_rows: ScoredRows | None = None,
) -> Delivery:
    """`shared_rows` of the rows also set the thresholds. Other budgets are tried on any `calibration_rows`."""
    size, cuts = len(rows.label_names), np.arange(len(rows.label_names) - 1)
    low, high = calibration.grade_bounds(rows.cut_scores)
    is_positive = rows.labels[:, None] > cuts
    guesses = _confusion(rows.labels, best_guesses(rows.cut_scores, guess_thresholds), size, rows.weights)
    subjects, is_graded = check_subjects(rows.subjects, len(low)), low[:, None] > cuts
    share = partial(_share, subjects, rows.weights)
    recall = [share(is_graded[:, cut], is_positive[:, cut]) for cut in cuts]
    shares = check_prevalence(prevalence, ~np.isnan(rates_of(calibration)))
    specificity = [share(~is_graded[:, cut], ~is_positive[:, cut]) for cut in cuts]
    predictive = [
        _predictive_values(recall[cut], specificity[cut], given)
        if shares and (given := shares[cut])
        else (share(is_positive[:, cut], is_graded[:, cut]), share(~is_positive[:, cut], ~is_graded[:, cut]))
        for cut in cuts
    ]
    taken = rows.labels * len(ACTIONS) + actions_of(calibration, low, high, reverse)
    is_undecided, weighted = undecided(calibration, low, high).any(axis=1), dict[str, Any]()
    if rows.staircase:
        weighted = {"class_shares": (guesses.sum(axis=1) / guesses.sum()).tolist()}
        weighted["review"] = float(np.average(is_undecided, weights=rows.weights))
    return Delivery(
        weighted=weighted,
        per_row=_per_row(rows, calibration_rows, calibration) if calibration_rows else [],
        confusion=_confusion(rows.labels, low, size).tolist(),
        recall=recall,
        missed=(is_positive & (high[:, None] <= cuts)).sum(axis=0).tolist(),
        review=int(is_undecided.sum()),
        best_guess=_agreement(guesses),
        shared_rows=shared_rows,
        prevalence=shares,
        by_budget=_by_budget(rows, calibration_rows, calibration),
        shortfalls=find_shortfalls(rows, calibration_rows or rows, calibration),
        case_subjects=[int(np.count_nonzero(np.bincount(subjects[own]))) for own in is_positive.T],
        actions=np.bincount(taken, minlength=size * len(ACTIONS)).reshape(size, -1).tolist(),
        measures={
            "specificity": specificity,
            "ppv": [one[0] for one in predictive],
            "npv": [one[1] for one in predictive],
        },
        by_review=[] if reverse else _by_review(rows, low, calibration, share),
        by_group=[
            {"column": column, "group": group, "cut": cut, "cases": int(among.sum()), "recall": share(graded, among)}
            for column, values in rows.groups.items()
            for group, is_member in _members(values)
            for cut, (graded, among) in enumerate(zip(is_graded.T, is_positive.T & is_member, strict=True))
        ],
        rows_used={**(rows_used or {}), "measured": len(low)},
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


def _confusion(labels: np.ndarray, grades: np.ndarray, size: int, weights: np.ndarray | None = None) -> np.ndarray:
    return np.bincount(labels * size + grades, weights, minlength=size**2).reshape(size, size)


def _share(subjects: np.ndarray, weights: np.ndarray, is_hit: np.ndarray, among: np.ndarray) -> Interval:
    """The weighted share of rows, with the binomial bounds of as many trials as the subjects are worth (Kish)."""
    share, trials, own = np.nan, 0, weights[among]
    if len(own):
        share = np.sum(own * is_hit[among]) / own.sum()
        trials = round(np.count_nonzero(np.bincount(subjects[among])) * own.mean() ** 2 / np.mean(own**2))
    _, low, high = binomial_bounds(round(share * trials) if trials else 0, trials)
    return Interval(float(share), min(low, share) if trials else low, max(high, share) if trials else high)


def _predictive_values(recall: Interval, specificity: Interval, prevalence: float) -> tuple[Interval, Interval]:
    """PPV and NPV by Bayes' rule. Both rise with either rate, so the rates' bounds give theirs."""
    found, cleared = prevalence * np.array(recall), (1 - prevalence) * np.array(specificity)
    with np.errstate(invalid="ignore"):
        ppv, npv = found / (found + 1 - prevalence - cleared), cleared / (cleared + prevalence - found)
    return Interval(*ppv.tolist()), Interval(*npv.tolist())


def _members(values: list[str | None]) -> Iterator[tuple[str | None, np.ndarray]]:
    codes, names = encode(values, len(values), "groups")
    return ((names[code] if code >= 0 else None, codes == code) for code in np.unique(codes).tolist())


def _by_review(
    rows: ScoredRows, grades: np.ndarray, calibration: Calibration, share: Callable[..., Interval]
) -> list[dict[str, Any]]:
    """The misses at the lowest cut in use, if the highest-scoring unflagged rows were reviewed."""
    cut = int(np.flatnonzero(cuts_in_use(calibration))[0])
    scores, is_case, tried = rows.cut_scores[:, cut], rows.labels > cut, []
    order = np.flatnonzero(grades == 0)[np.argsort(-scores[grades == 0])]
    unflagged, reviewed = scores[order], rows.weights[order].cumsum()
    for wanted in _SHARES_TO_REVIEW if is_case.any() else ():
        if (count := np.searchsorted(reviewed, wanted * rows.weights.sum(), "right")) < len(unflagged):
            passes = (grades == 0) & (scores <= unflagged[count])
            tried.append({"review": wanted, "missed": share(passes, is_case)})
    return tried


def _agreement(confusion: np.ndarray) -> dict[str, float]:
    observed = confusion / confusion.sum()
    distance = np.abs(np.subtract(*np.indices(confusion.shape)))
    by_chance = (np.outer(observed.sum(axis=1), observed.sum(axis=0)) * distance**2).sum()
    kappa = 1 - (observed * distance**2).sum() / by_chance if by_chance else np.nan
    return {"accuracy": float(observed.trace()), "mae": float((observed * distance).sum()), "kappa": float(kappa)}


def _by_budget(rows: ScoredRows, setting: ScoredRows | None, calibration: Calibration) -> list[dict[str, Any]]:
    """What the rows would deliver at other rates, if `setting` set the thresholds, or else they themselves."""
    if calibration.fpr is None or calibration.each == "group":
        return []
    budget, is_on, tried = budget_of(calibration), ~np.isnan(rates_of(calibration)), []
    for rate in sorted({*_RATES_TO_CHOOSE_FROM, *distinct_rates(calibration.fpr)}):
        rates = rate if isinstance(budget.fpr, float) else tuple(rate if on else None for on in is_on)
        with warnings.catch_warnings(action="ignore", category=FewNegativesWarning):
            other = (
                calibration
                if rates == budget.fpr and setting
                else (setting or rows).calibrate(replace(budget, fpr=rates, if_short="allow"), calibration.each)
            )
        tried.append({"fpr": rate, "recall": _recalls(rows, other), "certified": other.certified.tolist()})
    return tried


def _per_row(rows: ScoredRows, setting: ScoredRows, calibration: Calibration) -> list[float | None]:
    """The recalls if the rates counted rows, where they count subjects of several rows."""
    has_several = len(set(setting.subjects or ())) < _MOST_SUBJECTS_PER_ROW * len(setting.subjects or ())
    if not has_several or calibration.rate_per == "row" or calibration.fpr is None or calibration.each == "group":
        return []
    with warnings.catch_warnings(action="ignore", category=FewNegativesWarning):
        budget = replace(budget_of(calibration), rate_per="row", if_short="allow")
        return _recalls(rows, setting.calibrate(budget, calibration.each))


def _recalls(rows: ScoredRows, calibration: Calibration) -> list[float | None]:
    grades, weights = calibration.grades(rows.cut_scores), rows.weights
    return [
        float(np.average(grades[is_case] > cut, weights=weights[is_case])) if rate > 0 and is_case.any() else None
        for cut, rate in enumerate(rates_of(calibration))
        for is_case in [rows.labels > cut]
    ]
