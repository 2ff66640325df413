"""Make a ranker of any transformers or timm classifier, without training."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from ..artifacts.history import UNKNOWN
from ..data.labels import fold, rank_labels
from ..models.adapter import ModelAdapter
from ..models.plain import load_saved, name_outputs
from ..models.preprocessing import Preprocessor
from .ranker import Ranker


def classes_of(name: str | os.PathLike[str], revision: str | None) -> list[str] | None:
    """A classifier's class names, in the order of its outputs, or None if it has no real ones."""
    try:
        names = list(AutoConfig.from_pretrained(name, revision=revision).id2label.values())
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name} is neither a ranker nor a transformers or timm classifier: {str(error).splitlines()[0]}"
        ) from None
    is_unnamed = len(names) == 1 or all(re.fullmatch(r"LABEL_\d+|above .*", one) for one in names)
    return None if is_unnamed else names


def in_rank_order(names: list[str]) -> list[str]:
    """A classifier's order is taken as the rank order, unless it is just the alphabet's. Two classes have no other."""
    return names if len(names) == 2 else rank_labels(names, declared=names)[0]


def ranker_from_classifier(
    name: str | os.PathLike[str], labels: Sequence[str], *, reverse: bool, revision: str | None, device: Any
) -> Ranker:
    """`labels`, lowest first, match the outputs by name if they are the classifier's own, or else by position."""
    model, processor = load_saved(name, device, revision=revision, use_safetensors=None)
    model.seen_rows, own = UNKNOWN, [fold(one) for one in model.config.id2label.values()]
    if len(own) == len(labels):
        order = [own.index(fold(one)) for one in labels] if set(own) == set(map(fold, labels)) else range(len(own))
        _reorder_outputs(model, processor, list(order)[:: -1 if reverse else 1])
        name_outputs(model.config, labels := labels[:: -1 if reverse else 1])
        options = {"loss": "ce"}
    elif len(own) in (1, len(labels) - 1) and not reverse:
        options = {"loss": "cbamr", "head": "per_cut" if len(own) == len(labels) - 1 else "shared"}
    else:
        raise ValueError(
            f"{name} has {len(own)} outputs, but there are {len(labels)} classes ({', '.join(labels[:20])}). Name the "
            "classifier's classes with --labels, lowest first; --reverse needs an output for each."
        )
    ranker = Ranker(model, processor, labels=labels, **options)  # type: ignore[arg-type]
    ranker.manifest = replace(ranker.manifest, reverse=reverse)
    return ranker


@torch.no_grad()
def _reorder_outputs(model: transformers.PreTrainedModel, processor: Any, order: list[int]) -> None:
    if order != sorted(order):
        head = ModelAdapter(model, Preprocessor(processor).example(model.device)).require_head(
            "another order of classes"
        )
        for tensor in head.parameters():
            tensor.copy_(tensor[order])
