"""What `select` saves, on real labels that are hidden and then revealed on request. Finished trials are kept.

Each data set has one cut. Its pool is thinned to 5% of cases, or keeps its natural share. Recall and false alarms are
measured on rows outside the pool. Every model is a head on a frozen backbone, by `--preset auto --frozen`:
DINOv2-small at 112 pixels for faces, and the first 8 blocks of E5-small for text.
"""

import argparse
import json
import logging
import tempfile
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _sources import SOURCES, load_rows
from _timing import print_table

from hf_cbamr import Ranker, calibrate, workflows
from hf_cbamr.data.checks import paths_of
from hf_cbamr.data.options import DataOptions
from hf_cbamr.data.splits import read_column
from hf_cbamr.selection import pool
from hf_cbamr.training.frozen import FrozenBackbone

# The highest class that is a negative: ages up to 45, sentiment up to positive, and levels up to B2.
CUTS = {"utkface": 4, "sst5": 3, "cefr": 3}
MODELS: dict[str, dict[str, Any]] = {
    "image": {"model": "facebook/dinov2-small", "image_size": 112},
    "text": {"model": "intfloat/e5-small-v2", "depth": 8},
}
HIDDEN_ROWS = 1500
LOW_RATE = 0.003
RATE = 0.01
FIRST_ROWS = 200
SECOND_ROWS = 550
LAST_LABELS = 250


def score_from_cache(ranker: Ranker, rows: Any, **_: Any) -> Any:
    """The ranker's scores from its backbone's cached features, which all trials share."""
    return FrozenBackbone(ranker.model, ranker.processor).score_rows(ranker, rows)


class Trial:
    def __init__(self, name: str, rows: pd.DataFrame, is_thinned: bool, seed: int, folder: Path) -> None:
        rows = rows.drop_duplicates("subject").drop(columns="subject").sample(frac=1, random_state=seed)
        self.hidden = rows[:HIDDEN_ROWS]
        rest = rows[HIDDEN_ROWS:]
        negatives = rest[rest["label"] == 0]
        thinned = pd.concat([negatives, rest[rest["label"] == 1][: len(negatives) // 19]])
        self.pool = (thinned if is_thinned else rest).sample(frac=1, random_state=seed)
        self.source = SOURCES[name]
        self.seed = seed
        self.folder = folder
        self.unlabelled = self.pool.drop(columns="label")

    def train(self, rows: Any, name: str, **options: Any) -> Ranker:
        options |= MODELS["image" if self.source.image_size else "text"]
        options |= {"preset": "auto", "frozen": True, "target_fpr": RATE, "labels": ["0", "1"]}
        return workflows.train(rows, output_dir=self.folder / name, **options).ranker

    def select(self, ranker: Ranker | None, name: str, **options: Any) -> Any:
        """Run `select` and answer it, until it asks for nothing more."""
        options |= {"output_dir": self.folder / name, "split_seed": self.seed}
        true_labels = self.pool.set_index("id")["label"]
        while True:
            selection = workflows.select(ranker, self.unlabelled, **options)
            if not selection.to_label:
                return selection
            sheet = pd.read_csv(selection.sheet, dtype=str)
            sheet.assign(label=sheet["id"].map(true_labels)).to_csv(selection.sheet, index=False)

    def scores(self, ranker: Ranker, rows: pd.DataFrame) -> np.ndarray:
        dataset = DataOptions(rows, labels=["0", "1"]).load(split=False)["test"]
        return score_from_cache(ranker, dataset).cut_scores

    def delivered(self, ranker: Ranker, calibration: Any = None) -> tuple[float, float]:
        calibration = calibration or ranker.calibration
        grades = calibration.grades(self.scores(ranker, self.hidden))
        labels = self.hidden["label"]
        return 100 * grades[labels == 1].mean(), 100 * grades[labels == 0].mean()

    def run(self) -> dict[str, float]:
        plain = self.train(self.pool[:1000], "random", allow_uncertified=True)
        found = dict(zip(("random recall", "random fpr"), self.delivered(plain), strict=True))

        shares = self.pool["label"].value_counts().sort_index().tolist()
        needed = workflows.plan(class_shares=shares, fpr=LOW_RATE).rows_to_calibrate
        rest = self.pool[1000:]
        rng = np.random.default_rng(self.seed)
        recalls = []
        scores = self.scores(plain, rest)
        hidden = self.scores(plain, self.hidden[self.hidden["label"] == 1])
        for _ in range(50):
            drawn = rng.choice(len(rest), needed, replace=False)
            calibration = calibrate(rest["label"].to_numpy()[drawn], scores[drawn], LOW_RATE, allow_uncertified=True)
            recalls.append(100 * calibration.grades(hidden).mean())
        top = self.select(plain, "low", fpr=LOW_RATE, max_labels=needed // 5)
        found |= {"sample labels": needed, "sample recall": np.mean(recalls), "top labels": top.asked}
        found["top recall"] = self.delivered(top.ranker)[0]

        first = self.train(self.select(None, "loop", rows=FIRST_ROWS).sheet, "first", calibration_size=0)
        second = self.train(self.select(first, "loop", rows=SECOND_ROWS).sheet, "second", calibration_size=0)
        last = self.select(second, "last", fpr=RATE, max_labels=LAST_LABELS)
        found |= dict(zip(("loop recall", "loop fpr"), self.delivered(last.ranker), strict=True))
        return found | {"loop labels": FIRST_ROWS + SECOND_ROWS + last.asked}


def load_frame(name: str) -> pd.DataFrame:
    rows = load_rows(SOURCES[name])
    inputs = {"image": paths_of(rows)} if "image" in rows.column_names else {"text": read_column(rows, "text")}
    labels = (np.array(read_column(rows, "label")) > CUTS[name]).astype(int)
    ids = [f"{name}-{row}" for row in range(len(rows))]
    return pd.DataFrame({"id": ids, **inputs, "label": labels, "subject": read_column(rows, "subject")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/few_labels"))
    args = parser.parse_args()
    found = []
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    pool.score_rows = score_from_cache
    frames = {name: load_frame(name) for name in args.datasets}
    for cases, seed, name in product(("5%", "natural"), range(args.seeds), frames):
        path = args.output_dir / f"{name}-{cases}-{seed}.json"
        if not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                trial = Trial(name, frames[name], cases == "5%", seed, Path(scratch))
                path.write_text(json.dumps(trial.run()))
        found.append({"Cases": cases, "Data": name} | json.loads(path.read_text()))
    means = pd.DataFrame(found).groupby(["Cases", "Data"]).mean().round(1).reset_index()
    print_table(list(means), means.to_numpy().tolist())


if __name__ == "__main__":
    main()
