"""Fit a model's preprocessing to the data of a new run, so that no signal is lost on the way in."""

import copy
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..modalities.images import deep_values
from .image_processors import with_input_of, without_cropping
from .preprocessing import as_processor, data_config_of, modality_of
from .vocabulary import refuse_unreadable_texts

logger = logging.getLogger(__name__)

_IMAGES_TO_SAMPLE = 200
_PIXELS_PER_IMAGE = 2**16
_CLIPPED_SHARE = 0.0005
_KEEPS_CROP = "keeps_crop"


def fit_processor(
    processor: Any, dataset: Any, pixel_window: Sequence[float] | None, *, whole_image: bool, model: Any = None
) -> Any:
    """A copy of an image processor for the raw `dataset` and the `model`, or a tokenizer that knows of pairs.

    With `whole_image`, every pixel of an image reaches the model. timm's data config may stand for a processor.
    """
    processor = as_processor(processor)
    if modality_of(processor) == "text":
        if pixel_window:
            warnings.warn("pixel_window will have no effect on text.", stacklevel=3)
        return processor if dataset is None else _fit_tokenizer(processor, dataset)

    processor = copy.copy(processor)
    keeps_crop = hasattr(processor, _KEEPS_CROP)
    if keeps_crop:
        delattr(processor, _KEEPS_CROP)  # it is no setting to save
    if model is not None:
        processor = with_input_of(model, processor)
    channels = data_config_of(processor)["input_size"][0]
    if whole_image and channels not in (1, 3):
        raise ValueError(
            f"The model takes {channels} channels, but images are read as grey or as RGB. Use a model of 1 or 3 "
            "channels, or train on ready tensors."
        )
    if whole_image and not keeps_crop:
        processor = without_cropping(processor, model)
    _set_window(processor, dataset, pixel_window)
    return processor


def keep_crop(processor: Any) -> None:
    """Tell the trainer that gets this processor to leave its crop, for a run that began with it."""
    if modality_of(processor) == "image":
        setattr(processor, _KEEPS_CROP, True)


def prepare_tokenizer(tokenizer: Any, config: Any) -> None:
    """Decoders have no padding token of their own, and some tokenizers do not know the model's limit."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    positions = getattr(config, "max_position_embeddings", 0) or 0
    if positions > 0:
        # RoBERTa counts its positions from after the padding token.
        offset = config.pad_token_id + 1 if config.model_type.endswith(("roberta", "camembert", "mpnet")) else 0
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions - offset)


def _fit_tokenizer(tokenizer: Any, dataset: Any) -> Any:
    refuse_unreadable_texts(tokenizer, dataset)
    if "text_pair" in dataset.column_names:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.text_pairs = True
    return tokenizer


def _set_window(processor: Any, dataset: Any, named: Sequence[float] | None) -> None:
    """The window that the user named, or else the one that the model was trained with, or else that of the data."""
    if named and not (len(named) == 2 and named[0] < named[1]):
        raise ValueError(f"pixel_window is the values to show as black and as white, such as 0 4095; found {named}.")
    fitted = None if dataset is None else _fit_window(dataset)
    if named and dataset is not None and not fitted:
        warnings.warn(
            "pixel_window will have no effect on images of 8 bits, or with a window of their own.", stacklevel=4
        )
    window = named or getattr(processor, "pixel_window", None) or fitted
    if window:
        processor.pixel_window = [float(end) for end in window]
        logger.info("Images of more than 8 bits are shown from black at %g to white at %g.", *window)


def _fit_window(dataset: Any) -> tuple[float, float] | None:
    """One for all images: stretching each by its own range would erase differences in brightness."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _IMAGES_TO_SAMPLE).astype(int))
    images = (row["image"] for table in dataset.select(rows).with_format("arrow").iter(8) for row in table.to_pylist())
    samples = []
    for values in map(deep_values, images):
        if values is not None:
            odd_step = values.size // _PIXELS_PER_IMAGE | 1  # an even one could meet the same columns in every row
            samples.append(values.ravel()[::odd_step])
    if not samples:
        return None
    pixels = np.concatenate(samples)
    low, high = np.quantile(pixels, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])
    if low >= high:
        low = pixels.min()
        high = pixels.max()
    return float(low), float(high if high > low else low + 1)
