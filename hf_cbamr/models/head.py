"""Reach the embedding and the linear head of an unmodified classifier."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .plain import is_timm_model


def call_model(model: nn.Module, inputs: Mapping[str, Tensor], positional: bool) -> Tensor:
    """The logits. timm models take their one input by position, transformers models theirs by name."""
    output = model(*inputs.values()) if positional else model(**inputs)
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple):
        output = output[0]
    if not isinstance(output, Tensor):
        raise ValueError(
            f"{type(model).__name__} returns no logits. Use a classifier, such as AutoModelForImageClassification, "
            "AutoModelForSequenceClassification or timm.create_model(..., num_classes=...)."
        )
    return output


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients; each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


class HeadTap:
    """Runs a classifier for its float32 logits and the embeddings that its head saw.

    The head is the `nn.Linear` whose output is the logits, found by running `example` through the model.
    """

    def __init__(self, model: nn.Module, example: Mapping[str, Tensor]) -> None:
        self.positional = len(example) == 1 and (is_timm_model(model) or not hasattr(model, "config"))
        self.head = self._find_head(model, example)
        self._embeddings: Tensor | None = None

    def _find_head(self, model: nn.Module, example: Mapping[str, Tensor]) -> nn.Linear:
        outputs: list[tuple[nn.Linear, Tensor]] = []

        def record(layer: Any, inputs: tuple, output: Tensor) -> None:
            if output.ndim == 2:
                outputs.append((layer, output.clone()))

        hooks = [layer.register_forward_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
        try:
            with evaluating(model):
                logits = call_model(model, example, self.positional).float()
        finally:
            for hook in hooks:
                hook.remove()
        for layer, output in reversed(outputs):
            if output.shape == logits.shape and torch.allclose(output.float(), logits, 0, 0, equal_nan=True):
                return layer
        raise ValueError(
            f"The logits of {type(model).__name__} are not the output of one nn.Linear on an embedding per row, so "
            "its head cannot score cached embeddings. Convolutional heads, distilled models with two heads and "
            "decoders that score every token are like this. Choose a model with a plain linear head."
        )

    def _record(self, head: Any, inputs: tuple, output: Tensor) -> None:
        self._embeddings = inputs[0]

    def __call__(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """`model` may be the classifier wrapped for several processes, mixed precision or compilation."""
        with self.head.register_forward_hook(self._record):
            logits = call_model(model, inputs, self.positional)
        embeddings, self._embeddings = self._embeddings, None
        if embeddings is None:
            raise ValueError("The model did not call its head. Was the head replaced after the trainer was made?")
        # Under mixed precision the model's own logits are rounded, which ties distinct scores. They stay in the
        # graph, with no weight, because DistributedDataParallel expects a gradient through the model's output.
        with torch.autocast(embeddings.device.type, enabled=False):
            bias = None if self.head.bias is None else self.head.bias.float()
            exact = functional.linear(embeddings.float(), self.head.weight.float(), bias)
        return exact + 0 * logits.float().nan_to_num(0, 0, 0), embeddings.detach().float()
