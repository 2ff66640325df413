"""Small rankers, finished runs and scored rows."""

import csv
import functools
import json
import shutil

import numpy as np

from hf_cbamr.report.scores import ScoredRows

LABELS = ["none", "mild", "severe"]
FPR = 0.25


def random_rows(count=600, seed=0, label_names=LABELS, **fields):
    """Rows whose scores are their label plus unit Gaussian noise."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % len(label_names)
    scores = (labels[:, None] + rng.normal(size=(count, len(label_names) - 1))).astype(np.float32).astype(float)
    ids = [f"row-{row}" for row in range(count)]
    rows = {"ids": ids, "labels": labels, "cut_scores": scores, "score": scores.mean(axis=1)}
    return ScoredRows(list(label_names), **{**rows, **fields})


def tiny_ranker(kind, folder, *, calibrated=True):
    from support.tiny import tiny_model

    from hf_cbamr import Ranker, calibrate

    rows = random_rows()
    calibration = calibrate(rows.labels, rows.cut_scores, FPR) if calibrated else None
    return Ranker(*tiny_model(kind, folder), labels=LABELS, calibration=calibration)


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_results(folder):
    return json.loads((folder / "results.json").read_text(encoding="utf-8"))


def copy_of_run(tmp_path_factory):
    return shutil.copytree(finished_run(tmp_path_factory)[0], tmp_path_factory.mktemp("copy") / "run")


def finished_run(tmp_path_factory):
    """What training leaves, without the training: the run's folder, beside photos/, and its splits. Shared."""
    return _write_run(tmp_path_factory.getbasetemp() / "finished")


@functools.cache
def _write_run(folder):
    from support.tiny import write_photos

    from hf_cbamr import calibrate, load_data
    from hf_cbamr.data.splits import write_split_list
    from hf_cbamr.hub.evaluation import score_rows
    from hf_cbamr.hub.release import RunInfo, write_release

    photos, run = write_photos(folder / "photos", per_class=40), folder / "run"
    splits = load_data(photos, labels=LABELS, calibration_size=0.4)
    ranker = tiny_ranker("timm", folder, calibrated=False)
    held_out = score_rows(ranker, splits["calibration"])
    ranker.calibration = calibrate(held_out.labels, held_out.cut_scores, FPR, subjects=held_out.subjects)
    (run / "checkpoint-5").mkdir(parents=True)
    (run / "checkpoint-5" / "optimizer.pt").write_bytes(b"state")
    (run / "training_args.bin").write_bytes(b"pickle")
    write_split_list(splits, run / "splits.csv")
    info = RunInfo("hf-cbamr train --dataset photos", photos, "timm/test_resnet", terms="For tests.", fprs=[0.1])
    write_release(run, ranker, test=score_rows(ranker, splits["test"]), run=info, thumbnails=True)
    return run, splits
