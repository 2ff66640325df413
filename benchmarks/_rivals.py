"""What a careful user would assemble without this package: scikit-learn or a stock Trainer, and MAPIE."""

import math
import tempfile
import time
from typing import Any

import numpy as np
import timm.data
import torch
from datasets import Dataset
from mapie.risk_control import BinaryClassificationController
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from transformers import DataCollatorWithPadding, Trainer, TrainingArguments, set_seed

from hf_cbamr import Ranker, cut_scores
from hf_cbamr.data.splits import modality_of_data
from hf_cbamr.models.loading import load_model
from hf_cbamr.models.preprocessing import AUGMENTATIONS

PENALTIES, CONFIDENCE = (0.003, 0.01, 0.03, 0.1), 0.95
MAPIE_SETTINGS = [(method, size) for method in ("fixed_sequence", "bonferroni_holm") for size in (100, 600, 2000)]
RESNET, IMAGE_SIZES, WANTED_EPOCHS, BATCH = "timm/resnet18.a1_in1k", (224, 192, 160, 128, 96, 64), 5, 32


def fit_and_score(features: np.ndarray, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The cut scores of all rows."""
    features = StandardScaler().fit(features[train]).transform(features)
    inner, check = train_test_split(train, test_size=0.2, stratify=labels[train], random_state=0)
    model, losses = LogisticRegression(max_iter=2000, warm_start=True), []
    for penalty in PENALTIES:
        model.set_params(C=penalty).fit(features[inner], labels[inner])
        losses.append(log_loss(labels[check], model.predict_proba(features[check])))
        if losses[-1] > min(losses):
            break
    model.set_params(C=PENALTIES[np.argmin(losses)]).fit(features[train], labels[train])
    return cut_scores(model.decision_function(features))


def fine_tune(train: Dataset, others: Dataset, text_model: str, seconds: float) -> Ranker:
    """A stock Trainer with cross-entropy, for as many steps as leave the time to score `others`.

    Images get ResNet-18, at the largest size that allows five epochs.
    """
    is_text, end = modality_of_data(train) == "text", time.monotonic() + seconds
    name = text_model if is_text else RESNET
    per_row = _train(name, None if is_text else IMAGE_SIZES[-1], train, 12)[1]
    size, rows = None, WANTED_EPOCHS * len(train) + len(others) / 3
    if not is_text:
        costs = {side: per_row * (side / IMAGE_SIZES[-1]) ** 2 for side in IMAGE_SIZES}
        size = next((side for side, cost in costs.items() if cost * rows < seconds), IMAGE_SIZES[-1])
        per_row = _train(name, size, train, 6)[1]
    steps = math.floor(((end - time.monotonic()) / per_row - len(others) / 3) / BATCH)
    return _train(name, size, train, min(max(steps, 1), 4 * WANTED_EPOCHS * len(train) // BATCH))[0]


def _train(name: str, size: int | None, rows: Dataset, steps: int) -> tuple[Ranker, float]:
    """The model, and the seconds that a row took."""
    set_seed(0)
    labels, modality = rows.features["label"].names, modality_of_data(rows)
    model, processor = load_model(name, modality=modality, output_names=labels, image_size=size)
    rows, options = rows.select_columns([modality, "label"]), dict[str, Any](learning_rate=1e-3)
    if modality == "text":
        rows = rows.map(lambda part: processor(part["text"], truncation=True), batched=True, remove_columns="text")
        rate = 3e-5 if model.config.hidden_size > 384 else 1e-4
        options, collator = (
            {"learning_rate": rate, "train_sampling_strategy": "group_by_length"},
            DataCollatorWithPadding(processor),
        )
    else:
        transform = timm.data.create_transform(**processor.data_config, is_training=True, **AUGMENTATIONS["light"])

        def collator(part: list[dict]) -> dict:
            pixels = torch.stack([transform(row["image"].convert("RGB")) for row in part])
            return {"pixel_values": pixels, "labels": torch.tensor([row["label"] for row in part])}

    options |= {"max_steps": steps, "per_device_train_batch_size": BATCH, "warmup_steps": 0.1, "weight_decay": 0.05}
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, save_strategy="no", remove_unused_columns=False, **options)
        seconds = Trainer(model, args, collator, rows).train().metrics["train_runtime"]
    return Ranker(model, processor, labels=labels, loss="ce"), seconds / (steps * BATCH)


def mapie_flags(
    labels: np.ndarray,
    scores: np.ndarray,
    train: np.ndarray,
    held_out: np.ndarray,
    fpr: float,
    method: str = "fixed_sequence",
    size: int = 600,
) -> np.ndarray:
    """Per cut, with an equal share of the risk. It takes rows as independent."""
    flags = np.zeros(scores.shape, dtype=bool)
    for cut, column in enumerate(scores.T):
        # Its thresholds are a fixed grid, which training rows spread evenly over the scores.
        levels = np.searchsorted(np.sort(column[train]), column) / (len(train) + 1)
        controller = BinaryClassificationController(
            lambda rows: np.c_[1 - rows, rows],
            "fpr",
            target_level=fpr,
            confidence_level=1 - (1 - CONFIDENCE) / scores.shape[1],
            list_predict_params=np.linspace(0, 1, size),
            fwer_method=method,
        ).calibrate(levels[held_out], (labels[held_out] > cut).astype(int))
        if controller.best_predict_param is not None:
            flags[:, cut] = controller.predict(levels)
    return flags
