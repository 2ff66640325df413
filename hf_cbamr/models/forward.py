"""One forward pass in float32."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .cpu_routes import fast_routes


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


@contextmanager
def scoring(model: Any, batch: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Evaluation mode and float32, with the batch on the model's device."""
    device = model.device
    placed = {name: _place(tensor, device) for name, tensor in batch.items()}
    with (
        evaluating(model) if any(module.training for module in model.modules()) else nullcontext(),
        torch.inference_mode(),
        torch.autocast(device.type, enabled=False),
        without_tf32(device),
        fast_routes(model, placed),
    ):
        yield placed


def compute_logits(model: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The model's outputs, on the CPU."""
    with scoring(model, batch) as inputs:
        return model(**inputs).logits.cpu()


def _place(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, memory_format=torch.channels_last if tensor.ndim == 4 else torch.preserve_format)


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """cuDNN rounds float32 to 10 bits by default, and some CPUs to 7 after `set_float32_matmul_precision("medium")`.

    That would move scores across thresholds that were set without it.
    """
    backends: Any = torch.backends
    if device.type == "cuda":
        children, others, exact = [backends.cudnn], [backends.cudnn.conv, backends.cuda.matmul], ["ieee"]
    else:
        children, others, exact = [backends.mkldnn.conv, backends.mkldnn.matmul], [], ["ieee", "none"]
    before = []
    try:
        for flags in (*children, *others):
            if (precision := flags.fp32_precision) not in exact:
                # A flag that is not set reads as its parent's, and writing that value back would set it for good.
                inherits = flags in children and precision == backends.fp32_precision
                before.append((flags, "none" if inherits else precision))
                flags.fp32_precision = "ieee"
        yield
    finally:
        for flags, precision in reversed(before):
            flags.fp32_precision = precision
