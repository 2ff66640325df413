"""Make a ranker of any transformers or timm classifier, without training."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from ..data.labels import column_key, order_shown_by
from ..models.adapter import ModelAdapter
from ..models.plain import load_config, load_saved, name_outputs
from ..models.preprocessing import Preprocessor
from ..provenance.stored import UNKNOWN
from .ranker import Ranker


def classes_of(name: str | os.PathLike[str], revision: str | None) -> list[str] | None:
    """A classifier's class names, in the order of its outputs, or None if it has no real ones."""
    try:
        names = [name for _, name in sorted(load_config(name, revision).id2label.items())]
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name} is neither a ranker nor a transformers or timm classifier: {str(error).splitlines()[0]}"
        ) from None
    is_unnamed = len(names) == 1 or all(re.fullmatch(r"LABEL_\d+|above .*", one) for one in names)
    return None if is_unnamed else names


def in_rank_order(names: list[str]) -> list[str]:
    """A classifier's class names, lowest first. The order of its outputs says nothing about that."""
    if ordered := order_shown_by(names):
        return ordered
    raise ValueError(
        f"The classifier's classes {', '.join(map(repr, names[:30]))} have no evident order. List them from lowest to "
        "highest with --labels (labels=[...] in Python)."
    )


def match_outputs(own: list[str] | None, labels: Sequence[str]) -> list[int]:
    """The output of each label: by name, but for one. New names for all go by the order that the old ones show."""
    if own is None:
        return list(range(len(labels)))
    place = {column_key(name): index for index, name in enumerate(own)}
    order = [place.get(column_key(label)) for label in labels]
    if len(free := [index for index in range(len(own)) if index not in order]) <= 1:
        return [free[0] if index is None else index for index in order]
    if len(free) == len(own) and (ordered := order_shown_by(own)):
        return [own.index(name) for name in ordered]
    raise ValueError(
        f"--labels {' '.join(labels)} does not say which of the classifier's classes ({', '.join(own[:30])}) is which. "
        "List its own names, lowest first, and use them in the data."
    )


def ranker_from_classifier(
    name: str | os.PathLike[str], labels: Sequence[str], *, reverse: bool, revision: str | None, device: Any
) -> Ranker:
    """`labels`, lowest first, match a classifier's outputs as `match_outputs` says."""
    model, processor = load_saved(name, device, revision=revision, use_safetensors=None)
    model.seen_rows, own = UNKNOWN, model.config.id2label
    if len(own) == len(labels):
        _reorder_outputs(model, processor, match_outputs(classes_of(name, revision), labels)[:: -1 if reverse else 1])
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
