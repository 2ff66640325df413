"""Run each entry over seeds and folds, and measure it against a baseline on the same resamples."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    """One line of a comparison. Its figures are averages over the seeds.

    Attributes:
        name: The loss, with the settings that are its own.
        tpr: The TPR at each rate.
        auc: The multipartite AUC.
        mean: The mean TPR over the rates, with its interval.
        lead: `mean` less the baseline's, with a paired interval.
        seed_means: Each seed's own mean TPR.
        chosen: For each fold, the number of the candidate settings that it took.
    """

    name: str
    tpr: list[float]
    auc: float
    mean: Interval
    lead: Interval
    seed_means: list[float]
    chosen: list[int]


@dataclass
class _Trained:
    """An entry's chosen candidate by fold, and for each seed its scores by fold."""

    chosen: dict[int, int] = field(default_factory=dict)
    scores: dict[int, list[np.ndarray]] = field(default_factory=dict)


def grid(options: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination of the options' values."""
    return [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]


def _choose(entry: Entry, fold: Fold, seed: int, fprs: Sequence[float], cut_weights: np.ndarray | None) -> int:
    """The number of the candidate with the highest mean TPR on the fold's validation rows."""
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
    for number, (fold_scores, fold_labels) in enumerate(zip(scores, labels, strict=True)):
        shares = np.zeros(fold_scores.shape)
        for cut, column in enumerate(fold_scores.T):
            negatives = np.sort(column[fold_labels <= cut])
            if len(negatives) == 0:
                raise ValueError(f"Fold {number} has no negative at cut {cut} to measure against. Use fewer --folds.")
            below = negatives.searchsorted(column, "left")
            below_or_equal = negatives.searchsorted(column, "right")
            shares[:, cut] = (below + below_or_equal) / (2 * len(negatives))
        pooled.append(shares)
    return np.concatenate(pooled)


def _train_all(
    entries: Sequence[Entry],
    folds: Sequence[Fold],
    seeds: Sequence[int],
    fprs: Sequence[float],
    split: str,
    cut_weights: np.ndarray | None,
) -> list[_Trained]:
    all_trained = [_Trained() for _ in entries]
    # Seeds are outermost, so that a study that is cut short has every entry at least once.
    plan = list(itertools.product(seeds, zip(entries, all_trained, strict=True), enumerate(folds)))
    progress = tqdm(plan, desc="Runs", unit="run")
    for seed, (entry, trained), (number, fold) in progress:
        progress.set_postfix_str(f"{entry.name}, seed {seed}, fold {number}")
        if number not in trained.chosen:
            trained.chosen[number] = _choose(entry, fold, seed, fprs, cut_weights)
        settings = {**entry.candidates[trained.chosen[number]], "seed": seed}
        scores = entry.runs.scores(settings, fold)[split]
        trained.scores.setdefault(seed, []).append(scores)
    return all_trained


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
    all_trained = _train_all(entries, folds, seeds, fprs, split, cut_weights)

    runs = entries[0].runs
    num_classes = len(runs.label_names)
    rows = np.concatenate([fold.parts[split] for fold in folds])
    labels = runs.labels[rows]
    labels_by_fold = [runs.labels[fold.parts[split]] for fold in folds]
    subjects = np.array(read_column(runs.rows, "subject"))[rows]
    cases = effective_cases(labels, subjects, check_cut_weights(cut_weights, num_classes - 1))

    results = []
    baseline_means = None
    for entry, trained in zip(entries, all_trained, strict=True):
        scores_by_seed = [_pool(trained.scores[seed], labels_by_fold) for seed in seeds]
        aucs = [multipartite_auc(labels, scores, num_classes=num_classes) for scores in scores_by_seed]
        # One seed gives every entry the same resamples.
        cut_tprs = resample_tpr(labels, scores_by_seed, fprs, subjects=subjects, num_resamples=num_resamples, seed=0)
        tprs = mean_over_cuts(cut_tprs, cut_weights)
        observed = tprs[0]  # Of shape (seeds, rates). The resamples follow it.
        means = tprs.mean(axis=(1, 2))
        if baseline_means is None:
            baseline_means = means
        result = Result(
            name=entry.name,
            tpr=observed.mean(axis=0).tolist(),
            auc=float(np.mean(aucs)),
            mean=rate_interval(means, cases),
            lead=difference_interval(means - baseline_means, cases),
            seed_means=observed.mean(axis=1).tolist(),
            chosen=list(trained.chosen.values()),
        )
        results.append(result)
    return results
