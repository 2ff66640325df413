"""The route is switched on here whatever the CPU, and on tiny layers."""

import copy

import pytest
import torch
from datasets import Dataset
from support.tiny import LABELS, save_base_model, text_rows
from torch import nn

from hf_cbamr import CBAMRConfig, CBAMRTrainer
from hf_cbamr.models import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
CPU = torch.device("cpu")


@pytest.fixture
def routed(monkeypatch):
    """Whether each linear layer took the route."""
    taken, suits = [], onednn._suits
    monkeypatch.setattr(onednn, "_is_faster", lambda: True)
    monkeypatch.setattr(onednn, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(onednn, "_suits", lambda *given: taken.append(suits(*given)) or taken[-1])
    return taken


@pytest.mark.parametrize("shape", [(70, 24), (5, 14, 24), (2, 3, 12, 24)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("learns", [True, False])
def test_outputs_and_gradients_are_those_of_float64(shape, bias, learns, routed):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(24, 9, bias).requires_grad_(learns), torch.randn(shape[::-1]).T.requires_grad_()
    exact, exact_inputs = copy.deepcopy(layer).double(), inputs.detach().double().requires_grad_()
    with onednn.fast_linear_layers(CPU):
        outputs = layer(inputs)
    expected = exact(exact_inputs)
    (outputs.sin().sum() + expected.sin().sum()).backward()
    assert routed == [True]
    torch.testing.assert_close(outputs, expected.float())
    for own, other in zip([inputs, *layer.parameters()], [exact_inputs, *exact.parameters()], strict=True):
        torch.testing.assert_close(own.grad, other.grad, check_dtype=False, atol=1e-4, rtol=1e-5)


def test_other_precisions_and_few_rows_are_left_to_torch(routed):
    layer, inputs = nn.Linear(4, 4), torch.ones(70, 4)
    with onednn.fast_linear_layers(CPU):
        layer(inputs[:3])
        with torch.autocast("cpu"):
            assert layer(inputs).dtype == torch.bfloat16
        layer.double()(inputs.double())
    assert routed == [False] * 3


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_training_gives_the_same_ranker(recomputes, routed, tmp_path, monkeypatch):
    base, rows = save_base_model("text", tmp_path / "base"), Dataset.from_dict(text_rows(64))
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "per_device_train_batch_size": 32}
    args = CBAMRConfig(str(tmp_path), save_strategy="no", activation_checkpointing=recomputes, use_cpu=True, **settings)

    def train():
        torch.manual_seed(0)
        trainer = CBAMRTrainer(base, args, train_dataset=rows, labels=LABELS)
        trainer.train()
        in_training = any(routed)
        return trainer.to_ranker().score(rows), in_training

    scores, in_training = train()
    assert any(routed) and in_training != recomputes
    monkeypatch.setattr(onednn, "_is_faster", lambda: False)
    assert scores == pytest.approx(train()[0], abs=1e-4)
