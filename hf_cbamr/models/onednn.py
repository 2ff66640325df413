"""Linear layers through oneDNN on AMD's recent CPUs, where torch's own choice, MKL, leaves AVX-512 unused."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Below these, converting the input costs more than the product gains.
_LEAST_ROWS, _LEAST_WEIGHTS = 64, 2**16


def cpu_capabilities() -> dict[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch do not tell


def fast_linear_layers(device: torch.device) -> AbstractContextManager:
    """They stay in float32. Not for activation checkpointing, whose second pass would run outside this context."""
    return _ThroughOneDNN() if device.type == "cpu" and _is_faster() else nullcontext()


@cache
def _is_faster() -> bool:
    capabilities = cpu_capabilities()
    is_amd = capabilities.get("sse4a")
    return bool(is_amd and capabilities.get("avx512_f") and torch.backends.mkldnn.is_available())


class _ThroughOneDNN(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is functional.linear and not kwargs and _suits(*args):
            return func(args[0].to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **kwargs or {})


def _suits(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled:
        return False
    is_plain = all(
        type(one) in (Tensor, nn.Parameter) and one.dtype == torch.float32 and one.is_cpu and not one.is_nested
        for one in (inputs, weight, weight if bias is None else bias)
    )
    return is_plain and weight.numel() >= _LEAST_WEIGHTS and inputs.shape[:-1].numel() >= _LEAST_ROWS
