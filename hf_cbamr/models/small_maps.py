"""A faster route for convolutions over tiny feature maps on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MOST_OUTPUT_PIXELS = 16
_FEWEST_CHANNELS = 128
# torch gives float32 products to Intel's MKL, which runs them at half of oneDNN's speed on AMD's processors.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def fast_convolutions(model: nn.Module, device: torch.device) -> AbstractContextManager:
    """A context for the forward pass of an uncompiled `model`; it does nothing where it would not help."""
    if device.type != "cpu" or not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return nullcontext()
    # Activation checkpointing repeats the forward pass outside this context, and needs the same operations.
    flags = ("grad_checkpointing", "gradient_checkpointing", "activation_checkpointing")
    if torch.is_grad_enabled() and any(vars(module).get(flag) for module in model.modules() for flag in flags):
        return nullcontext()
    return _SmallMapsAsProducts()


class _SmallMapsAsProducts(TorchFunctionMode):
    """While active, wide convolutions with few output pixels run as one matrix product, with the same result.

    oneDNN repacks the weights on every call. On the last maps of a small image that takes longer than the
    arithmetic, and the weights already are the matrix that the product needs.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: dict | None = None) -> Any:
        # nn.Conv2d passes all seven arguments by position.
        if func is torch.conv2d and len(args) == 7 and (output := _as_product(*args)) is not None:
            return output
        return func(*args, **(kwargs or {}))


def _as_product(
    maps: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor | None:
    plain = groups == 1 and dilation == (1, 1) and all(isinstance(p, tuple) and len(p) == 2 for p in (stride, padding))
    if not plain or maps.ndim != 4 or maps.shape[1] < _FEWEST_CHANNELS or weight.shape[2:] == (1, 1):
        return None
    height, width = ((maps.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) // stride[i] + 1 for i in range(2))
    if height * width > _MOST_OUTPUT_PIXELS:
        return None
    padded = functional.pad(maps.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    if not weight.is_contiguous(memory_format=torch.channels_last):
        # Order the patches like the weights: they are the smaller of the two to rearrange.
        patches = padded.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
        return _multiply(patches.flatten(3), weight.flatten(1), bias)
    down, across = (
        torch.arange(n)[:, None] * stride[i] + torch.arange(weight.shape[2 + i]) for i, n in enumerate((height, width))
    )
    taps = down[:, None, :, None] * padded.shape[2] + across[None, :, None, :]
    patches = padded.flatten(1, 2).index_select(1, taps.flatten()).view(len(maps), height, width, -1)
    return _multiply(patches, weight.permute(0, 2, 3, 1).flatten(1), bias)


def _multiply(patches: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if _PREFERS_ONEDNN and patches.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        pixels = functional.linear(patches.flatten(0, 2).to_mkldnn(), matrix, bias).to_dense()
        return pixels.unflatten(0, patches.shape[:3]).permute(0, 3, 1, 2)
    return functional.linear(patches, matrix, bias).permute(0, 3, 1, 2)
