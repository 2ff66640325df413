"""One forward pass in float32."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients; each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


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
    with (
        evaluating(model) if any(module.training for module in model.modules()) else nullcontext(),
        torch.inference_mode(),
        torch.autocast(device.type, enabled=False),
        _without_tf32() if device.type == "cuda" else nullcontext(),
    ):
        return model(**inputs).logits.cpu()


def _place(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, memory_format=torch.channels_last if tensor.ndim == 4 else torch.preserve_format)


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
