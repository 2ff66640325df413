"""What only a CUDA GPU can show. The CPU is the reference."""

import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from support.runs import tiny_options
from support.tiny import LABELS, text_rows, write_photos

from hf_cbamr import Ranker, workflows
from hf_cbamr.losses import LOSSES, build_loss, num_outputs, resolve_head

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def two_steps(name, device, **settings):
    """A function that gives the loss and the gradient of a second batch, after a first has filled any cache."""
    torch.manual_seed(0)
    head = torch.nn.Linear(16, num_outputs(name, 4, resolve_head(name, None))).to(device)
    batches, labels = torch.randn(2, 32, 16).to(device), (torch.arange(32) % 4).to(device)
    loss = build_loss(name, num_classes=4, embedding_dim=16, fpr=0.2, cache_size=12, **settings).to(device)

    def run():
        for batch in batches:
            head.zero_grad()
            value = loss(head(batch), labels, *((batch, head) if LOSSES[name].needs_embeddings else ()))
            value.backward()
        return value.detach(), head.weight.grad

    return run


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_equal_the_cpus(name):
    torch.testing.assert_close(two_steps(name, "cuda")(), two_steps(name, "cpu")(), check_device=False)


@pytest.mark.parametrize("rank_by", ["score", "similarity"])
def test_cbamr_never_waits_for_the_gpu(rank_by):
    run = two_steps("cbamr", "cuda", rank_by=rank_by, pointwise_weight=1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        value, _ = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(value)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["timm", "dinov2", "text"])
def test_a_mixed_precision_run_scores_on_a_cpu_within_its_margin(tmp_path, kind, precision):
    if kind == "text":
        dataset, inputs = Dataset.from_dict(text_rows(150)), text_rows(30)["text"]
    else:
        dataset = inputs = write_photos(tmp_path / "photos", 50)
    options = tiny_options(tmp_path, kind) | {"max_steps": 8, precision: True, "dataloader_num_workers": 1}
    labels = {} if kind == "text" else {"labels": LABELS}
    results = workflows.train(dataset, output_dir=str(tmp_path / "run"), **labels, **options)
    assert results.run.settings[precision]
    assert torch.cuda.get_device_name() in results.run.hardware

    on_gpu, on_cpu = (Ranker.from_pretrained(tmp_path / "run", device=device) for device in (None, "cpu"))
    assert on_gpu.model.device.type == "cuda"
    assert np.abs(on_gpu.score(inputs) - on_cpu.score(inputs)).max() < on_cpu.calibration.margin
