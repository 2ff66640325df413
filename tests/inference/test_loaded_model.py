"""A loaded model stays the one that was calibrated, and runs where it was asked to."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from support.rankers import LABELS, tiny_ranker

from hf_cbamr import Ranker, calibrate
from hf_cbamr.models import cores
from hf_cbamr.models.plain import wrap_timm
from hf_cbamr.pairs import Verifier
from hf_cbamr.ranker.ranker import open_ranker
from hf_cbamr.scorers.onnx_scorer import OnnxScorer

IMAGE = Image.linear_gradient("L").convert("RGB")
CUDA = "CUDAExecutionProvider"


def batch_norm_model(seed):
    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", num_classes=2)
    model(torch.randn(4, 3, 32, 32))  # gives it statistics of its own
    return wrap_timm(model, "ab", 32)


@pytest.mark.parametrize("route", ["ranker", "verifier", "a user's own"])
def test_copying_other_weights_over_the_folder_changes_no_score(route, tmp_path):
    for seed, name in enumerate(["live", "next"]):
        parts = batch_norm_model(seed)
        exported = Verifier(*parts) if route == "verifier" else Ranker(*parts, labels=LABELS)
        exported.save_pretrained(tmp_path / name)
    if route == "verifier":
        score = Verifier.from_pretrained(tmp_path / "live").embed
    elif route == "ranker":
        score = Ranker.from_pretrained(tmp_path / "live").score
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "live")
        score = Ranker(model, labels=LABELS).score
    before = score([IMAGE])
    shutil.copyfile(tmp_path / "next/model.safetensors", tmp_path / "live/model.safetensors")
    np.testing.assert_array_equal(score([IMAGE]), before)


def test_weights_that_arrive_between_the_check_and_the_load_are_refused(tmp_path, monkeypatch):
    for seed, name in enumerate(["live", "next"]):
        Ranker(*batch_norm_model(seed), labels=LABELS).save_pretrained(tmp_path / name)
    load = Ranker._load

    def load_after_a_copy(folder, device):
        shutil.copyfile(tmp_path / "next/model.safetensors", folder / "model.safetensors")
        return load(folder, device)

    monkeypatch.setattr("hf_cbamr.ranker.exported.check_export", lambda *_: None)
    monkeypatch.setattr(Ranker, "_load", load_after_a_copy)
    with pytest.raises(ValueError, match="changed while it was being loaded"):
        Ranker.from_pretrained(tmp_path / "live")


@pytest.fixture
def onnx_folder(tmp_path):
    """A graph that sums an image's weighted pixels, with its weights in a file of their own."""
    weights = onnx.numpy_helper.from_array(np.full((1, 3, 32, 32), 1e-3, np.float32), "weights")
    graph = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]>
        sums (float[N, 3, 32, 32] pixel_values) => (float[N, 1] cut_scores) {
            weighted = Mul(pixel_values, weights)
            axes = Constant<value_ints = [1, 2, 3]>()
            total = ReduceSum(weighted, axes)
            cut_scores = Flatten(total)
        }"""
    )
    graph.graph.initializer.append(weights)
    onnx.save(graph, tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    steps = {"format_version": 1, "modality": "image", "width": 1, "library": "pillow", "resample": 3}
    steps |= {"resize": [32, 32], "crop": [32, 32], "mean": [0] * 3, "std": [1] * 3}
    (tmp_path / "preprocessing.json").write_text(json.dumps(steps | {"min_size": None, "pixel_window": None}))
    return tmp_path


def test_overwriting_the_external_weights_of_an_onnx_ranker_changes_no_score(onnx_folder):
    ranker = Ranker(OnnxScorer(onnx_folder), labels=["low", "high"])
    weights = onnx_folder / "model.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert ranker.score(IMAGE).item() == pytest.approx(3 * 32 * 32 * 1e-3 * 0.5, rel=0.01)


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for ONNX Runtime on two GPUs. With another number it falls back to the CPU, as the real one does."""

    class Session(onnxruntime.InferenceSession):
        offset = 0.0

        def __init__(self, graph, options, providers):
            super().__init__(graph, options, ["CPUExecutionProvider"])
            self.device_id = providers[0][1]["device_id"] if providers[0][0] == CUDA else None

        def get_providers(self):
            return [CUDA] if self.device_id in (0, 1) else ["CPUExecutionProvider"]

        def run(self, *others):
            offset = 0 if self.device_id is None else self.offset
            return [scores + offset for scores in super().run(*others)]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    return Session


def test_an_onnx_ranker_runs_on_the_named_gpu_or_not_at_all(onnx_folder, gpu):
    calibration = calibrate([0] * 9, [3] * 9, 0.5)
    for device in ("cuda:1", torch.device("cuda", 1), 1):
        assert OnnxScorer(onnx_folder, device, calibration)._session.device_id == 1
    for device, words in [("cuda:2", "could not start on cuda:2"), ("mps", "not available")]:
        with pytest.raises(ValueError, match=words):
            OnnxScorer(onnx_folder, device, calibration)
    for gpu.offset in (0.5, np.nan):
        with pytest.raises(ValueError, match="differ from the CPU's"):
            OnnxScorer(onnx_folder, "cuda", calibration)


def test_a_ranker_in_memory_is_not_run_on_another_device_than_was_asked_for(onnx_folder, tmp_path):
    for ranker in (Ranker(OnnxScorer(onnx_folder), labels=["low", "high"]), tiny_ranker("timm", tmp_path)):
        assert open_ranker(ranker, device="cpu") is ranker
        with pytest.raises(ValueError, match="cuda:7"):
            open_ranker(ranker, device="cuda:7")


@pytest.mark.parametrize(
    ("variable", "quota", "threads"),
    [
        ("", "max 100000", 3),
        ("2,1", "max 100000", 2),
        ("64", "max 100000", 3),
        ("0", "150000 100000", 2),
        ("many", "50000 100000", 1),
    ],
)
def test_onnx_runtime_keeps_to_the_cores_of_the_process(variable, quota, threads, onnx_folder, monkeypatch):
    for cpu, siblings in {4: "30", 5: "30", 6: "c0", 8: "300"}.items():  # two of them share a core
        (onnx_folder / f"cpu{cpu}/topology").mkdir(parents=True)
        (onnx_folder / f"cpu{cpu}/topology/core_cpus").write_text(siblings)
    (onnx_folder / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "_CPUS", onnx_folder)
    monkeypatch.setattr(cores, "_CONTROL_GROUP", onnx_folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6, 8}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert OnnxScorer(onnx_folder)._session.get_session_options().intra_op_num_threads == threads


class WordCounts:
    """The cut scores of the classes severe, mild and none, in that order: each symptom lowers one."""

    modality = "text"
    width = 2
    num_workers = 1
    prepare = staticmethod(str.split)
    state = staticmethod(str)

    def __call__(self, texts):
        return np.array([[1 - 2 * ("bleeding" in words), 1 - 2 * ("pain" in words)] for words in texts], dtype=float)


@pytest.mark.parametrize(
    ("text", "cut", "label", "word"),
    [
        ("some pain today", None, "mild", "pain"),
        ("pain and bleeding", None, "severe", "bleeding"),
        ("pain and bleeding", "mild", "mild", "pain"),
    ],
)
def test_a_reversed_ranker_explains_what_makes_a_case(text, cut, label, word):
    labels = np.arange(90) % 3
    scores = np.where(labels[:, None] > np.arange(2), 1.0, -1.0)
    ranker = Ranker(WordCounts(), labels=LABELS[::-1], calibration=calibrate(labels, scores, 0.2))
    ranker.manifest = replace(ranker.manifest, reverse=True)
    explanation = ranker.explain(text, cut)
    assert explanation.label == label
    assert explanation.weights.tolist() == [2 * (one == word) for one in text.split()]
