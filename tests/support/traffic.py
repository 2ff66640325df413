"""Rankers of scores, their traffic, and its log."""

import json

import numpy as np
import pandas as pd

from hf_cbamr import workflows
from hf_cbamr.ranker.ranker import decider_of
from hf_cbamr.scorers.scoring import score_each
from hf_cbamr.service.log import Answered, Log


def visits(seed, patients=600, rows_each=1, prevalence=0.3, separation=3.0):
    """`rows_each` is a number, or one for each patient. A patient's rows share their label, and half their noise."""
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(patients), rows_each)
    labels = (rng.random(patients) < prevalence).astype(int)[who]
    noise = (rng.normal(size=patients)[who] + rng.normal(size=len(who))) / np.sqrt(2)
    rows = pd.DataFrame({"id": [f"r{seed}x{row}" for row in range(len(who))], "label": labels})
    rows["score"] = separation * labels + noise
    return rows if len(who) == patients else rows.assign(patient=[f"P{seed}x{one}" for one in who])


def score_ranker(folder, rows, **options):
    return workflows.calibrate(rows, **{"fpr": 0.05} | options, output_dir=folder).ranker


def write_log(path, ranker, rows):
    """Append the rows as one request."""
    scored = score_each(ranker.scorer, rows["score"].tolist(), 256, False, with_statistics=True)
    scored = [one._replace(id=name) for name, one in zip(rows["id"], scored, strict=True)]
    subjects = rows["patient"].tolist() if "patient" in rows else None
    decider = decider_of(ranker)
    if ranker.manifest.decide_per == "subject":
        predictions = decider.of_subjects(zip(subjects, scored, strict=True))
    else:
        predictions = map(decider.of_row, scored)
    Log(path, ranker).write([Answered(scored, subjects, list(predictions))])
    return path


def rate_tests(folder):
    return json.loads((folder / "monitor.json").read_text())["tests"]


def counts(folder, name="false positive rate at cut 0"):
    test = rate_tests(folder)[name]
    return test["errors"], test["rows"]
