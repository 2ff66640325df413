"""Tiny models and data sets that need no network."""

from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

from hf_cbamr.models.loading import load_model
from hf_cbamr.models.plain import save_model, wrap_timm

WORDS = ["awful", "bad", "fine", "good", "great", "film", "the", "was"]
LABELS = ["none", "mild", "severe"]


def timm_model(num_outputs=2, seed=0, **options):
    """A ResNet without batch statistics or dropout, so that batches can be regrouped."""
    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", num_classes=num_outputs, **{"norm_layer": "groupnorm1", **options})
    model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, 32, 32)}
    return model


def save_base_model(kind, folder, layers=1):
    """Write a pretrained-looking "timm", "vit", "dinov2" or "text" model, and return its folder."""
    torch.manual_seed(0)
    size = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2}
    if kind == "timm":
        model, processor = wrap_timm(timm_model(4), list("abcd"), 32)
    elif kind == "text":
        vocab = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(
            vocab_size=len(vocab), intermediate_size=32, initializer_range=0.2, **no_dropout, **size
        )
        model, processor = transformers.BertForSequenceClassification(config), transformers.BertTokenizer(vocab=vocab)
    elif kind == "vit":
        config = transformers.ViTConfig(image_size=32, patch_size=16, intermediate_size=32, **size)
        model = transformers.ViTForImageClassification(config)
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        model = transformers.Dinov2ForImageClassification(
            transformers.Dinov2Config(image_size=32, patch_size=16, **size)
        )
        processor = transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})
    save_model(model, processor, folder)
    return str(folder)


def tiny_model(kind, folder, output_names=("above none", "above mild"), layers=1):
    """`(model, processor)` with a new head; `folder` is scratch space."""
    base = save_base_model(kind, Path(folder, f"base-{kind}"), layers)
    torch.manual_seed(0)
    return load_model(base, modality="text" if kind == "text" else "image", output_names=output_names)


def write_photos(folder, per_class=20, labels=LABELS, size=40):
    """Class folders of noisy pictures whose redness rises with the class."""
    rng = np.random.default_rng(0)
    for rank, label in enumerate(labels):
        Path(folder, label).mkdir(parents=True)
        for index in range(per_class):
            pixels = rng.normal([60 + 130 * rank / (len(labels) - 1), 120, 120], 30, (size, size, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(Path(folder, label, f"{label}_{index}.jpg"))
    return str(folder)


def text_rows(count=60):
    """Distinct sentences, and labels 0 to 2 that follow their words."""
    rng = np.random.default_rng(0)
    labels = [index % 3 for index in range(count)]
    texts = [" ".join([WORDS[2 * label], *rng.choice(WORDS[5:], 3), str(index)]) for index, label in enumerate(labels)]
    return {"text": texts, "label": labels}
