"""One way to run and to export a classifier, whether it comes from timm, transformers or plain torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from .forward import evaluating
from .lora import base_of, merged_copy
from .plain import is_timm_model, lay_out, name_outputs, wrap_timm
from .preprocessing import data_config_of, with_settings

_LAST_LAYERS = 8


class ModelAdapter:
    """`head` is the `nn.Linear` whose output is the logits, found by running `example`; None if there is none."""

    def __init__(self, model: nn.Module, example: Mapping[str, Tensor]) -> None:
        self.model = model
        # timm models take their one input by position, transformers models theirs by name.
        self._positional = len(example) == 1 and (is_timm_model(base_of(model)) or not hasattr(model, "config"))
        self._seen: tuple[Tensor, Tensor] | None = None
        outputs: list[tuple[nn.Linear, Tensor]] = []

        def record(layer: Any, inputs: tuple, output: Tensor) -> None:
            if output.ndim in (2, 3):
                outputs[:] = [*outputs[-_LAST_LAYERS:], (layer, output.to(torch.float32, copy=True))]

        hooks = [layer.register_forward_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
        try:
            with evaluating(model):
                logits = self.logits(model, example)
        finally:
            for hook in hooks:
                hook.remove()
        self.num_outputs = logits.shape[-1]
        fitting = ((layer, out) for layer, out in outputs[::-1] if out.shape[:: out.ndim - 1] == logits.shape)
        heads = (layer for layer, out in fitting if _of_rows(out, out, logits).allclose(logits, 0, 0, True))
        self.head = next(heads, None)

    def require_head(self, purpose: str) -> nn.Linear:
        if self.head is None:
            raise ValueError(
                f"The logits of {type(self.model).__name__} are not the output of one nn.Linear on an embedding per "
                f"row, which {purpose} needs. Convolutional heads and distilled models with two heads are like this. "
                "Choose a model with a plain linear head, or train all of it with another loss, such as fh."
            )
        return self.head

    def logits(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
        """`model` may be the classifier wrapped for several processes, mixed precision or compilation."""
        output = model(*inputs.values()) if self._positional else model(**inputs)
        if isinstance(output, Mapping):
            output = output.get("logits")
        elif isinstance(output, tuple):
            output = output[0]
        if not isinstance(output, Tensor):
            raise ValueError(
                f"{type(model).__name__} returns no logits. Use a classifier, such as AutoModelForImageClassification, "
                "AutoModelForSequenceClassification or timm.create_model(..., num_classes=...)."
            )
        return output.float()

    def _record(self, head: Any, inputs: tuple, output: Tensor) -> None:
        self._seen = inputs[0], output

    def __call__(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Any]:
        """Float32 logits, and the embeddings that the head saw, or None without a head."""
        if self.head is None:
            return self.logits(model, inputs), None
        with self.head.register_forward_hook(self._record):
            logits = self.logits(model, inputs)
        seen, self._seen = self._seen, None
        if seen is None:
            raise ValueError("The model did not call its head. Was the head replaced after the trainer was made?")
        embeddings = _of_rows(*seen, logits)
        # Under mixed precision the model's own logits are rounded, which ties distinct scores. They stay in the
        # graph, with no weight, because DistributedDataParallel expects a gradient through the model's output.
        with torch.autocast(embeddings.device.type, enabled=False):
            bias = None if self.head.bias is None else self.head.bias.float()
            exact = functional.linear(embeddings.float(), self.head.weight.float(), bias)
        return exact + 0 * logits.nan_to_num(0, 0, 0), embeddings.detach().float()

    def export(self, processor: Any, output_names: Sequence[str]) -> tuple[PreTrainedModel, Any]:
        """A copy of the classifier that saves as a plain checkpoint, and its processor."""
        model = merged_copy(self.model)
        if processor is None or not (isinstance(model, PreTrainedModel) or is_timm_model(model)):
            raise ValueError(
                f"A ranker needs a timm or transformers model with known preprocessing, but this is a "
                f"{type(self.model).__name__} with {processor}. Pass its processor to the trainer as processing_class."
            )
        if isinstance(model, PreTrainedModel) and model.config.model_type != "timm_wrapper":
            name_outputs(model.config, output_names)
            return model, processor
        lay_out(model.cpu(), torch.contiguous_format)
        wrapper, own = wrap_timm(
            getattr(model, "timm_model", model), output_names, data_config=data_config_of(processor)
        )
        return wrapper, with_settings(own, processor)


def _of_rows(values: Tensor, outputs: Tensor, logits: Tensor) -> Tensor:
    """A decoder's head scores every token. Take `values` at the one whose outputs became the row's logits."""
    if values.ndim == 2:
        return values
    tokens = (outputs.float() - logits[:, None]).abs().sum(-1).argmin(1)
    return values[torch.arange(len(values), device=values.device), tokens]
