"""One forward pass in float32, as fast as it goes without touching or copying the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Up to this many output positions, a matrix product beats the CPU's convolution kernel.
_SMALL_MAP = 16


def choose_device(device: str | torch.device | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = torch.device(device or accelerator or "cpu")
    except RuntimeError:
        chosen = None
    available = ["cpu", *([accelerator.type] if accelerator else [])]
    if chosen is None or chosen.type not in available:
        raise ValueError(f"The device {device!r} is not available. This machine has {' and '.join(available)}.")
    return chosen


def compute_logits(model: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The model's outputs in evaluation mode, on the CPU."""
    device = model.device
    inputs = {name: _place(tensor, device) for name, tensor in batch.items()}
    kernels: AbstractContextManager[Any] = nullcontext()
    if device.type == "cuda":
        kernels = _without_tf32()
    elif device.type == "cpu" and "pixel_values" in inputs:
        kernels = _SmallMapConvolutions()
    with _evaluating(model), torch.inference_mode(), torch.autocast(device.type, enabled=False), kernels:
        return model(**inputs).logits.cpu()


def _place(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, memory_format=torch.channels_last if tensor.ndim == 4 else torch.preserve_format)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 to 10 bits, which would move scores across thresholds set on another device."""
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


class _SmallMapConvolutions(TorchFunctionMode):
    """Run the late convolutions of a network as matrix products.

    oneDNN repacks a convolution's weights on every call, which on a map of a few pixels costs more than the arithmetic.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.conv2d and len(args) == 7 and _suits_a_product(*args):
            return _convolve_as_product(*args[:5])
        return func(*args, **(kwargs or {}))


def _suits_a_product(
    maps: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    is_plain = groups == 1 and dilation == (1, 1) and isinstance(padding, tuple) and isinstance(stride, tuple)
    if not (is_plain and maps.ndim == 4 and len(padding) == len(stride) == 2):
        return False
    return maps.shape[2] * maps.shape[3] <= _SMALL_MAP * stride[0] * stride[1]


def _convolve_as_product(
    maps: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, stride: Any, padding: Any
) -> torch.Tensor:
    padded = functional.pad(maps.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    patches = padded.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    return functional.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
