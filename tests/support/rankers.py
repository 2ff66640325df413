"""Small rankers, finished runs and scored rows."""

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


def finished_run(folder, *, thumbnails=False):
    """What training leaves, without the training: `folder` gets photos/ and run/. Returns the run and its splits."""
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
    write_release(run, ranker, test=score_rows(ranker, splits["test"]), run=info, thumbnails=thumbnails)
    return run, splits
