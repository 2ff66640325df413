"""Find the pixels at an image's edge that a model never reads, because its patches or strides stop short of them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .forward import evaluating

_WINDOWED_LAYERS = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)
# Half of the coarsest stride in use, so a size that fits lies within it.
_FURTHEST_CHANGE = 32
# How models refuse an input of another size. timm asserts.
_SIZE_ERRORS = (AssertionError, RuntimeError, ValueError, TypeError, IndexError)


class _Leftover(Exception):
    """A layer cut its input into tiles, and these rows or columns were left."""

    def __init__(self, count: int, length: int) -> None:
        self.count = count
        self.length = length


def takes_shape(model: nn.Module, shape: Sequence[int]) -> bool:
    """Whether the model runs on an image of this (channels, height, width)."""
    try:
        _run(model, torch.zeros(1, *shape))
    except _SIZE_ERRORS:
        return False
    return True


def nearest_whole_shape(model: nn.Module, shape: Sequence[int]) -> tuple[int, int, int] | None:
    """The nearest (channels, height, width) of which the model reads every pixel, if it takes such a one."""
    channels, height, width = shape
    whole_height = _nearest_whole_length(model, shape, axis=1)
    whole_width = whole_height if height == width else _nearest_whole_length(model, shape, axis=2)
    if whole_height is None or whole_width is None:
        return None
    return channels, whole_height, whole_width


def beyond_last_patch(model: nn.Module, shape: Sequence[int]) -> tuple[int, int]:
    """How many of an image's last rows, and of its last columns, lie in no patch."""
    counts = []
    for axis in (1, 2):
        try:
            _run_on_whole_tiles(model, torch.zeros(1, *shape), axis)
            counts.append(0)
        except _Leftover as leftover:
            counts.append(leftover.count if leftover.length == shape[axis] else 0)
        except _SIZE_ERRORS:
            counts.append(0)
    return counts[0], counts[1]


def _nearest_whole_length(model: nn.Module, shape: Sequence[int], axis: int) -> int | None:
    """Tried on squares, since the model may refuse the length of the other side."""
    wanted = shape[axis]
    lengths = range(max(1, wanted - _FURTHEST_CHANGE), wanted + _FURTHEST_CHANGE + 1)
    for length in sorted(lengths, key=lambda length: (abs(length - wanted), -length)):
        if _reads_to_the_end(model, (shape[0], length, length), axis):
            return length
    return None


def _reads_to_the_end(model: nn.Module, shape: Sequence[int], axis: int) -> bool:
    """A NaN reaches the output by any path, whatever the weights, unless the model replaces every NaN."""

    def passes_nan_at(line: int) -> bool:
        image = torch.zeros(1, *shape)
        image[0].select(axis, line).fill_(torch.nan)
        return bool(_run_on_whole_tiles(model, image, axis).isnan().any())

    try:
        return passes_nan_at(-1) or not passes_nan_at(0)
    except (_Leftover, *_SIZE_ERRORS):
        return False


def _run_on_whole_tiles(model: nn.Module, images: Tensor, axis: int) -> Tensor:
    """Raises `_Leftover` at the first layer that drops a part of its input. A leak from beside it is too weak."""

    def check_tiles(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        kernel = _along(layer.kernel_size, axis)
        if kernel == 1 or kernel != _along(layer.stride, axis) or _along(layer.padding, axis) != 0:
            return
        length = inputs[0].shape[axis - 3]
        count = length - kernel * output.shape[axis - 3]
        if count > 0:
            raise _Leftover(count, length)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _WINDOWED_LAYERS):
                hooks.enter_context(layer.register_forward_hook(check_tiles))
        return _run(model, images)


def _along(setting: Any, axis: int) -> Any:
    return setting[axis - 1] if isinstance(setting, tuple | list) else setting


def _run(model: nn.Module, images: Tensor) -> Tensor:
    weight = next(weight for weight in model.parameters() if weight.is_floating_point())
    with evaluating(model), torch.random.fork_rng(devices=[]):
        output = model(images.to(weight))
    if isinstance(output, Tensor):
        return output
    return output["logits"] if isinstance(output, dict) and "logits" in output else output[0]
