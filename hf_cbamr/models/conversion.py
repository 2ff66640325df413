"""Turn the classifier that a user holds into the transformers model and the processor of a new ranker."""

from collections.abc import Sequence
from typing import Any

import torch

from .channels import as_rgb_model
from .image_processors import timm_data_config
from .lora import has_adapters, merged_copy
from .plain import detach_from_files, find_processor, is_timm_model, wrap_timm
from .preprocessing import describe_processor, modality_of, with_settings
from .processors import fit_processor
from .timm_edits import rebuilt


def as_transformers_model(model: Any, processor: Any, output_names: Sequence[str]) -> tuple[Any, Any]:
    """A timm model, wrapped, or any other as it is. Without a `processor`, it gets its own, for whole images."""
    if has_adapters(model):
        model = merged_copy(model)
    is_given = processor is not None
    if not is_given:
        processor = find_processor(model)
    if processor is None:
        raise ValueError("The model's preprocessing is unknown. Pass its image processor or tokenizer.")
    if modality_of(processor) == "image":
        fitted = fit_processor(processor, None, None, whole_image=not is_given, model=model)
        if isinstance(processor, dict) or _differ(fitted, processor) or not is_given:
            processor = fitted
    if is_timm_model(model):
        model, processor = _wrapped(model, processor, output_names)
    elif isinstance(model, torch.nn.Module):
        detach_from_files(model)
    return as_rgb_model(model, processor)


def _differ(first: Any, second: Any) -> bool:
    return describe_processor(first) != describe_processor(second)


def _wrapped(model: Any, processor: Any, output_names: Sequence[str]) -> tuple[Any, Any]:
    copy = rebuilt(model, processor)
    if copy.num_classes != len(output_names):
        raise ValueError(
            f"The model has {copy.num_classes} outputs, but these labels, loss and head need {len(output_names)}. For "
            "an output per class, pass loss='ce'; for a single one, head='shared'."
        )
    wrapper, own_processor = wrap_timm(copy, output_names, data_config=timm_data_config(processor))
    return wrapper.to(next(model.parameters()).device), with_settings(own_processor, processor)
