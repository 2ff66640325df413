"""Compute a small image's last convolutions as matrix products, on the x86 CPUs where torch's own way is slow."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .devices import cpu_capabilities

# Beyond these, the route costs more than it gains.
_LEAST_WEIGHTS = 2**16
_LEAST_IMAGES = 16
_MOST_IMAGE_PIXELS = 128**2
_MOST_OUTPUT_PIXELS = 4**2


def fast_routes(model: nn.Module, batch: Mapping[str, Any]) -> AbstractContextManager:
    """For a model's pass over `batch`. Not with activation checkpointing, whose second pass would run outside it."""
    capabilities = cpu_capabilities()
    inputs = next(iter(batch.values()), None)
    is_amd_with_avx512 = capabilities.get("avx512_f") and capabilities.get("sse4a")  # where it has not been measured
    if not (isinstance(inputs, Tensor) and inputs.is_cpu and capabilities.get("avx2")) or is_amd_with_avx512:
        return nullcontext()
    has_small_maps = inputs.ndim == 4 and inputs.shape[2:].numel() <= _MOST_IMAGE_PIXELS
    # Rerouting slows every other operation a little, so a ReXNet or a transformer would lose by it.
    if has_small_maps and len(inputs) >= _LEAST_IMAGES and any(map(_is_wide_convolution, model.modules())):
        return _Rerouting()
    return nullcontext()


def _is_wide_convolution(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.groups == 1 and layer.kernel_size == (3, 3) and layer.weight.numel() >= _LEAST_WEIGHTS


class _Rerouting(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        may_reroute = func is torch.conv2d and not kwargs and _is_large_and_plain(*args[:3])
        outputs = _convolution_as_product(*args) if may_reroute else None
        return func(*args, **kwargs or {}) if outputs is None else outputs


def _is_large_and_plain(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not has_onednn:
        return False
    is_plain = all(
        type(one) in (Tensor, nn.Parameter) and one.dtype == torch.float32 and one.is_cpu and not one.is_nested
        for one in (inputs, weight, weight if bias is None else bias)
    )
    return is_plain and weight.numel() >= _LEAST_WEIGHTS


def _convolution_as_product(maps: Tensor, weight: Tensor, bias: Tensor | None = None, *layout: Any) -> Tensor | None:
    """oneDNN repacks the weights on every call, which on a small image's last maps takes longer than the arithmetic.

    Channels-last weights already are a matrix for each tap of the kernel.
    """
    is_matrix = maps.ndim == 4 and weight.is_contiguous(memory_format=torch.channels_last)
    match layout:  # as nn.Conv2d passes it
        case [(int(), int()) as stride, (int(), int()) as padding, (1, 1), 1] if is_matrix:
            return _multiply_taps(maps, weight, bias, stride, padding)
    return None


def _multiply_taps(maps: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor | None:
    """Each tap multiplies only the pixels that it meets: on a map of 2 x 2, more than half would be padding."""
    sizes = [(maps.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) // stride[i] + 1 for i in range(2)]
    if min(sizes) < 1 or sizes[0] * sizes[1] > _MOST_OUTPUT_PIXELS:
        return None
    down, across = (
        [_reach(tap - padding[i], stride[i], maps.shape[2 + i], sizes[i]) for tap in range(weight.shape[2 + i])]
        for i in range(2)
    )
    pixels = maps.permute(2, 3, 0, 1).contiguous()
    taps = weight.permute(0, 2, 3, 1).flatten(1, 2).unbind(1)
    outputs = maps.new_zeros(()) if bias is None else bias
    for tap, ((rows, row_margins), (columns, column_margins)) in zip(taps, product(down, across), strict=True):
        products = functional.linear(pixels[rows, columns].contiguous(), tap)
        outputs = outputs + functional.pad(products, (0, 0, 0, 0, *column_margins, *row_margins))
    return outputs.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _reach(offset: int, stride: int, inputs: int, outputs: int) -> tuple[slice, tuple[int, int]]:
    """Along one axis: the inputs that a tap meets, and how many outputs at each end have it on the padding."""
    met = [place for place in range(outputs) if 0 <= offset + place * stride < inputs]
    if not met:
        return slice(0), (outputs, 0)
    return slice(offset + met[0] * stride, offset + met[-1] * stride + 1, stride), (met[0], outputs - 1 - met[-1])
