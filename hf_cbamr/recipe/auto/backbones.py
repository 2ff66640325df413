"""The backbones to choose from, made ready for a linear head on any of their layers."""

import re
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import nn

from ...data.images import decode_image
from ...data.splits import modality_of_data, read_column
from ...models.blocks import find_blocks, keep_first_blocks
from ...models.preprocessing import data_config_of
from ...models.vocabulary import MULTILINGUAL_MODEL, model_that_reads
from ..options import FitSpec
from ..presets import SMALL_IMAGE_MODEL
from ..settings import build_model

# For each kind of input: a small model, and a large one of twelve blocks.
FAMILIES = {
    "image": (SMALL_IMAGE_MODEL, "facebook/dinov2-base"),
    "english": ("sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"),
    "multilingual": (MULTILINGUAL_MODEL, "FacebookAI/xlm-roberta-base"),
}
USUAL_SIZE = 224
_PATCH_SIZES = (56, 70, 84, 98, 112, 126, 140, 168, 196, 224, 280, 336, 448)
_LEAST_SHARE_OF_ENGLISH_WORDS = 0.15  # They are about half of English prose, and a twentieth of most other languages.
_NECK_SCALE = 0.25


def family_of(sample: Dataset) -> str:
    if modality_of_data(sample) == "image":
        return "image"
    words = re.findall(r"\w+", " ".join(read_column(sample, "text")).lower())
    share = sum(len(word) > 1 and word in ENGLISH_STOP_WORDS for word in words) / max(len(words), 1)
    english = FAMILIES["english"][0]
    is_english = share >= _LEAST_SHARE_OF_ENGLISH_WORDS and model_that_reads(english, sample) == english
    return "english" if is_english else "multilingual"


def sizes_for(model: Any, processor: Any, sample: Dataset) -> list[int | None]:
    """The input sizes worth trying, smallest first. None leaves a model's own."""
    config = model.config
    if config.model_type == "dinov2" and config.patch_size == 14:
        native = np.median([min(decode_image(image).size) for image in read_column(sample, "image")[:8]])
        return [size for size in _PATCH_SIZES if size <= max(native, USUAL_SIZE)]
    is_timm = config.model_type == "timm_wrapper" and not config.pretrained_cfg.get("fixed_input_size")
    if is_timm or config.model_type in ("resnet", "convnext", "convnextv2"):
        return [*range(64, data_config_of(processor)["input_size"][-1] + 1, 32)] or [None]
    return [None]


def build(name: str, image_size: int | None, depth: int | None, spec: FitSpec, rows: Dataset) -> tuple[Any, Any]:
    """Without dropout, which would swamp the small differences that a fitted head reads."""
    model, processor = build_model(spec.replace(model=name, image_size=image_size), rows)
    if depth:
        keep_first_blocks(model, depth)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if modality_of_data(rows) == "text":
        _open_neck(model)
    return model.to(spec.args.device), processor


@torch.no_grad()
def _open_neck(model: Any) -> None:
    """A text classifier has an untrained layer before its head. As a scaled identity, it lets the features through."""
    if not (blocks := find_blocks(model)):
        return
    modules, inside = list(model.modules()), set(blocks[-1].modules())
    later = [one for one in modules[modules.index(blocks[-1]) :] if isinstance(one, nn.Linear) and one not in inside]
    for layer in (one for one in later[:-1] if one.in_features == one.out_features):
        layer.weight.copy_(_NECK_SCALE * torch.eye(layer.in_features))
        layer.bias.fill_(1.0 if model.config.model_type == "distilbert" else 0.0)  # whose activation is a ReLU
        layer.requires_grad_(False)
