"""The recall that shipped grades deliver on hidden rows, beside release 1's design and MAPIE.

Each split hides 30% of the subjects. The rest is split, fitted and calibrated as `hf-cbamr train` does it, but for the
model: a logistic regression on frozen features, run to convergence, with its penalty chosen on training rows. The data
is read from $HF_CBAMR_DATA, and features are cached, so only the first run is slow.
"""

import argparse
import os
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from _timing import print_table
from datasets import Dataset
from mapie.risk_control import BinaryClassificationController
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from hf_cbamr import calibrate, cut_scores, tpr_at_fpr
from hf_cbamr.data.sources import load_splits
from hf_cbamr.data.splits import assign_folds, modality_of_data, read_column
from hf_cbamr.evidence.scored_rows import ScoredRows
from hf_cbamr.metrics.budget import Budget
from hf_cbamr.models.loading import load_model
from hf_cbamr.training.frozen import FrozenBackbone
from hf_cbamr.workflows.planning import SplitPlan

PENALTIES = (0.003, 0.01, 0.03, 0.1)
CONFIDENCE, MAPIE_THRESHOLDS = 0.95, 600
IMAGES, TEXTS = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"


class Source(NamedTuple):
    path: str
    model: str
    image_size: int | None = None
    subject_column: str | None = None


SOURCES = {
    "utkface": Source("utkface", IMAGES, 112),
    "knee": Source("{data}/knee/knee.tar", IMAGES, 224, "patient"),
    "elpv": Source("elpv", IMAGES, 224),
    "sst5": Source("{data}/sst5", TEXTS),
    "cefr": Source("{data}/cefr/sentences.csv", TEXTS),
}


def load_rows(source: Source) -> Dataset:
    path = source.path.format(data=os.environ["HF_CBAMR_DATA"])
    return load_splits(path, subject_column=source.subject_column, split=False, link_copies=True)["test"]


def backbone_of(source: Source, rows: Dataset) -> FrozenBackbone:
    options: dict[str, Any] = {"modality": modality_of_data(rows), "output_names": ["score"]}
    return FrozenBackbone(*load_model(source.model, **options, image_size=source.image_size), rows, mean_tokens=True)


def fit_and_score(features: np.ndarray, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The cut scores of all rows."""
    features = StandardScaler().fit(features[train]).transform(features)
    inner, check = train_test_split(train, test_size=0.2, stratify=labels[train], random_state=0)
    model, losses = LogisticRegression(max_iter=2000, warm_start=True), []
    for penalty in PENALTIES:
        model.set_params(C=penalty).fit(features[inner], labels[inner])
        losses.append(log_loss(labels[check], model.predict_proba(features[check])))
        if losses[-1] > min(losses):
            break
    model.set_params(C=PENALTIES[np.argmin(losses)]).fit(features[train], labels[train])
    return cut_scores(model.decision_function(features))


def split(given: Dataset, source: Source, seed: int, **how: Any) -> dict[str, np.ndarray]:
    """The numbers of the rows in each of the product's splits."""
    options = {"subject_column": source.subject_column and "subject", "group_columns": ["row"], "seed": seed}
    splits = load_splits(given, labels=given.features["label"].names, **options, **how)
    return {name: np.array(read_column(rows, "row"), dtype=int) for name, rows in splits.items()}


def mapie_flags(
    labels: np.ndarray, scores: np.ndarray, train: np.ndarray, held_out: np.ndarray, fpr: float
) -> np.ndarray:
    """Per cut, by fixed-sequence testing, with an equal share of the risk. It takes rows as independent."""
    flags = np.zeros(scores.shape, dtype=bool)
    for cut, column in enumerate(scores.T):
        # Its thresholds are a fixed grid, which training rows spread evenly over the scores.
        levels = np.searchsorted(np.sort(column[train]), column) / (len(train) + 1)
        controller = BinaryClassificationController(
            lambda rows: np.c_[1 - rows, rows],
            "fpr",
            target_level=fpr,
            confidence_level=1 - (1 - CONFIDENCE) / scores.shape[1],
            list_predict_params=np.linspace(0, 1, MAPIE_THRESHOLDS),
            fwer_method="fixed_sequence",
        ).calibrate(levels[held_out], (labels[held_out] > cut).astype(int))
        if controller.best_predict_param is not None:
            flags[:, cut] = controller.predict(levels)
    return flags


def run_split(rows: Dataset, features: np.ndarray, source: Source, seed: int, fprs: list[float]) -> dict:
    """Per rate and design, each cut's figure on the hidden rows."""
    names, labels = rows.features["label"].names, np.array(read_column(rows, "label"))
    subjects, cuts = np.array(read_column(rows, "subject")), np.arange(len(names) - 1)
    is_hidden = assign_folds(rows, 10, seed) < 3
    given = rows.add_column("row", np.arange(len(rows))).select(np.flatnonzero(~is_hidden))
    is_positive = labels[is_hidden, None] > cuts

    def share(flags: np.ndarray, among: np.ndarray = is_positive) -> np.ndarray:
        return (flags[is_hidden] & among).sum(axis=0) / among.sum(axis=0)

    old = split(given, source, seed, calibration_size=0.1)
    old_scores, figures = fit_and_score(features, labels, old["train"]), {}
    for fpr in fprs:
        budget = Budget(fpr, CONFIDENCE, grading="nested")
        plan = SplitPlan(lambda _, budget=budget: budget, each=None, selects=False, frozen=True)
        new = split(given, source, seed, calibration_size=plan, link_copies=True)
        held_out = np.concatenate([new[name] for name in new if name != "train"])
        scores = fit_and_score(features, labels, new["train"])
        ours = ScoredRows.from_dataset(rows.select(held_out), scores[held_out], names).calibrate(budget)
        few = old["calibration"]
        release_1 = calibrate(labels[few], old_scores[few], fpr, CONFIDENCE, subjects[few], num_classes=len(names))
        plain = calibrate(labels[held_out], scores[held_out], [fpr] * len(cuts), CONFIDENCE, subjects[held_out])
        theirs, grades = mapie_flags(labels, scores, new["train"], held_out, fpr), ours.grades(scores)[:, None] > cuts
        figures[fpr] = {
            "Ceiling": tpr_at_fpr(labels[is_hidden], scores[is_hidden], fpr).cut_tpr,
            "Grades": share(grades),
            "Flags": share(ours.flags(scores)),
            "Each cut on its own": share(plain.flags(scores)),
            "Release 1, grades": share(release_1.grades(old_scores)[:, None] > cuts),
            "Release 1, ceiling": tpr_at_fpr(labels[is_hidden], old_scores[is_hidden], fpr).cut_tpr,
            "MAPIE, flags": share(theirs),
            "MAPIE, grades": share(np.logical_and.accumulate(theirs, axis=1)),
            "Grades, as reported": np.array([grades[held_out][labels[held_out] > cut, cut].mean() for cut in cuts]),
            "FPR of the grades": share(grades, ~is_positive),
            "Certified": ours.certified,
            "Release 1, certified": release_1.certified,
            "Held out": np.full(len(cuts), len(held_out) / len(given)),
        }
    return figures


def with_interval(values: np.ndarray) -> str:
    """The mean over the splits, which share rows, so this t interval covers the choice of split only."""
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():+.1f} [{values.mean() - half:+.1f}, {values.mean() + half:+.1f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--fpr", nargs="+", type=float, default=[0.03, 0.01])
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    summary = defaultdict(list)
    for name in args.datasets:
        rows = load_rows(source := SOURCES[name])
        features = backbone_of(source, rows).features(rows).features.numpy()
        runs = [run_split(rows, features, source, seed, args.fpr) for seed in range(args.splits)]
        for fpr in args.fpr:
            figures = {design: 100 * np.array([run[fpr][design] for run in runs]) for design in runs[0][fpr]}
            table = [[design, *(f"{x:.1f}" for x in (*f.mean(0), f.mean()))] for design, f in figures.items()]
            print_table([f"{name} at {fpr:g}, %", *map("Cut {}".format, range(len(table[0]) - 2)), "Mean"], table)
            leads = [figures["Grades"] - figures[rival] for rival in ("Release 1, grades", "MAPIE, grades", "Ceiling")]
            summary[fpr].append([name, *(with_interval(lead.mean(1)) for lead in leads)])
    for fpr, table in summary.items():
        print_table([f"Grades at {fpr:g}", "Over release 1", "Over MAPIE's grades", "Against the ceiling"], table)


if __name__ == "__main__":
    main()
