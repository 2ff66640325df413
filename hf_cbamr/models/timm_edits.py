"""A timm model is saved as its architecture's name and arguments, which do not hold what a user has edited by hand."""

import re
from typing import Any

import timm
import torch
from torch import Tensor, nn

from .devices import without_tf32
from .forward import evaluating
from .preprocessing import data_config_of

_PROBE_IMAGES = 2
_TOLERANCE = 1e-3  # of the largest output
_ROUNDING_STEPS = 8
BATCH_COUNTER = "num_batches_tracked"  # which frozen batch normalisation lacks, and evaluation does not read


def rebuilt(model: Any, processor: Any) -> Any:
    """A copy on the CPU, as timm will build it at loading. It is a ValueError if that would score differently.

    A new head, dropout around it and frozen batch normalisation are carried over. The two are compared at the size of
    `processor`, or without one at the model's own.
    """
    weight = next(model.parameters())
    try:
        channels, *size = timm.models.get_model_input_config(model)["input_size"]
        if processor is not None:
            _, *size = data_config_of(processor)["input_size"]
        shape = (_PROBE_IMAGES, channels, *size)
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(weight)
        outputs = _outputs_of(model, images)
        copy = _build_like(model, outputs.shape[1])
    except Exception as error:  # an edited model can fail in any way, and must still train
        raise _refusal(f"running it and building it anew gave {error!r}") from error
    _copy_weights(model, copy.to(weight.device, weight.dtype))

    copy_outputs = _outputs_of(copy, images)
    if copy_outputs.shape != outputs.shape:
        raise _refusal("its outputs have another shape")
    tolerance = max(_TOLERANCE, _ROUNDING_STEPS * torch.finfo(weight.dtype).eps)
    gap = (copy_outputs - outputs).abs().max()
    if gap > tolerance * outputs.abs().max():
        raise _refusal(f"a layer was replaced or changed, so that its outputs differ by {gap:.3g}")
    return copy.cpu()


def shares_weight_names(model: nn.Module, copy: nn.Module) -> bool:
    """Whether a file of the model's own weights loads into its rebuilt `copy`."""
    missing = copy.state_dict().keys() - model.state_dict().keys()
    return all(name.endswith(BATCH_COUNTER) for name in missing)


def _outputs_of(model: Any, images: Tensor) -> Tensor:
    forward = getattr(model, "_original_forward", model.forward)  # without Accelerate's mixed precision
    with evaluating(model), without_tf32(images.device):
        return forward(images).float()


def _build_like(model: Any, num_outputs: int) -> Any:
    """timm's count of classes stays as it was when the user assigns a new head. A model without a head has none."""
    is_headless = num_outputs != model.num_classes and num_outputs == model.head_hidden_size
    arguments = timm.models.get_model_args(model) | {"num_classes": 0 if is_headless else num_outputs}
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(model.pretrained_cfg["architecture"], pretrained_cfg=model.pretrained_cfg, **arguments)


def _copy_weights(model: nn.Module, copy: nn.Module) -> None:
    own = model.state_dict()
    weights = copy.state_dict()
    for name, wanted in weights.items():
        source = name if name in own else _name_in_sequence(name, own)
        if source is None and name.endswith(BATCH_COUNTER):
            continue
        if source is None or own[source].shape != wanted.shape:
            raise _refusal(f"its layer {name.rpartition('.')[0]} was replaced")
        weights[name] = own[source]
    copy.load_state_dict(weights)


def _name_in_sequence(name: str, own: dict[str, Tensor]) -> str | None:
    """In `nn.Sequential(nn.Dropout(), nn.Linear(...))`, fc.weight has become fc.1.weight."""
    layer, _, part = name.rpartition(".")
    matches = [other for other in own if re.fullmatch(rf"{re.escape(layer)}\.\d+\.{part}", other)]
    return matches[0] if len(matches) == 1 else None


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"timm would not build this model again from a checkpoint: {cause}. Make the change through the arguments of "
        "timm.create_model, or keep the model yourself and set thresholds on its scores with hf_cbamr.calibrate."
    )
