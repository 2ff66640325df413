"""What each of two machines runs, from a folder and with a cache of its own. It saves what happened there."""

import json
import os
import shutil
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch

from hf_cbamr import CBAMRTrainer, workflows
from hf_cbamr.cli.main import main
from hf_cbamr.scorers.torch_scorer import ModelScorer

from .runs import quick_reports, tiny_options, write_blocks
from .tiny import timm_model
from .training import config, small_splits


def run(is_second, patch):
    outcomes, scored, score = {}, Counter(), ModelScorer.__call__
    options = tiny_options(".") | {"dataset": write_blocks("photos", (70, 70)), "max_steps": 4, "use_cpu": True}
    options |= {"per_device_train_batch_size": 8, "save_steps": 2, "load_best_model_at_end": True}

    def attempt(name, action):
        patch.setattr(
            ModelScorer, "__call__", lambda own, batch: scored.update({name: len(batch)}) or score(own, batch)
        )
        try:
            outcomes[name] = str(action())
        except (ValueError, OSError, SystemExit, KeyboardInterrupt) as error:
            outcomes[name] = f"{type(error).__name__}: {error}"

    def train(name, **changes):
        attempt(name, lambda: workflows.train(**options | {"output_dir": name} | changes))

    train("whole")
    train("again", output_dir="whole")
    with pytest.MonkeyPatch.context() as crash:
        crash.setattr(CBAMRTrainer, "_load_best_model", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        train("resumed")
    if is_second:  # this machine was a checkpoint behind
        shutil.rmtree("resumed/checkpoint-4")
    train("resumed", resume_from_checkpoint=True)
    train("auto", preset="auto", load_best_model_at_end=False)
    train("other rate", learning_rate=0.1 + is_second)
    train("no data", dataset="./absent" if is_second else "photos")

    splits = small_splits("timm", "own")
    for name, rows in {"33 rows": range(33), "other rows": range(is_second, 33 + is_second)}.items():
        trainer = CBAMRTrainer(
            timm_model(), config(name, per_device_train_batch_size=32), None, splits["train"].select(rows)
        )
        attempt(name, lambda trainer=trainer: trainer.train().global_step)

    for path in sorted(Path("photos/0").iterdir())[: 2 * is_second]:
        path.unlink()
    train("missing files")
    Path("photos/1/broken.png").write_text("no picture")
    if is_second:
        shutil.rmtree("photos")
    attempt("predict", lambda: main(["predict", "whole", "photos", "--output", "grades.csv"]))
    Path("outcomes.json").write_text(json.dumps({"outcomes": outcomes, "scored": scored}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    quick_reports(monkeypatch := pytest.MonkeyPatch())
    run(int(os.environ["RANK"]), monkeypatch)
    torch.distributed.destroy_process_group()
