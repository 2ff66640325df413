import pytest
import timm
import torch
from support.tiny import tiny_model
from torch import nn

from hf_cbamr.models.adapter import ModelAdapter

PIXELS = {"pixel_values": torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))}


@pytest.mark.parametrize("kind", ["timm", "vit", "dinov2", "text"])
def test_finds_the_head_of_transformers_models(kind, tmp_path):
    model = tiny_model(kind, tmp_path)[0].eval()
    inputs = {"input_ids": torch.tensor([[2, 5, 3], [2, 8, 3]])} if kind == "text" else PIXELS
    tap = ModelAdapter(model, inputs)
    logits, embeddings = tap(model, inputs)
    torch.testing.assert_close(logits, model(**inputs).logits)
    torch.testing.assert_close(logits, tap.head(embeddings))
    assert not tap.head._forward_hooks


@pytest.mark.parametrize(("name", "width"), [("rexnet_200", 2560), ("mobilenetv3_small_050", 1024)])
def test_finds_the_head_of_timm_models_and_leaves_their_state(name, width):
    model = timm.create_model(name, num_classes=1)
    assert ModelAdapter(model, PIXELS).head.in_features == width
    assert model.training and not any(v.any() for k, v in model.state_dict().items() if "num_batches" in k)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1, num_classes=2),
        lambda: nn.Sequential(nn.Conv2d(3, 2, 32), nn.Flatten()),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 2), nn.Sigmoid()),
    ],
)
def test_refuses_other_heads(build):
    with pytest.raises(ValueError, match="not the output of one nn"):
        ModelAdapter(build(), PIXELS).require_head("cbamr")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_does_not_tie_scores(dtype):
    model, inputs = nn.Sequential(nn.Linear(1, 1)), {"input": torch.tensor([[0.0], [1.0]])}
    nn.init.constant_(model[0].weight, 0.001), nn.init.constant_(model[0].bias, 10)
    with torch.autocast("cpu", dtype):
        rounded, (logits, _) = model(inputs["input"]), ModelAdapter(model, inputs)(model, inputs)
    assert rounded[0] == rounded[1]
    assert logits.dtype == torch.float32 and logits[:, 0].tolist() == pytest.approx([10, 10.001])
