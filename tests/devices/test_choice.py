"""A device that was asked for is used or refused. The two GPUs here are stand-ins."""

import pytest
import torch

from hf_cbamr.models.devices import choose_device, require_device, start_processes


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (None, "cuda"),
        ("cuda", "cuda"),
        ("CUDA:1", "cuda:1"),
        (torch.device("cuda", 1), "cuda:1"),
        (0, "cuda:0"),
        ("1", "cuda:1"),
        ("cpu", "cpu"),
        (torch.device("cpu", 0), "cpu"),
    ],
)
def test_a_device_of_this_machine_is_used(two_gpus, asked, expected):
    assert choose_device(asked) == torch.device(expected)


@pytest.mark.parametrize("asked", ["cuda:2", "cuda:256", "cuda:0,1", 2, -1, "mps", "meta", "cpu:1", "gpu", ""])
def test_any_other_is_refused_with_those_that_exist(two_gpus, asked):
    with pytest.raises(ValueError, match=r"is not available\. This machine has cpu, cuda:0, cuda:1\."):
        choose_device(asked)


@pytest.mark.parametrize("asked", [0, "0", "cuda", torch.device("cuda")])
def test_the_cpu_never_stands_in_for_a_missing_gpu(asked, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert choose_device(None) == torch.device("cpu")
    with pytest.raises(ValueError, match=r"This machine has cpu\."):
        choose_device(asked)


def test_a_launch_on_the_cpu_leaves_the_gpu_alone_unless_it_is_named(two_gpus, monkeypatch):
    states = []
    monkeypatch.setattr("hf_cbamr.models.devices.PartialState", lambda cpu: states.append(cpu))
    start_processes()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    start_processes()
    assert states == [False, True]
    assert choose_device(None) == torch.device("cpu")
    assert choose_device("cuda:1") == torch.device("cuda:1")


def test_a_loaded_model_must_be_on_the_device_that_is_asked_for(two_gpus):
    for asked in (None, "cuda", "cuda:1", 1):
        require_device(torch.device("cuda:1"), asked)
    require_device(torch.device("cpu"), "cpu")
    for current, asked in (("cuda:1", "cuda:0"), ("cuda:1", "cpu"), ("cpu", "cuda"), ("cpu", 0)):
        with pytest.raises(ValueError, match=f"The ranker is on {current}, but"):
            require_device(torch.device(current), asked)
