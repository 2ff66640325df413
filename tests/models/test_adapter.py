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
        lambda: nn.Sequential(nn.Conv2d(3, 2, 32), nn.Flatten()),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 2), nn.Sigmoid()),
    ],
)
def test_refuses_other_heads(build):
    with pytest.raises(ValueError, match="not a linear function"):
        ModelAdapter(build(), PIXELS).require_head("cbamr")


@pytest.mark.parametrize(
    ("name", "options"),
    [("deit_tiny_distilled_patch16_224", {"img_size": 32, "depth": 1}), ("resnetv2_18", {"width_factor": 0.25})],
)
def test_two_heads_or_a_convolutional_one_are_read_as_one_linear_map(name, options):
    model = timm.create_model(name, num_classes=2, **options).eval()
    adapter = ModelAdapter(model, PIXELS)
    for weight in model.parameters():  # as training would
        weight.data += 0.01 * torch.randn_like(weight)
    logits, embeddings = adapter(model, PIXELS)
    head = adapter.require_head("cbamr")
    torch.testing.assert_close(logits, model(PIXELS["pixel_values"]))
    torch.testing.assert_close(logits, embeddings @ head.weight.T + head.bias)
    with pytest.raises(ValueError, match="not the output of one nn"):
        adapter.require_linear_layer("training on frozen features")


def test_an_adapter_on_the_head_is_part_of_the_logits():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(timm.create_model("test_resnet", num_classes=2), peft.LoraConfig(target_modules=["fc"]))
    adapter = ModelAdapter(model.eval(), PIXELS)
    nn.init.normal_(model.fc.lora_B["default"].weight)
    torch.testing.assert_close(adapter(model, PIXELS)[0], model(PIXELS["pixel_values"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_does_not_tie_scores(dtype):
    model, inputs = nn.Sequential(nn.Linear(1, 1)), {"input": torch.tensor([[0.0], [1.0]])}
    nn.init.constant_(model[0].weight, 0.001), nn.init.constant_(model[0].bias, 10)
    with torch.autocast("cpu", dtype):
        rounded, (logits, _) = model(inputs["input"]), ModelAdapter(model, inputs)(model, inputs)
    assert rounded[0] == rounded[1]
    assert logits.dtype == torch.float32 and logits[:, 0].tolist() == pytest.approx([10, 10.001])
