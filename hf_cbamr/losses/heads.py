"""A model's linear head, which peft may have wrapped."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def find_head(model: nn.Module, widths: tuple[int, ...]) -> Any:
    """The last linear layer with one of these numbers of outputs. timm's own classifier goes before any other."""
    layers = _linear_layers(model)
    for part in model.modules():
        if hasattr(part, "get_classifier"):
            classifier: Any = part.get_classifier()  # type: ignore[operator]
            if isinstance(classifier, nn.Module):  # a distilled model has a tuple of two
                layers += [classifier] if _is_pointwise(classifier) else _linear_layers(classifier)
    fitting = [layer for layer in layers if len(layer.weight) in widths]
    candidates = fitting or layers
    if not candidates or not _acts_linearly(candidates[-1]):
        raise ValueError("CBA-MR needs a model whose head is linear. FrankHallLoss takes any model.")
    return candidates[-1]


@torch.no_grad()
def _acts_linearly(layer: nn.Module) -> bool:
    """A subclass of `nn.Linear` may compute something else, as a cosine head does."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    probe = torch.linspace(-1, 2, layer.in_features).to(layer.weight)[None]
    was_training = layer.training
    outputs = layer.eval().forward(probe)
    layer.train(was_training)
    return torch.allclose(outputs, functional.linear(probe, layer.weight, layer.bias), rtol=0.01, atol=1e-4)


def weight_of(head: Any) -> Tensor:
    """The weight that the head applies, with that of any LoRA on it."""
    weight = head.weight.float().flatten(1)
    if _is_adapted(head) and not head.merged:
        for adapter in head.active_adapters:
            weight = weight + head.get_delta_weight(adapter)
    return weight


def _linear_layers(module: nn.Module) -> list[Any]:
    """Those that run: neither an adapter's own factors, nor the original of a layer that peft trains a copy of."""
    if isinstance(module, nn.Linear) or _is_adapted(module):
        return [module]
    parts = [part for name, part in module.named_children() if name != "original_module"]
    return [layer for part in parts for layer in _linear_layers(part)]


def _is_pointwise(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)


def _is_adapted(module: nn.Module) -> bool:
    return isinstance(dict(module.named_children()).get("base_layer"), nn.Linear)
