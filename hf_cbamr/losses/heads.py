"""A model's linear head, which peft may have wrapped."""

from typing import Any

from torch import Tensor, nn


def find_head(model: nn.Module, widths: tuple[int, ...]) -> Any:
    """The last linear layer with one of these numbers of outputs. timm's own classifier goes before any other."""
    layers = _linear_layers(model)
    for part in model.modules():
        if hasattr(part, "get_classifier"):
            classifier: Any = part.get_classifier()  # type: ignore[operator]
            if isinstance(classifier, nn.Module):  # a distilled model has a tuple of two
                layers += [classifier] if _is_pointwise(classifier) else _linear_layers(classifier)
    if not layers:
        raise ValueError("CBA-MR needs a model whose head is linear. FrankHallLoss takes any model.")
    fitting = [layer for layer in layers if len(layer.weight) in widths]
    return fitting[-1] if fitting else layers[-1]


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
