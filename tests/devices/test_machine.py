"""What a run makes of its machine. GPUs and further processes are stand-ins here."""

import stat
import sys
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from support.runs import quick_reports, train, write_blocks
from support.tiny import text_rows

from hf_cbamr import CBAMRConfig
from hf_cbamr.fitting.settings import RunOptions
from hf_cbamr.models.devices import decoding_threads, gpu_precision, warn_of_unusable_gpu

GPU, CPU = (SimpleNamespace(device=torch.device(kind)) for kind in ("cuda", "cpu"))


@pytest.mark.parametrize(
    ("has_bf16", "configured", "expected"), [(1, "no", "bf16"), (0, "no", "fp16"), (1, "fp16", None)]
)
def test_a_gpu_gets_mixed_precision_unless_accelerate_has_chosen(has_bf16, configured, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", configured)
    assert gpu_precision(GPU) == ({expected: True} if expected else {}) and gpu_precision(CPU) == {}


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Stand-in 9000 (UUID: 1)'\n")
    tool.chmod(stat.S_IRWXU)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(UserWarning, match=r"has a GPU \(Stand-in 9000\)"):
        warn_of_unusable_gpu(CPU, wants_cpu=False)


def test_a_presets_batch_is_shared_among_processes(monkeypatch):
    monkeypatch.setattr(CBAMRConfig, "world_size", 8)
    rows, size = Dataset.from_dict(text_rows()), "per_device_train_batch_size"
    runs = [RunOptions.of(rows, "default", {"model": "any"} | chosen) for chosen in ({}, {size: 32})]
    assert [run.choose_spec(rows).settings[size] for run in runs] == [4, 32]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_results_record_the_precision_that_accelerate_chose(tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    settings = train(write_blocks(tmp_path / "photos", (20, 20)), tmp_path / "run").run.settings
    assert (settings["bf16"], settings["fp16"]) == (True, False)


def test_a_gpu_decodes_images_on_all_cores_though_the_launcher_left_torch_one(monkeypatch):
    monkeypatch.setattr("hf_cbamr.models.devices._own_cores", lambda: 6)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert [decoding_threads(torch.device(kind)) for kind in ("cuda", "cpu")] == [6, 1]
