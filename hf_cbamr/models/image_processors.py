"""Make an image processor suit its model: the model's channels and size, and every pixel of the image."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import timm
import transformers
from PIL import Image
from torch import nn

from .borders import beyond_last_patch, nearest_whole_shape, takes_shape
from .lora import base_of
from .plain import timm_model_in
from .preprocessing import GREY_INPUT, data_config_of, forget_grey_input, is_timm_processor, reads_grey, with_settings

logger = logging.getLogger(__name__)


def with_input_of(model: nn.Module, processor: Any) -> Any:
    """The processor, or a copy with the model's number of channels, and with its size if it takes no other."""
    model = base_of(model)
    config = data_config_of(processor)
    channels, height, width = _input_shape(processor)
    own_channels, own_size = _own_input(model, (channels, height, width))
    if own_channels != channels:
        processor = _with_channels(processor, own_channels)
    if own_size == (height, width):
        return processor
    if is_timm_processor(processor):
        return _timm_processor(processor, input_size=(own_channels, *own_size))
    logger.info("The model takes images of %d x %d pixels, and not %d x %d.", *own_size, *config["input_size"][1:])
    return _squashing(processor, own_size, own_size)


def without_cropping(processor: Any, model: nn.Module | None) -> Any:
    """A processor that squashes the whole image, to a size of which the model reads every pixel."""
    shape = _input_shape(processor)
    if model is None:
        return _squashing(processor, shape[1:], shape[1:])
    model = base_of(model)
    whole = nearest_whole_shape(model, shape)
    if whole is None:
        # A model of a fixed size may stop short of the edge. A black frame then takes that place.
        rows, columns = beyond_last_patch(model, shape)
        picture = max(1, shape[1] - 2 * rows), max(1, shape[2] - 2 * columns)
        return _squashing(processor, picture, shape[1:])
    if whole != shape:
        logger.info("Images get %d x %d pixels: at %d x %d the model would drop their border.", *whole[1:], *shape[1:])
    return _squashing(processor, whole[1:], whole[1:])


def timm_data_config(processor: Any) -> dict[str, Any]:
    """For saving with a timm model, which keeps no other kind of processor."""
    config = data_config_of(processor)
    if is_timm_processor(processor):
        return config
    channels, height, width = _input_shape(processor)
    config |= {"input_size": (channels, height, width), "mean": config["mean"][:channels]}
    config |= {"std": config["std"][:channels]}
    if processor.resample == Image.Resampling.BILINEAR:
        config["interpolation"] = "bilinear"
    size = dict(processor.size)
    if size.get("height"):
        config |= {"crop_mode": "squash", "crop_pct": _crop_ratio(size["height"], height)}
    return config


def _input_shape(processor: Any) -> tuple[int, ...]:
    channels, height, width = data_config_of(processor)["input_size"]
    return 1 if reads_grey(processor) else channels, height, width


def _own_input(model: nn.Module, given: tuple[int, int, int]) -> tuple[int, tuple[int, ...]]:
    """The model's channels and size. What it leaves open stays as `given`."""
    timm_model = timm_model_in(model)
    if timm_model is not None:
        own = timm.models.get_model_input_config(timm_model)
        channels, *size = own["input_size"]
        return channels, tuple(size) if own["fixed_input_size"] else given[1:]
    if not isinstance(model, transformers.PreTrainedModel):
        return given[0], given[1:]
    settings = model.config.to_dict()
    settings = settings.get("vision_config") or settings
    channels = settings.get("num_channels", given[0])
    size = tuple(np.broadcast_to(settings.get("image_size") or given[1:], 2).tolist())
    if size == given[1:] or takes_shape(model, (channels, *given[1:])):
        return channels, given[1:]
    return channels, size


def _with_channels(processor: Any, channels: int) -> Any:
    """Where the number changes, every channel gets the average mean and deviation."""
    config = data_config_of(processor)
    mean = float(np.mean(config["mean"]))
    std = float(np.mean(config["std"]))
    if is_timm_processor(processor):
        input_size = (channels, *config["input_size"][1:])
        return _timm_processor(processor, input_size=input_size, mean=(mean,) * channels, std=(std,) * channels)
    processor = copy.deepcopy(processor)
    forget_grey_input(processor)
    if channels == 1:
        setattr(processor, GREY_INPUT, True)
        processor.image_mean = (mean,) * 3
        processor.image_std = (std,) * 3
    return processor


def _timm_processor(processor: Any, **changes: Any) -> Any:
    return with_settings(transformers.TimmWrapperImageProcessor(processor.data_config | changes), processor)


def _squashing(processor: Any, picture: Sequence[int], frame: Sequence[int]) -> Any:
    """Resizes the whole image to `picture`, in the middle of `frame`. Nearest neighbours would skip pixels."""
    if is_timm_processor(processor):
        interpolation = processor.data_config["interpolation"]
        return _timm_processor(
            processor,
            input_size=(processor.data_config["input_size"][0], *frame),
            crop_mode="squash",
            crop_pct=max(map(_crop_ratio, picture, frame)),
            interpolation="bicubic" if interpolation == "nearest" else interpolation,
        )
    size = {"height": picture[0], "width": picture[1]}
    if hasattr(processor, "crop_pct"):  # ConvNeXt's always crops
        config = data_config_of(processor)
        options = {"image_mean": config["mean"], "image_std": config["std"], "resample": processor.resample}
        processor = with_settings(transformers.ViTImageProcessor(size=size, **options), processor)
    processor = copy.deepcopy(processor)
    size_type = type(processor.size)
    processor.size = size_type(**size)
    processor.do_resize = True
    processor.do_center_crop = tuple(picture) != tuple(frame)
    if processor.do_center_crop:  # a crop that is larger than the image pads it
        processor.crop_size = size_type(height=frame[0], width=frame[1])
    if processor.resample == Image.Resampling.NEAREST:
        processor.resample = Image.Resampling.BICUBIC
    return processor


def _crop_ratio(picture: int, frame: int) -> float:
    """timm resizes to the frame over this ratio, rounded down, and pads what is missing."""
    return 1.0 if picture == frame else frame / (picture + 0.5)
