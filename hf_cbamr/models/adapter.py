"""One way to run and to export a classifier, whether it comes from timm, transformers or plain torch."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from .forward import evaluating
from .image_processors import timm_data_config
from .lora import base_of, is_adapted_linear, merged_copy
from .plain import is_timm_model, name_outputs, timm_model_in, wrap_timm
from .preprocessing import with_settings
from .timm_edits import rebuilt

_LAST_LAYERS = 9
_ROUNDING_STEPS = 4


class LinearView(nn.Module):
    """A 1 x 1 convolution on pooled features, or the mean of a distilled model's two heads, as one linear layer."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self._layers = tuple(layers)  # so that the model's weights do not become this module's
        self.in_features = self.weight.shape[1]

    @property
    def weight(self) -> Tensor:
        return torch.cat([layer.weight.flatten(1) for layer in self._layers], dim=1) / len(self._layers)

    @property
    def bias(self) -> Tensor | None:
        biases = [layer.bias for layer in self._layers if layer.bias is not None]
        return torch.stack(biases).sum(0) / len(self._layers) if biases else None


class ModelAdapter:
    """`head` is the linear map whose output is the logits, found by running `example`; None if there is none."""

    def __init__(self, model: nn.Module, example: Mapping[str, Tensor]) -> None:
        self.model = model
        # timm models take their one input by position, transformers models theirs by name.
        self._positional = len(example) == 1 and (is_timm_model(base_of(model)) or not hasattr(model, "config"))
        calls: deque[tuple[nn.Module, Tensor]] = deque(maxlen=_LAST_LAYERS)

        def record(layer: nn.Module, inputs: tuple, output: Tensor) -> None:
            output = _flattened(output)
            if output.ndim in (2, 3) and _acts_linearly(layer, inputs[0], output):
                calls.append((layer, output.to(torch.float32, copy=True)))

        with _hooked(_linear_layers(model), record), evaluating(model):
            logits = self.logits(model, example)
        self.num_outputs = logits.shape[-1]
        self.head_layers = _layers_that_give(logits, calls)
        self.head: Any = None
        if len(self.head_layers) == 1 and not isinstance(self.head_layers[0], nn.Conv2d):
            self.head = self.head_layers[0]
        elif self.head_layers:
            self.head = LinearView(self.head_layers)

    def require_head(self, purpose: str) -> Any:
        """The head, with a `weight`, a `bias` and `in_features` to read."""
        if self.head is None:
            raise ValueError(
                f"The logits of {type(self.model).__name__} are not a linear function of an embedding per row, which "
                f"{purpose} needs. Choose a model with a linear head, or train all of it with another loss, such as fh."
            )
        return self.head

    def require_linear_layer(self, purpose: str) -> nn.Linear:
        """The head, as a layer that can be called and changed."""
        if not isinstance(self.head, nn.Linear):
            raise ValueError(
                f"The logits of {type(self.model).__name__} are not the output of one nn.Linear on an embedding per "
                f"row, which {purpose} needs. Convolutional heads and distilled models with two heads are like this. "
                "Choose a model with a plain linear head."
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

    def __call__(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Any]:
        """Float32 logits, and the embeddings that the head saw, or None without a head."""
        if self.head is None:
            return self.logits(model, inputs), None
        seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def record(layer: nn.Module, inputs: tuple, output: Tensor) -> None:
            seen[layer] = _flattened(inputs[0]), output

        with _hooked(self.head_layers, record):
            logits = self.logits(model, inputs)
        if len(seen) < len(self.head_layers):
            raise ValueError("The model did not call its head. Was the head replaced after the trainer was made?")
        embeddings = torch.cat([_of_rows(*seen[layer], logits) for layer in self.head_layers], dim=1)
        embeddings = embeddings.detach().float()
        _, head_outputs = seen[self.head_layers[0]]
        is_rounded = head_outputs.dtype in (torch.float16, torch.bfloat16)
        if is_rounded and not is_adapted_linear(self.head):  # whose `weight` leaves out the adapter
            logits = self._unrounded(logits, embeddings, head_outputs.dtype)
        return logits, embeddings

    def _unrounded(self, logits: Tensor, embeddings: Tensor, dtype: torch.dtype) -> Tensor:
        """Half precision ties distinct scores, so the head's product is taken again in float32.

        The gradient stays the model's own. So do logits that more than rounding has changed, such as a temperature.
        """
        with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
            weight = self.head.weight.float()
            bias = weight.new_zeros(len(weight)) if self.head.bias is None else self.head.bias.float()
            exact = functional.linear(embeddings, weight, bias)
            size_of_terms = functional.linear(embeddings.abs(), weight.abs(), bias.abs())
            is_rounding = (exact - logits).abs() <= _ROUNDING_STEPS * torch.finfo(dtype).eps * size_of_terms
        return torch.where(is_rounding, exact + (logits - logits.detach()), logits)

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
        timm_model = rebuilt(timm_model_in(model), processor)
        wrapper, own = wrap_timm(timm_model, output_names, data_config=timm_data_config(processor))
        return wrapper, with_settings(own, processor)


@contextmanager
def _hooked(layers: Sequence[nn.Module], hook: Callable) -> Iterator[None]:
    with ExitStack() as handles:
        for layer in layers:
            handles.enter_context(layer.register_forward_hook(hook))
        yield


def _linear_layers(model: nn.Module) -> list[nn.Module]:
    """An adapter stands for the layer inside it and for its own factors."""
    if is_adapted_linear(model) or isinstance(model, nn.Linear):
        return [model]
    if type(model) is nn.Conv2d and model.kernel_size == (1, 1) and model.groups == 1:
        return [model]
    parts = dict(model.named_children())
    if isinstance(parts.get("base_layer"), nn.Conv2d):
        return []
    return list(dict.fromkeys(layer for part in parts.values() for layer in _linear_layers(part)))


def _acts_linearly(layer: nn.Module, inputs: Tensor, outputs: Tensor) -> bool:
    """A subclass of `nn.Linear` may compute something else, as a cosine head does."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    if layer.weight.shape != (layer.out_features, inputs.shape[-1]) or not layer.weight.is_floating_point():
        return False  # quantised
    expected = functional.linear(inputs.to(layer.weight.dtype), layer.weight, layer.bias)
    return expected.shape == outputs.shape and torch.allclose(expected.float(), outputs.float(), rtol=0.01, atol=1e-4)


def _layers_that_give(logits: Tensor, calls: Sequence[tuple[nn.Module, Tensor]]) -> list[nn.Module]:
    """The last layer whose output is the logits, or the last two if the mean of their outputs is."""
    fitting = [(layer, out) for layer, out in calls if (len(out), out.shape[-1]) == logits.shape]
    if len(fitting) >= 2:
        (first, first_out), (second, second_out) = fitting[-2:]
        are_plain = isinstance(first, nn.Linear) and isinstance(second, nn.Linear) and first is not second
        if are_plain and first_out.ndim == second_out.ndim == 2 and logits.allclose((first_out + second_out) / 2):
            return [first, second]
    for layer, out in reversed(fitting):
        if _of_rows(out, out, logits).allclose(logits, rtol=0, atol=0, equal_nan=True):
            return [layer]
    return []


def _flattened(values: Tensor) -> Tensor:
    """Maps of one pixel as rows."""
    return values.flatten(1) if values.shape[2:] == (1, 1) else values


def _of_rows(values: Tensor, outputs: Tensor, logits: Tensor) -> Tensor:
    """A decoder's head scores every token. Take `values` at the one whose outputs became the row's logits."""
    if values.ndim == 2:
        return values
    tokens = (outputs.float() - logits[:, None]).abs().sum(-1).argmin(1)
    return values[torch.arange(len(values), device=values.device), tokens]
