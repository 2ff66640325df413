"""Let batches of one row form pairs with each other, across one step of gradient accumulation."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Scored(NamedTuple):
    """What a loss reads of a batch."""

    logits: Tensor
    embeddings: Tensor | None
    labels: Tensor
    groups: Tensor | None
    teacher_scores: Tensor | None


class JointStep:
    """Gives the gradient of one loss over all of `batches`, with the activations of only one in memory.

    A first pass without a graph scores every row, and finds the loss's gradient by the logits. Each row's own pass then
    sends its part of that through the model.
    """

    def __init__(self, batches: list[Mapping[str, Tensor]]) -> None:
        self._batches = batches
        self._loss: Tensor | None = None
        self._gradients: deque[Tensor] = deque()

    def look_ahead(self, model: nn.Module, score: Callable[..., Scored], objective: Callable[[Scored], Tensor]) -> None:
        """The first pass, if it is still to come. It leaves dropout and batch statistics as the second needs them."""
        if self._loss is not None:
            return
        model.train()
        device = next(model.parameters()).device
        devices = [] if device.type == "cpu" else [device]
        buffers = [buffer.clone() for buffer in model.buffers()]
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            parts = [score(model, batch) for batch in self._batches]
            for buffer, before in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(before)
        joined = Scored(*map(_concatenated, zip(*parts, strict=True)))
        loss = objective(joined._replace(logits=joined.logits.requires_grad_()))
        [gradient] = torch.autograd.grad(loss, joined.logits)
        self._loss = loss.detach()
        self._gradients.extend(gradient.split([len(part.logits) for part in parts]))

    def next_loss(self, logits: Tensor) -> Tensor:
        """It has the joint loss's value, and the next batch's gradient. `Trainer` divides both by their number."""
        assert self._loss is not None
        pull = len(self._batches) * (logits * self._gradients.popleft()).sum()
        return self._loss + pull - pull.detach()


def _concatenated(column: tuple) -> Any:
    return None if column[0] is None else torch.cat(column)
