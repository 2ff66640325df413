"""Random histories of a few folders, beside a ledger that knows what each model has really seen."""

import csv
import os
import shutil
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from PIL import Image
from support.runs import quick_reports, tiny_options, write_blocks

from hf_cbamr import Ranker, workflows
from hf_cbamr.metrics.calibration import is_certified

pytestmark = pytest.mark.slow

FOLDERS, SOURCES = st.sampled_from("ab"), st.sampled_from([(0, "png", 32), (0, "jpg", 48), (1, "png", 32)])
PER_CLASS, PROBE = 30, Image.new("RGB", (32, 32), "orange")


@dataclass(frozen=True)
class Entry:
    """A picture is (seed, class, index), in whatever encoding. `score` tells the weights that were calibrated."""

    learnt: frozenset
    calibrated_on: int
    negatives: int
    score: float


def score_of(ranker):
    return ranker.score(PROBE).item()


class Folders(RuleBasedStateMachine):
    home, certificates = None, 0

    def __init__(self):
        super().__init__()
        self.root, self.ledger = Path(tempfile.mkdtemp(dir=self.home)), {}

    def data(self, source):
        folder = self.home / "-".join(map(str, source))
        return folder if folder.exists() else write_blocks(folder, (PER_CLASS, PER_CLASS), *source)

    def note(self, name, learnt, source):
        ranker = Ranker.from_pretrained(self.root / name)
        self.ledger[name] = Entry(frozenset(learnt), source[0], ranker.calibration.negatives[0], score_of(ranker))

    @initialize()
    def start(self):
        self.train("a", (0, "png", 32), None, 0)
        self.copy("a", "save")

    @rule(name=FOLDERS, source=SOURCES, base=st.none() | FOLDERS, split_seed=st.integers(0, 2))
    def train(self, name, source, base, split_seed):
        options = tiny_options(self.home) | ({"model": str(self.root / base)} if base else {})
        with suppress(ValueError):  # a stale record, or no new rows left
            options |= {"overwrite": True, "save_strategy": "no", "split_seed": split_seed}
            workflows.train(self.data(source), output_dir=self.root / name, **options)
            with (self.root / name / "splits.csv").open() as file:
                ids = [row["id"] for row in csv.DictReader(file) if row["split"] == "train"]
            learnt = {(source[0], name[0], name.split("_")[-1][:-4]) for name in ids}
            self.note(name, learnt | (self.ledger[base].learnt if base else set()), source)

    @rule(name=FOLDERS, source=SOURCES, fails_at=st.none() | st.integers(1, 16))
    def recalibrate(self, name, source, fails_at):
        steps, real = iter(range(1, 1000)), os.replace

        def interrupted(*paths):
            if str(paths[0]).startswith(str(self.root)) and fails_at and next(steps) >= fails_at:
                raise KeyboardInterrupt  # and so does every step that would undo it
            real(*paths)

        with pytest.MonkeyPatch.context() as patch, suppress(ValueError, KeyboardInterrupt):
            patch.setattr(os, "replace", interrupted)
            workflows.calibrate(self.root / name, self.data(source), overwrite=True)
            self.note(name, self.ledger[name].learnt, source)

    @rule(name=FOLDERS, how=st.sampled_from(["save", "copytree", "tune and save"]))
    def copy(self, name, how):
        other, ranker = "ab".replace(name, ""), Ranker.from_pretrained(self.root / name)
        if how == "tune and save":
            ranker.model.timm_model.fc.bias.data += 0.5
        with suppress(ValueError):
            if how == "copytree":
                shutil.rmtree(self.root / other)
                shutil.copytree(self.root / name, self.root / other)
            else:
                ranker.save_pretrained(self.root / other, overwrite=True)
            self.ledger[other] = self.ledger[name]

    @rule(name=FOLDERS, file=st.sampled_from(["model.safetensors", "ranker.json", "_seen_rows.npz", "results.json"]))
    def replace_one_file(self, name, file):
        other = "ab".replace(name, "")
        shutil.copy(self.root / other / file, self.root / name)
        if file == "model.safetensors":
            self.ledger[name] = replace(self.ledger[name], learnt=self.ledger[other].learnt)
        elif file == "ranker.json":
            self.ledger[name] = replace(self.ledger[other], learnt=self.ledger[name].learnt)

    @invariant()
    def whatever_says_certified_is(self):
        for name, entry in self.ledger.items():
            ranker = Ranker.from_pretrained(self.root / name)
            if is_certified(ranker.calibration):
                assert np.isclose(score_of(ranker), entry.score, atol=1e-6)
                if "could not be checked" not in repr(ranker):
                    learnt = sum(picture[:2] == (entry.calibrated_on, "0") for picture in entry.learnt)
                    assert ranker.calibration.negatives[0] == entry.negatives <= PER_CLASS - learnt
                    Folders.certificates += 1


def test_whatever_says_certified_is(tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    monkeypatch.setattr(Folders, "home", tmp_path)
    limits = {"max_examples": 8, "stateful_step_count": 10, "deadline": None, "phases": [Phase.generate]}
    with warnings.catch_warnings(action="ignore"):
        run_state_machine_as_test(
            seed(0)(Folders), settings=settings(suppress_health_check=list(HealthCheck), **limits)
        )
    assert Folders.certificates > 20
