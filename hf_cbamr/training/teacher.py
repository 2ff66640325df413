"""Distillation: a student also learns the scores that another ranker gives its training rows."""

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from ..data.splits import modality_of_data, read_column
from ..metrics.read_outs import fit_guess_thresholds
from ..ranker.ranker import Ranker
from ..scorers.shared_scoring import from_first_process

TEACHER_COLUMN = "_teacher_scores"
_TEMPERATURE = 2.0
_WEIGHT = 4.0


def load_teacher(name: str, rows: Dataset, device: torch.device) -> Ranker:
    teacher = Ranker.from_pretrained(name, device="cpu" if device.type == "cpu" else None)
    modality = modality_of_data(rows)
    labels = rows.features["label"].names
    if teacher.scorer.modality != modality or teacher.labels != labels:
        raise ValueError(
            f"The teacher grades {teacher.scorer.modality}s as {teacher.labels}, but the data has {modality}s of "
            f"{labels}. Give a teacher of the same classes, in the same order."
        )
    return teacher


def with_teacher_scores(rows: Dataset, teacher: Ranker) -> Dataset:
    """They are shifted, where they need to be, so that zero means even odds."""
    scores = from_first_process(lambda: teacher.score(rows))
    zeros = fit_guess_thresholds(np.array(read_column(rows, "label")), scores) or 0
    return rows.add_column(TEACHER_COLUMN, pa.array(list((scores - zeros).astype(np.float32))))


def distillation_loss(scores: Tensor, teacher_scores: Tensor) -> Tensor:
    """A cross-entropy per cut against the teacher's softened probabilities."""
    targets = (teacher_scores / _TEMPERATURE).sigmoid()
    return _WEIGHT * _TEMPERATURE**2 * functional.binary_cross_entropy_with_logits(scores / _TEMPERATURE, targets)
