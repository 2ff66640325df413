"""The flags of the similarity recipe."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from ..artifacts.redaction import public_name
from ..metrics.budget import DEFAULT_FPR, if_short
from ..metrics.inputs import check_rate
from ..models.preprocessing import AUGMENTATIONS
from ..pairs.items import check_count
from ..training.config import option

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
DEFAULT_IMAGE_SIZE = 112
_SAVING = ("save_strategy", "save_steps", "save_total_limit")


@dataclass
class RunArguments(TrainingArguments):
    """`TrainingArguments` with defaults for a small set of identities, and what a run needs beside them."""

    dataset: str | None = option(None, "orl, or a folder or archive with one folder of images per identity.")
    data_dir: str | None = option(None, "Where the ORL faces are. By default $HF_CBAMR_DATA/orl.")
    validation_size: float = option(0.2, "The share of identities for choosing settings.")
    test_size: float = option(0.3, "The share of identities for the reported figures.")
    calibration_size: float | None = option(
        None,
        "The share of identities that alone sets the threshold; with 0 it is only empirical. By default the test "
        "identities set it, with as many more as its rate needs.",
    )
    split_seed: int = option(42, "The seed of the splits, apart from training's.")
    skip_unreadable: bool = option(False, "Leave out and count unreadable images.")
    model: str = option(DEFAULT_MODEL, "A Hub id, a folder or a timm architecture.")
    pretrained: bool = option(True, "Start from the model's published weights.")
    frozen: bool = option(False, "Train only the head, on features that are computed once. This is the default.")
    trainable_blocks: int | None = option(None, "Train this many of the backbone's last blocks too.")
    finetune: bool = option(False, "Train all of the backbone too. Few identities overfit it.")
    image_size: int | None = option(None, "The input's side in pixels: 112 for the default model, else its own.")
    embedding_dim: int = option(512, "The width of the embedding.")
    target_fpr: float = option(DEFAULT_FPR, "The false positive rate to train, calibrate and report for.")
    confidence: float = option(0.95, "The confidence of the guarantee.")
    allow_uncertified: bool = option(False, "Go on if there are too few identities for the rate.")
    rows_are_new: bool = option(
        False, "Vouch that the base model, if it is a verifier, has not learnt these identities."
    )
    items_per_identity: int = option(4, "How many images of one identity enter a batch together.")
    augment: str = option("light", "The augmentation of images, if the backbone trains.", choices=list(AUGMENTATIONS))
    overwrite: bool = option(False, "Replace a finished run in --output_dir.")

    num_train_epochs: float = option(10.0, "The number of passes over the training images.")
    per_device_train_batch_size: int = option(40, "The images in each process's batch.")
    learning_rate: float = option(1e-3, "The peak learning rate of AdamW.")
    warmup_steps: float = option(0.15, "The number of warm-up steps, or below 1 their share of all steps.")

    def __post_init__(self) -> None:
        if self.dataset is None or self.output_dir is None:
            raise ValueError("Name the data with --dataset and the run's folder with --output_dir.")
        self.if_short = if_short(self.target_fpr, self.allow_uncertified)
        self.target_fpr = check_rate(self.target_fpr, "--target_fpr")
        self.confidence = check_rate(self.confidence, "--confidence")
        check_count(self.embedding_dim, "--embedding_dim", 2)
        amounts_of_training = [self.frozen, self.finetune, self.trainable_blocks is not None]
        if amounts_of_training.count(True) > 1:
            raise ValueError("--frozen, --trainable_blocks and --finetune each say how much to train. Give one.")
        self.frozen = not self.finetune and self.trainable_blocks is None
        if not (self.pretrained or self.finetune):
            raise ValueError("A backbone with random weights has to be trained: add --finetune to --no_pretrained.")
        if not self.image_size:
            self.image_size = DEFAULT_IMAGE_SIZE if self.model == DEFAULT_MODEL else None
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()

    def chosen_saving_options(self) -> list[str]:
        """The options for checkpoints that are not at their defaults."""
        return [name for name in _SAVING if getattr(self, name) != getattr(RunArguments, name)]

    def public_settings(self) -> dict[str, Any]:
        """What shaped the run. results.json is uploaded, so it gets no local paths."""
        private = ("data_dir", "overwrite")
        names = [*RunArguments.__annotations__, "seed", "max_steps"]
        settings = {name: getattr(self, name) for name in names if name not in private}
        for name in ("dataset", "model"):
            settings[name] = public_name(settings[name])
        return settings
