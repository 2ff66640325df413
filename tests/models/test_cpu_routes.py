"""The route is switched on here whatever the CPU, and on tiny layers."""

import copy
import random

import pytest
import torch
from support.tiny import LABELS, save_base_model, write_photos
from torch import nn

from hf_cbamr import CBAMRConfig, CBAMRTrainer
from hf_cbamr.data.options import DataOptions
from hf_cbamr.models import cpu_routes

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
CPUS = {
    "AMD": {"avx2": True, "avx512_f": True, "sse4a": True},
    "AMD without AVX-512": {"avx2": True, "sse4a": True},
    "Intel": {"avx2": True, "avx512_f": True},
    "older": {},
}


@pytest.fixture
def on(monkeypatch):
    """`on(cpu)` stands in for that CPU, and gives a list that gains an item whenever a layer takes a route."""
    taken = []

    def counting(route):
        def counted(*given):
            if (outputs := route(*given)) is not None:
                taken.append(route)
            return outputs

        return counted

    monkeypatch.setattr(cpu_routes, "_convolution_as_product", counting(cpu_routes._convolution_as_product))
    monkeypatch.setattr(cpu_routes, "_LEAST_WEIGHTS", 1)

    def switch(cpu):
        monkeypatch.setattr(cpu_routes, "cpu_capabilities", lambda: CPUS[cpu])
        return taken

    return switch


def assert_as_in_float64(layer, inputs):
    inputs = inputs.requires_grad_()
    exact, exact_inputs = copy.deepcopy(layer).double(), inputs.detach().double().requires_grad_()
    with cpu_routes.fast_routes(nn.Sequential(layer, nn.Conv2d(1, 1, 3)), {"inputs": inputs}):
        outputs = layer(inputs)
    expected = exact(exact_inputs)
    (outputs.sin().sum() + expected.sin().sum()).backward()
    torch.testing.assert_close(outputs, expected.float())
    for own, other in zip([inputs, *layer.parameters()], [exact_inputs, *exact.parameters()], strict=True):
        torch.testing.assert_close(own.grad, other.grad, check_dtype=False, atol=1e-4, rtol=1e-5)


def convolution(*given, **options):
    torch.manual_seed(0)
    return nn.Conv2d(4, 6, *given, **options).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"),
    [((2, 2), 3, 1, 1), ((1, 1), 3, 1, 1), ((7, 8), 3, 2, 1), ((4, 4), 1, 2, 0), ((6, 3), (3, 2), (2, 1), (0, 1))],
)
@pytest.mark.parametrize("bias", [True, False])
def test_convolutions(size, kernel, stride, padding, bias, on):
    taken = on("Intel")
    assert_as_in_float64(convolution(kernel, stride, padding, bias=bias), torch.randn(16, 4, *size))
    assert len(taken) == 1


@pytest.mark.slow
def test_convolutions_of_any_geometry(on):
    taken, draw = on("Intel"), random.Random(0)
    for _ in range(200):
        size, kernel, stride = (tuple(draw.choices(range(1, 6), k=2)) for _ in range(3))
        padding = tuple(draw.choices(range(4), k=2))
        if all(size[i] + 2 * padding[i] >= kernel[i] for i in range(2)):
            assert_as_in_float64(convolution(kernel, stride, padding), torch.randn(16, 4, *size))
    assert len(taken) > 100


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"groups": 2}, (16, 4, 4, 4)),
        ({"dilation": 2}, (16, 4, 5, 5)),
        ({"padding": "same"}, (16, 4, 4, 4)),
        ({}, (16, 4, 9, 9)),
        ({}, (1, 4, 4, 4)),
    ],
)
def test_other_convolutions_are_left_to_torch(options, shape, on):
    taken = on("Intel")
    assert_as_in_float64(convolution(3, **options), torch.randn(shape))
    assert not taken


def test_a_model_of_pointwise_and_depthwise_convolutions_is_left_to_torch(on):
    taken, inputs = on("Intel"), torch.ones(16, 4, 2, 2)
    model = nn.Sequential(convolution(1), nn.Conv2d(6, 6, 3, padding=1, groups=6))
    with cpu_routes.fast_routes(model, {"inputs": inputs}):
        model(inputs)
    assert not taken


@pytest.mark.parametrize("cpu", ["Intel", "AMD"])
def test_other_precisions_and_unmeasured_cpus_are_left_to_torch(cpu, on):
    taken, layer, inputs = on(cpu), convolution(3), torch.ones(16, 4, 4, 4)
    with cpu_routes.fast_routes(layer, {"inputs": inputs}):
        layer(inputs) if cpu == "AMD" else layer.double()(inputs.double())
    assert not taken


@pytest.mark.slow
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_training_gives_the_same_ranker(recomputes, on, tmp_path):
    base = save_base_model("timm", tmp_path / "base")
    rows = DataOptions(write_photos(tmp_path / "photos", per_class=30), labels=LABELS).load()["train"]
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "per_device_train_batch_size": 32}
    args = CBAMRConfig(str(tmp_path), save_strategy="no", activation_checkpointing=recomputes, use_cpu=True, **settings)

    def train(cpu):
        taken = on(cpu)
        torch.manual_seed(0)
        trainer = CBAMRTrainer(base, args, train_dataset=rows, labels=LABELS)
        trainer.train()
        in_training = len(taken)
        scores = trainer.to_ranker().score(rows)
        return scores, in_training, len(taken) - in_training

    plain, *counts = train("older")
    assert counts == [0, 0]
    scores, in_training, in_scoring = train("AMD without AVX-512")
    assert in_scoring and bool(in_training) != recomputes
    assert scores == pytest.approx(plain, abs=1e-4)
