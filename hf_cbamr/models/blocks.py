"""Find the blocks that a backbone repeats, and drop the last of them."""

from typing import Any

import numpy as np
import timm
from torch import nn

# Their config's number of layers says all about their depth.
_CAN_BE_CUT = ("dinov2", "vit", "bert", "distilbert", "roberta", "xlm-roberta", "mpnet")
_STACKS = (nn.ModuleList, nn.Sequential)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """In order: a transformer's layers, or a convolutional network's residual blocks rather than its stages."""
    stacked = {child for stack in model.modules() if isinstance(stack, _STACKS) for child in stack}
    units = {one for one in stacked if not isinstance(one, _STACKS) and sum(w.ndim > 1 for w in one.parameters()) > 1}
    return [
        module for module in model.modules() if module in units and units.intersection(module.modules()) == {module}
    ]


def stack_of(model: nn.Module, blocks: list[nn.Module]) -> Any:
    """The container that holds just these blocks, if there is one."""
    return next((stack for stack in model.modules() if isinstance(stack, _STACKS) and list(stack) == blocks), None)


def is_convolutional(model: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv2d) for block in find_blocks(model) for part in block.modules())


def keep_first_blocks(model: Any, depth: int) -> None:
    """The model stays a plain one of its kind, with fewer blocks."""
    config = model.config
    blocks = find_blocks(model)
    if depth >= len(blocks):
        return
    if isinstance(getattr(model, "timm_model", None), timm.models.ConvNeXt):
        whole = model.timm_model
        ends = np.cumsum([0, *(len(stage.blocks) for stage in whole.stages)]).clip(max=depth)
        config.model_args = (config.model_args or {}) | {"depths": np.diff(ends).tolist()}
        model.timm_model = timm.create_model(config.architecture, num_classes=whole.num_classes, **config.model_args)
        model.timm_model.load_state_dict(whole.state_dict(), strict=False)
        model.timm_model.pretrained_cfg = whole.pretrained_cfg
    elif config.model_type in _CAN_BE_CUT:
        del stack_of(model, blocks)[depth:]
        config.num_hidden_layers = depth
        if hasattr(config, "stage_names"):  # which loading checks against the depth
            config.stage_names = config.stage_names[: depth + 1]
            config.out_features = config.stage_names[-1:]
    else:
        raise ValueError(
            f"--depth cuts timm's ConvNeXt and {', '.join(_CAN_BE_CUT)} models. Leave it out for this one."
        )
