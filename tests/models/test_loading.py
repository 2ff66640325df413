import pytest
import timm
import torch
from support.tiny import save_base_model, tiny_model, write_photos
from transformers.image_utils import load_image

from hf_cbamr.models.loading import load_model
from hf_cbamr.models.plain import save_model, wrap_timm
from hf_cbamr.models.preprocessing import Preprocessor


def test_missing_weights_name_the_ways_on(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", unreachable)
    with pytest.raises(FileNotFoundError, match=r"(?s)no route.*--model timm/resnet18.*--no_pretrained"):
        load_model("timm/rexnet_100.nav_in1k", modality="image", output_names=["score"])


def test_random_weights_keep_timms_initialisation():
    torch.manual_seed(0)
    model, processor = load_model("resnet10t", modality="image", output_names=["a"], image_size=48, pretrained=False)
    torch.manual_seed(0)
    torch.testing.assert_close(
        model.timm_model.state_dict(), timm.create_model("resnet10t", num_classes=1).state_dict()
    )
    assert processor.data_config["input_size"] == (3, 48, 48)


@pytest.mark.parametrize(
    ("name", "outputs"), [("rexnet_100", "abcdef"), ("test_efficientnet", "a"), ("mobilenetv3_small_050", "ab")]
)
def test_a_new_head_starts_near_even_odds(name, outputs):
    torch.manual_seed(0)
    model = load_model(name, modality="image", output_names=outputs, image_size=32, pretrained=False)[0]
    head = model.timm_model.get_classifier()
    assert head(torch.randn(4000, head.in_features)).std().item() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_a_trained_head_is_kept_and_one_that_replaces_it_is_small(tmp_path):
    trained = timm.create_model("test_efficientnet", num_classes=2)
    save_model(*wrap_timm(trained, "ab"), tmp_path)
    same, other = (
        load_model(str(tmp_path), modality="image", output_names=names)[0].timm_model.get_classifier().weight
        for names in ("ab", "a")
    )
    assert torch.equal(same, trained.get_classifier().weight) and same.norm() > 5
    assert other.norm().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [("text", {"modality": "image"}, "cannot classify"), ("vit", {"modality": "image", "image_size": 64}, "only 32")],
)
def test_a_model_that_does_not_fit_the_data(kind, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(save_base_model(kind, tmp_path), output_names=["score"], **options)


@pytest.mark.parametrize("kind", ["timm", "vit", "dinov2"])
def test_preprocessing_is_the_models_own(kind, tmp_path):
    photo = f"{write_photos(tmp_path / 'photos', 1)}/mild/mild_0.jpg"
    processor = tiny_model(kind, tmp_path)[1]
    expected = processor(load_image(photo), return_tensors="pt")["pixel_values"]
    for augment in (None, "light", "autoaugment"):
        preprocessor = Preprocessor(processor, augment)
        pixels = preprocessor.batch([preprocessor.prepare(photo)])["pixel_values"]
        assert pixels.shape == expected.shape and torch.allclose(pixels, expected, atol=1e-6) == (augment is None)
