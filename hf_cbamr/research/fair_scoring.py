"""The experiment of Vogel, Bellet and Clémençon (2021) on Adult and COMPAS."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..artifacts.writing import refuse_existing, staged_files
from ..fairness.estimator import FairScorer
from ..fairness.measures import auc_gap, roc_gap
from ..fairness.plots import plot_group_roc
from ..metrics.auc import roc_points
from .fair_tables import Table, load_adult, load_compas

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Experiment:
    """A data set, with the group that is set against the rest and the AUC constraint that the paper uses on it."""

    load: Callable[[str | Path | None], tuple[Table, Table]]
    group: str
    auc_constraint: str


EXPERIMENTS = {
    "adult": Experiment(load_adult, "Male", "xauc"),
    "compas": Experiment(load_compas, "African-American", "bpsn"),
}


def run_experiment(
    dataset: str,
    constraint: str,
    output_dir: str | Path,
    *,
    data_dir: str | Path | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fit on the training rows, measure on the test rows, and write results.json, roc.png and group_roc.png."""
    experiment = EXPERIMENTS[dataset]
    folder = Path(output_dir)
    for name in ("results.json", "roc.png", "group_roc.png"):
        refuse_existing(folder / name, overwrite)
    train, test = experiment.load(data_dir)
    kind = experiment.auc_constraint if constraint == "auc" else constraint
    scorer = FairScorer(constraint=kind, random_state=seed)
    scorer.fit(train.features, train.labels, sensitive_features=train.groups)
    scores = scorer.decision_function(test.features)

    gap = auc_gap(test.labels, scores, test.groups, experiment.auc_constraint, group=experiment.group)
    auc_gaps = {experiment.auc_constraint: gap}
    roc_gaps = _roc_gaps(test, scores, experiment.group, scorer)
    # Without a constraint, the largest of all shows what there is to close.
    constrained = {"none": auc_gaps | roc_gaps, "auc": auc_gaps, "roc": roc_gaps}[constraint]
    results = {
        "format_version": FORMAT_VERSION,
        "dataset": dataset,
        "constraint": constraint,
        "group": experiment.group,
        "train_rows": len(train.labels),
        "test_rows": len(test.labels),
        "test_auc": scorer.score(test.features, test.labels),
        "test_max_gap": max(abs(gap) for gap in constrained.values()),
        **{f"test_gap_{name}": gap for name, gap in (auc_gaps | roc_gaps).items()},
        "settings": scorer.get_params(),
    }
    title = f"{dataset}, constraint: {constraint}"
    roc = _plot_roc(test, scores, title)
    group_roc = plot_group_roc(test.labels, scores, test.groups, group=experiment.group, cut_names=[title])
    with staged_files(folder, "results.json", overwrite=overwrite) as staging:
        roc.savefig(staging / "roc.png", dpi=150)
        group_roc.savefig(staging / "group_roc.png", dpi=150)
        (staging / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    return results


def _roc_gaps(table: Table, scores: np.ndarray, group: str, scorer: FairScorer) -> dict[str, float]:
    """The gaps at the points that the "roc" constraint holds."""
    gaps = {}
    for among, alphas in {"negatives": scorer.fprs, "positives": scorer.tprs}.items():
        for alpha in alphas:
            gaps[f"{among}@{alpha}"] = roc_gap(table.labels, scores, table.groups, alpha, among=among, group=group)
    return gaps


def _plot_roc(table: Table, scores: np.ndarray, title: str) -> Figure:
    """Plot all positives against all negatives, and against each group's negatives."""
    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1), xlabel="FPR", ylabel="TPR", title=title)
    negative = table.labels == 0
    axes.plot(*roc_points(scores[negative], scores[~negative]), color="black", label="All")
    for name in np.unique(table.groups):
        axes.plot(*roc_points(scores[negative & (table.groups == name)], scores[~negative]), label=name)
    axes.legend(title="Negatives", loc="lower right")
    return figure
