"""Run each entry over seeds and folds, and measure it against a baseline on the same resamples."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ...data.splits import read_column
from ...metrics import Interval, multipartite_auc
from ...metrics.inputs import check_cut_weights
from ...metrics.intervals import difference_interval, effective_cases, rate_interval, resample_tpr
from ...metrics.operating_point import mean_over_cuts
from .folds import Fold
from .runs import Runs

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Entry:
    """One line of a comparison. With several `candidates`, each fold takes the best on its validation rows."""

    name: str
    candidates: Sequence[Settings]
    runs: Runs


@dataclass(frozen=True)
class Result:
    """`tpr` is per rate; `mean` is over the rates; `lead` is `mean` minus the baseline's. All average the seeds."""

    name: str
    tpr: list[float]
    auc: float
    mean: Interval
    lead: Interval
    seed_means: list[float]
    chosen: list[int]


def grid(options: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]


def _choose(entry: Entry, fold: Fold, seed: int, fprs: Sequence[float], cut_weights: np.ndarray | None) -> int:
    if len(entry.candidates) == 1:
        return 0
    scores = [entry.runs.scores({**settings, "seed": seed}, fold)["validation"] for settings in entry.candidates]
    tprs = resample_tpr(entry.runs.labels[fold.validation], scores, fprs, num_resamples=1)[0]
    return int(mean_over_cuts(tprs, cut_weights).mean(-1).argmax())


def _pool(scores: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> np.ndarray:
    """Each fold's model has a scale of its own, so a score becomes the share of its fold's negatives that it beats."""
    if len(scores) == 1:
        return scores[0]
    pooled = []
    for number, (fold, own) in enumerate(zip(scores, labels, strict=True)):
        pooled.append(shares := np.zeros(fold.shape))
        for cut, column in enumerate(fold.T):
            if not len(negatives := np.sort(column[own <= cut])):
                raise ValueError(f"Fold {number} has no negative at cut {cut} to measure against. Use fewer --folds.")
            shares[:, cut] = (negatives.searchsorted(column, "left") + negatives.searchsorted(column, "right")) / (
                2 * len(negatives)
            )
    return np.concatenate(pooled)


def run_study(
    entries: Sequence[Entry],
    folds: Sequence[Fold],
    seeds: Sequence[int],
    fprs: Sequence[float],
    *,
    split: str = "test",
    num_resamples: int = 1000,
    cut_weights: np.ndarray | None = None,
) -> list[Result]:
    """The result of each entry on the folds' pooled `split`. The first entry is the baseline.

    Intervals resample subjects. They cover the choice of rows, for the seeds that were run.
    """
    scores: dict[tuple[int, int], list[np.ndarray]] = {}
    chosen: dict[tuple[int, int], int] = {}
    # Seeds are outermost, so that a study that is cut short has every entry at least once.
    plan = list(itertools.product(seeds, enumerate(entries), enumerate(folds)))
    for seed, (index, entry), (number, fold) in (progress := tqdm(plan, desc="Runs", unit="run")):
        progress.set_postfix_str(f"{entry.name}, seed {seed}, fold {number}")
        if (index, number) not in chosen:
            chosen[index, number] = _choose(entry, fold, seed, fprs, cut_weights)
        settings = {**entry.candidates[chosen[index, number]], "seed": seed}
        scores.setdefault((index, seed), []).append(entry.runs.scores(settings, fold)[split])

    runs = entries[0].runs
    rows = np.concatenate([getattr(fold, split) for fold in folds])
    labels, subjects = runs.labels[rows], np.array(read_column(runs.rows, "subject"))[rows]
    by_fold = [runs.labels[getattr(fold, split)] for fold in folds]
    pooled = [[_pool(scores[index, seed], by_fold) for seed in seeds] for index in range(len(entries))]
    # One seed gives every call the same resamples.
    tprs = [
        mean_over_cuts(
            resample_tpr(labels, models, fprs, subjects=subjects, num_resamples=num_resamples, seed=0), cut_weights
        )
        for models in pooled
    ]
    means = [tpr.mean(axis=(1, 2)) for tpr in tprs]
    cases = effective_cases(np.asarray(labels), subjects, check_cut_weights(cut_weights, len(runs.label_names) - 1))
    return [
        Result(
            name=entry.name,
            tpr=tprs[index][0].mean(0).tolist(),
            auc=float(
                np.mean([multipartite_auc(labels, model, num_classes=len(runs.label_names)) for model in pooled[index]])
            ),
            mean=rate_interval(means[index], cases),
            lead=difference_interval(means[index] - means[0], cases),
            seed_means=tprs[index][0].mean(1).tolist(),
            chosen=[chosen[index, number] for number in range(len(folds))],
        )
        for index, entry in enumerate(entries)
    ]
