"""Every pixel reaches a new ranker's model, in the channels and at the size that the model takes."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from support.tiny import LABELS, tiny_model

from hf_cbamr import Ranker
from hf_cbamr.models.loading import load_model
from hf_cbamr.models.plain import find_processor, wrap_timm
from hf_cbamr.models.preprocessing import Preprocessor, data_config_of
from hf_cbamr.models.processors import fit_processor
from hf_cbamr.scorers.export import describe_preprocessing
from hf_cbamr.scorers.light_preprocessing import ImageSteps
from hf_cbamr.scorers.torch_scorer import CutScorer

FIXED = {"dynamic_img_size": False}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}


def picture(height=90, width=130):
    return Image.fromarray(np.random.default_rng(0).integers(100, size=(height, width, 3), dtype=np.uint8))


def from_timm(name, size, **options):
    model = timm.create_model(name, num_classes=2, **options)
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, *size)}
    return Ranker(model, labels=LABELS)


def from_transformers(model, processor):
    return Ranker(model, fit_processor(processor, None, None, whole_image=True, model=model), labels=LABELS)


def vit(size, **options):
    config = transformers.ViTConfig(image_size=size, patch_size=16, intermediate_size=32, **SMALL, **options)
    return transformers.ViTForImageClassification(config)


def dinov2():
    model = transformers.Dinov2ForImageClassification(transformers.Dinov2Config(image_size=28, patch_size=14, **SMALL))
    processor = transformers.BitImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 50, "width": 50})
    return from_transformers(model, processor)


RANKERS = {
    "a centre crop": (lambda: from_timm("test_resnet", (45, 45)), (45, 45)),
    "strides": (lambda: from_timm("test_convnext", (50, 70)), (64, 64)),
    "patches": (dinov2, (56, 56)),
    "patches in timm": (lambda: from_timm("test_vit", (160, 160), img_size=(38, 52)), (32, 48)),
    "a fixed size in timm": (lambda: from_timm("test_vit", (160, 160), img_size=(38, 52), **FIXED), (38, 52)),
    "a timm model with a processor of transformers": (
        lambda: Ranker(
            timm.create_model("test_resnet", num_classes=2), transformers.ViTImageProcessor(size=40), labels=LABELS
        ),
        (40, 40),
    ),
    "a fixed size in transformers": (lambda: from_transformers(vit(38), transformers.ViTImageProcessor()), (38, 38)),
}


def pipeline_scores(folder, image):
    found = transformers.pipeline("image-classification", str(folder))(image)
    by_label = {entry["label"]: entry["score"] for entry in found}
    return [[by_label[name] for name in transformers.AutoConfig.from_pretrained(folder).id2label.values()]]


@pytest.mark.slow
@pytest.mark.parametrize("case", RANKERS)
def test_each_edge_moves_the_score_on_every_route(case, tmp_path):
    torch.manual_seed(0)
    build, size = RANKERS[case]
    build().save_pretrained(tmp_path)
    ranker = Ranker.from_pretrained(tmp_path)
    assert data_config_of(ranker.processor)["input_size"][1:] == size

    plain = ranker.score(picture())
    for edge in (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]):
        pixels = np.array(picture())
        pixels[edge] = 255
        assert np.abs(ranker.score(Image.fromarray(pixels)) - plain).max() > 1e-5, edge

    np.testing.assert_allclose(pipeline_scores(tmp_path, picture()), plain, atol=1e-5)
    steps = ImageSteps(describe_preprocessing(ranker.scorer, ["pixel_values"]))
    expected = ranker.processor(picture(), return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(steps.batch([steps.prepare(picture())])["pixel_values"], expected, atol=1e-5)


@pytest.mark.slow
def test_a_size_between_two_patches_keeps_the_patches():
    model, processor = load_model(
        "vit_tiny_patch16_224", modality="image", output_names="a", image_size=44, pretrained=False
    )
    assert model.timm_model.patch_embed.img_size == (32, 32)
    assert fit_processor(processor, None, None, whole_image=True, model=model).data_config["crop_pct"] == 1


def test_a_convolution_without_padding_gets_a_size_that_it_covers():
    layers = [torch.nn.Conv2d(3, 2, 5, stride=4), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    fitted = fit_processor(
        {"input_size": (3, 32, 32)}, None, None, whole_image=True, model=torch.nn.Sequential(*layers)
    )
    assert fitted.data_config["input_size"] == (3, 33, 33)


def test_a_stored_ranker_keeps_its_crop(tmp_path):
    Ranker(*tiny_model("timm", tmp_path), labels=LABELS).save_pretrained(tmp_path / "cropping")
    ranker = Ranker.from_pretrained(tmp_path / "cropping")
    pixels = np.array(picture())
    pixels[:, 0] = 255
    np.testing.assert_array_equal(ranker.score(Image.fromarray(pixels)), ranker.score(picture()))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_model_of_one_channel_scores_the_same_in_training_and_in_a_pipeline(library, tmp_path):
    torch.manual_seed(0)
    if library == "timm":
        model = timm.create_model("test_vit", num_classes=2, in_chans=1, img_size=32, **FIXED).eval()
        given = timm.data.resolve_model_data_config(model)  # which says 3 x 160 x 160
    else:
        model = vit(32, num_channels=1).eval()
        given = transformers.ViTImageProcessor()
    processor = fit_processor(given, None, None, whole_image=True, model=model)
    for augment in ("autoaugment", "light", None):
        preprocessor = Preprocessor(processor, augment)
        pixels = preprocessor.batch([preprocessor.prepare(picture(32, 32))])["pixel_values"]
        assert pixels.shape == (1, 1, 32, 32)
    config = data_config_of(processor)
    levels = 255 * (pixels[0, 0] * config["std"][0] + config["mean"][0])
    np.testing.assert_allclose(levels, picture(32, 32).convert("L"), atol=0.51)

    with torch.no_grad():
        output = model(pixels)
    expected = output if library == "timm" else output.logits
    Ranker(model, processor, labels=LABELS).save_pretrained(tmp_path)
    np.testing.assert_allclose(Ranker.from_pretrained(tmp_path).score(picture(32, 32)), expected, atol=1e-5)
    np.testing.assert_allclose(pipeline_scores(tmp_path, picture(32, 32)), expected, atol=1e-5)


def test_a_stored_ranker_of_one_channel_reads_grey_bytes(tmp_path):
    model, processor = wrap_timm(timm.create_model("test_resnet", num_classes=2, in_chans=1), "ab", 32)
    Ranker(CutScorer(model, processor, 3, "cbamr", "per_cut"), labels=LABELS).save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(**processor(picture().convert("L"))).logits
    np.testing.assert_allclose(Ranker.from_pretrained(tmp_path).score(picture()), expected, atol=1e-6)


def test_other_numbers_of_channels_are_refused_for_images():
    model = timm.create_model("test_resnet", num_classes=2, in_chans=4)
    with pytest.raises(ValueError, match="4 channels"):
        fit_processor(find_processor(model), None, None, whole_image=True, model=model)


def test_augmented_images_get_the_processors_own_order_of_channels():
    processor = fit_processor(transformers.MobileViTImageProcessor(crop_size=32), None, None, whole_image=True)
    red = Image.new("RGB", (40, 40), "red")
    preprocessor = Preprocessor(processor, "light")
    pixels = preprocessor.batch([preprocessor.prepare(red)])["pixel_values"]
    torch.testing.assert_close(pixels, processor(red, return_tensors="pt")["pixel_values"])
