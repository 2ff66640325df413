import pytest
import timm
import torch
from support.tiny import tiny_model

from hf_cbamr.models.blocks import find_blocks, keep_first_blocks
from hf_cbamr.models.loading import load_model
from hf_cbamr.models.plain import load_saved, save_model
from hf_cbamr.models.preprocessing import Preprocessor


@pytest.mark.parametrize(
    ("name", "count"), [("resnet18", 8), ("rexnet_100", 16), ("convnext_atto", 12), ("vit_tiny_patch16_224", 12)]
)
def test_blocks_are_counted_as_their_papers_do(name, count):
    with torch.device("meta"):
        assert len(find_blocks(timm.create_model(name))) == count


@pytest.mark.parametrize("kind", ["dinov2", "vit", "text"])
def test_a_cut_model_is_a_plain_checkpoint_of_the_first_layers(kind, tmp_path):
    model, processor = tiny_model(kind, tmp_path, layers=4)
    inputs = Preprocessor(processor).example(torch.device("cpu"))
    expected = model(**inputs, output_hidden_states=True).hidden_states[1]
    keep_first_blocks(model, 2)
    save_model(model, processor, tmp_path / "cut")
    loaded = load_saved(tmp_path / "cut")[0](**inputs, output_hidden_states=True)
    assert len(loaded.hidden_states) == 3
    torch.testing.assert_close((loaded.hidden_states[1], loaded.logits), (expected, model(**inputs).logits))


@pytest.mark.slow
def test_a_cut_convnext_loads_with_timm_and_transformers(tmp_path):
    model, processor = load_model("convnext_atto", modality="image", output_names="ab", image_size=32, pretrained=False)
    inputs, kept = Preprocessor(processor).example(torch.device("cpu")), find_blocks(model)[5].state_dict()
    keep_first_blocks(model, 6)
    save_model(model, processor, tmp_path)
    torch.testing.assert_close(find_blocks(model)[-1].state_dict(), kept)
    plain = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    for logits in (load_saved(tmp_path)[0](**inputs).logits, plain(inputs["pixel_values"])):
        torch.testing.assert_close(logits, model(**inputs).logits)
    with pytest.raises(ValueError, match="--depth cuts"):
        keep_first_blocks(tiny_model("timm", tmp_path)[0], 1)
