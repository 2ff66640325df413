"""A decision per patient against one per knee, with the same budgets: who goes to review, and who is wrongly decided.

A head on frozen features learns from 40% of the patients, 30% set the thresholds, and the rest are measured. A case is
a patient with a Kellgren-Lawrence grade of 2 or more in either knee.
"""

import argparse
import logging
import tempfile
import warnings

import numpy as np
import pandas as pd
import torch
from _sources import SOURCES, backbone_of, load_rows
from _timing import print_table

from hf_cbamr import workflows
from hf_cbamr.data.splits import read_column
from hf_cbamr.training.head import tune_head

BUDGET = {"fpr": 0.05, "fnr": 0.1}
URGENCY = {"pass": 0, "review": 1, "flag": 2}


def trial(features: torch.Tensor, rows: pd.DataFrame, seed: int) -> dict[str, list[float]]:
    patients, names = pd.factorize(rows["patient"])
    place = np.random.default_rng(seed).random(len(names))[patients]
    targets = torch.tensor(rows[["label"]].to_numpy()).float()
    learns = place < 0.4
    head = tune_head(features[learns], targets[learns], torch.from_numpy(patients[learns] % 7))
    rows = rows.assign(score=head(features)[:, 0].numpy())
    calibration_rows = rows[~learns & (place < 0.7)]
    hidden = rows[place >= 0.7]
    found = {}
    is_case = hidden.groupby("patient")["label"].max() > 0
    for unit in ("row", "subject"):
        with tempfile.TemporaryDirectory() as folder:
            ranker = workflows.calibrate(calibration_rows, decide_per=unit, output_dir=folder, **BUDGET).ranker
        urgency = ranker.predict_frame(hidden)["action"].map(URGENCY)
        urgency = urgency.groupby(hidden["patient"]).max() if unit == "row" else urgency[is_case.index]
        shares = urgency == 1, urgency[is_case] == 2, urgency[~is_case] == 2, urgency[is_case] == 0
        found[unit] = [100 * share.mean() for share in shares]
    return found


def load_knees() -> tuple[torch.Tensor, pd.DataFrame]:
    rows = load_rows(SOURCES["knee"])
    table = {"patient": read_column(rows, "subject"), "label": (np.array(read_column(rows, "label")) >= 2).astype(int)}
    return backbone_of(SOURCES["knee"], rows).features(rows).features, pd.DataFrame(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=10)
    splits = parser.parse_args().splits
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    features, rows = load_knees()
    trials = [trial(features, rows, seed) for seed in range(splits)]
    table = [[unit, *np.mean([one[unit] for one in trials], axis=0).round(1)] for unit in trials[0]]
    print_table(["Decided per", "Patients reviewed", "Cases flagged", "Others flagged", "Cases passed"], table)


if __name__ == "__main__":
    main()
