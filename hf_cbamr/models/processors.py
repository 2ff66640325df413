"""Fit a model's preprocessing to the data of a new run, so that no signal is lost on the way in."""

import copy
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers

from ..data.images import deep_values
from .preprocessing import data_config_of, modality_of
from .vocabulary import refuse_unreadable_texts

logger = logging.getLogger(__name__)

_IMAGES_TO_SAMPLE, _PIXELS_PER_IMAGE, _CLIPPED_SHARE = 200, 2**16, 0.0005


def fit_processor(processor: Any, dataset: Any, pixel_window: Sequence[float] | None, *, whole_image: bool) -> Any:
    """A copy of an image processor for the raw `dataset`, or a copy of a tokenizer that knows of pairs."""
    if modality_of(processor) == "text":
        if pixel_window:
            warnings.warn("pixel_window will have no effect on text.", stacklevel=3)
        if dataset is not None:
            refuse_unreadable_texts(processor, dataset)
        if dataset is not None and "text_pair" in dataset.column_names:
            (processor := copy.deepcopy(processor)).text_pairs = True
        return processor
    kept, processor = (
        getattr(processor, "pixel_window", None),
        _without_cropping(processor) if whole_image else copy.copy(processor),
    )
    fitted = None if dataset is None else _fit_window(dataset)
    if pixel_window and not (len(pixel_window) == 2 and pixel_window[0] < pixel_window[1]):
        raise ValueError(
            f"pixel_window is the values to show as black and as white, such as 0 4095; found {pixel_window}."
        )
    if pixel_window and dataset is not None and not fitted:
        warnings.warn(
            "pixel_window will have no effect on images of 8 bits, or with a window of their own.", stacklevel=3
        )
    if window := pixel_window or kept or fitted:
        processor.pixel_window = [float(end) for end in window]
        logger.info("Images of more than 8 bits are shown from black at %g to white at %g.", *window)
    return processor


def prepare_tokenizer(tokenizer: Any, config: Any) -> None:
    """Decoders have no padding token of their own, and some tokenizers do not know the model's limit."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    if (positions := getattr(config, "max_position_embeddings", 0) or 0) > 0:
        # RoBERTa counts its positions from after the padding token.
        offset = config.pad_token_id + 1 if config.model_type.endswith(("roberta", "camembert", "mpnet")) else 0
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions - offset)


def _without_cropping(processor: Any) -> Any:
    """Squash the whole image to the model's size."""
    config = data_config_of(processor)
    if hasattr(processor, "data_config"):
        return transformers.TimmWrapperImageProcessor(config | {"crop_mode": "squash", "crop_pct": 1.0})
    size = dict(zip(("height", "width"), config["input_size"][1:], strict=True))
    if hasattr(processor, "crop_pct"):  # ConvNeXt's always crops
        options = {"image_mean": config["mean"], "image_std": config["std"], "resample": processor.resample}
        return transformers.ViTImageProcessor(size=size, **options)
    processor = copy.deepcopy(processor)
    processor.size, processor.do_center_crop = type(processor.size)(**size), False
    return processor


def _fit_window(dataset: Any) -> tuple[float, float] | None:
    """One for all images: stretching each by its own range would erase differences in brightness."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _IMAGES_TO_SAMPLE).astype(int))
    images = (row["image"] for table in dataset.select(rows).with_format("arrow").iter(8) for row in table.to_pylist())
    deep = [
        values.ravel()[:: values.size // _PIXELS_PER_IMAGE | 1]
        for values in map(deep_values, images)
        if values is not None
    ]
    if not deep:
        return None
    low, high = np.quantile(np.concatenate(deep), [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])
    low, high = (low, high) if low < high else (min(map(np.min, deep)), max(map(np.max, deep)))
    return float(low), float(high if high > low else low + 1)
