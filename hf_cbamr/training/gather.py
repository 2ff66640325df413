"""Gather a batch from all processes without losing its gradient."""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, accelerator: Accelerator) -> Tensor:
        ctx.index = accelerator.process_index
        ctx.count = accelerator.num_processes
        return accelerator.gather(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every process holds the same gradient, so their sum is a product. DistributedDataParallel then averages.
        return gradient.chunk(ctx.count)[ctx.index] * ctx.count, None


def gather_with_grad(accelerator: Accelerator, tensor: Tensor) -> Tensor:
    """The rows of all processes, in process order. Each process must go on to compute the same loss from them."""
    return tensor if accelerator.num_processes == 1 else _Gather.apply(tensor.contiguous(), accelerator)
