"""Models that their users have changed by hand, or adapted, train and export as they are, or are refused."""

import warnings

import numpy as np
import pytest
import timm
import timm.utils
import torch
import transformers
from datasets import Dataset
from PIL import Image
from support.stock import TOKENIZER, TRAIN
from support.training import config
from torch import nn
from torch.nn import functional

from hf_cbamr import CBAMRCriterion, CBAMRTrainer, Ranker
from hf_cbamr.models.adapter import ModelAdapter
from hf_cbamr.models.layer_edits import edited_layers
from hf_cbamr.models.plain import load_saved

LABELS = ["none", "mild", "severe"]
IMAGES = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PIXELS = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
ROWS = Dataset.from_dict({"image": [Image.fromarray(one) for one in PIXELS], "label": [0, 1, 2, 0, 1, 2, 0, 1]})


def small_model(name="test_resnet", num_classes=2, **options):
    torch.manual_seed(0)
    overlay = {"input_size": (3, 32, 32)}
    return timm.create_model(name, num_classes=num_classes, pretrained_cfg_overlay=overlay, **options)


def trainer_of(model, folder, rows=ROWS, processor=None, peft_config=None, **options):
    args = config(folder, **{"max_steps": 1, "save_strategy": "no"} | options)
    return CBAMRTrainer(model, args, None, rows, None, processor, labels=LABELS, peft_config=peft_config)


def with_new_head():
    model = small_model(num_classes=10)
    model.fc = nn.Linear(model.num_features, 2)
    return model


def with_dropout_in_head():
    model = small_model()
    model.fc = nn.Sequential(nn.Dropout(0.2), model.fc)
    return model


def with_frozen_stage():
    model = small_model()
    timm.utils.freeze(model, ["layer1"])
    return model


def without_pooling():
    model = small_model()
    model.maxpool = nn.Identity()
    return model


def with_other_stride():
    model = small_model()
    model.conv1[0].stride = (1, 1)
    return model


def with_hidden_layer():
    model = small_model()
    model.fc = nn.Sequential(nn.Linear(model.num_features, 4), nn.ReLU(), nn.Linear(4, 2))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("build", [with_new_head, with_dropout_in_head, with_frozen_stage])
def test_ordinary_edits_are_exported_as_they_score(build, tmp_path):
    model = build()
    trainer = trainer_of(model, tmp_path)
    trainer.train()
    exports = [trainer.to_ranker().model, Ranker(model, labels=LABELS).model]
    if build is with_dropout_in_head:
        with pytest.warns(UserWarning, match="other names"):
            trainer.save_model()
    else:
        trainer.save_model()
        exports.append(load_saved(tmp_path)[0])
    for export in exports:
        torch.testing.assert_close(export(IMAGES).logits, model.eval()(IMAGES))


@pytest.mark.parametrize("build", [without_pooling, with_other_stride, with_hidden_layer])
def test_an_edit_that_timm_cannot_rebuild_trains_and_is_never_saved_as_another_model(build, tmp_path):
    model = build()
    trainer = trainer_of(model, tmp_path)
    with pytest.warns(UserWarning, match="cannot be exported"):
        trainer.train()
    with pytest.warns(UserWarning, match="Only the model's weights"):
        trainer.save_model()
    assert not (tmp_path / "config.json").exists()
    for export in (trainer.to_ranker, lambda: Ranker(model, labels=LABELS)):
        with pytest.raises(ValueError, match="timm would not build"):
            export()


def test_a_transformers_model_with_a_replaced_layer_is_never_saved_as_another_model(tmp_path):
    settings = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    model = transformers.ResNetForImageClassification(settings).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    assert edited_layers(model, transformers.AutoModelForImageClassification) == []
    model.resnet.embedder.embedder.activation = nn.ReLU(inplace=True)  # which scores the same
    Ranker(model, processor, labels=LABELS).save_pretrained(tmp_path / "harmless")
    model.resnet.embedder.pooler = nn.Identity()
    with pytest.warns(UserWarning, match="resnet.embedder"):
        trainer_of(model, tmp_path / "run", processor=processor).train()
    with pytest.raises(ValueError, match="would load as another"):
        Ranker(model, processor, labels=LABELS).save_pretrained(tmp_path / "edited")
    assert not (tmp_path / "edited/model.safetensors").exists()


class CosineHead(nn.Linear):
    def forward(self, features):
        return 16 * functional.linear(functional.normalize(features), functional.normalize(self.weight))


def test_a_cosine_head_keeps_its_own_logits_and_is_no_linear_head():
    model = small_model().eval()
    model.fc = CosineHead(model.num_features, 2, bias=False)
    adapter = ModelAdapter(model, {"x": IMAGES})
    torch.testing.assert_close(adapter(model, {"x": IMAGES})[0], model(IMAGES))
    with pytest.raises(ValueError, match="not a linear function"):
        adapter.require_head("cbamr")
    with pytest.raises(ValueError, match="head is linear"):
        CBAMRCriterion(model, num_classes=3)


class TemperedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, features):
        return self.head(features) / self.temperature


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_temperature_that_starts_at_one_learns_and_counts(is_mixed):
    torch.manual_seed(0)
    model = TemperedModel()
    inputs = {"features": torch.randn(5, 4)}
    adapter = ModelAdapter(model, inputs)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
        adapter(model, inputs)[0].square().sum().backward()
        model.temperature.data.fill_(0.1)
        logits, _ = adapter(model, inputs)
    assert model.temperature.grad < 0
    torch.testing.assert_close(logits, model(inputs["features"]), rtol=0.05, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "heads", "options"),
    [
        ("resnetv2_18", "stem.conv", ["head.fc"], {"width_factor": 0.25}),
        ("deit_tiny_distilled_patch16_224", "qkv", ["head", "head_dist"], {"embed_dim": 12, "depth": 1}),
    ],
)
def test_lora_trains_a_convolutional_head_and_both_distilled_ones(name, target, heads, options, tmp_path):
    peft = pytest.importorskip("peft")
    model = small_model(name, **options)
    before = [model.get_submodule(head).weight.clone() for head in heads]
    trainer = trainer_of(model, tmp_path, peft_config=peft.LoraConfig(r=2, target_modules=[target]))
    trainer.train()
    exported = trainer.to_ranker().model.timm_model
    for head, weight in zip(heads, before, strict=True):
        assert not torch.equal(exported.get_submodule(head).weight, weight)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "task_type"), [("roberta", None), ("bert", None), ("bert", "SEQ_CLS")])
def test_a_lora_checkpoint_holds_all_that_loading_draws_at_random(model_type, task_type, tmp_path):
    peft = pytest.importorskip("peft")
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    base = transformers.AutoConfig.for_model(model_type, vocab_size=9, initializer_range=0.5, **size)
    transformers.AutoModelForMaskedLM.from_config(base).save_pretrained(tmp_path / "base")  # which has no pooler

    schedule = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}

    def scores_after(seed, resume):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=2)
        lora = peft.LoraConfig(task_type=task_type, r=2, target_modules=["query"])
        trainer = trainer_of(model, tmp_path / "run", TRAIN, TOKENIZER, lora, **schedule)
        with warnings.catch_warnings(action="ignore"):
            trainer.train(resume)
            return trainer.predict(TRAIN).predictions

    np.testing.assert_allclose(
        scores_after(0, resume=False), scores_after(1, resume=str(tmp_path / "run/checkpoint-1")), atol=1e-6
    )
