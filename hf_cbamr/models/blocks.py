"""Find the blocks that a backbone repeats, and drop the last of them."""

from typing import Any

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


def can_be_cut(model: Any) -> bool:
    return model.config.model_type in _CAN_BE_CUT


def keep_first_blocks(model: Any, depth: int) -> None:
    """The model stays a plain one of its kind, with fewer layers."""
    if depth < len(blocks := find_blocks(model)):
        del stack_of(model, blocks)[depth:]
        config = model.config
        config.num_hidden_layers = depth
        if hasattr(config, "stage_names"):  # which loading checks against the depth
            config.stage_names = config.stage_names[: depth + 1]
            config.out_features = config.stage_names[-1:]
