"""LoRA and its kin: adding them for training, and merging them into a plain model. peft is an extra."""

import copy
from typing import Any

from torch import nn


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def is_adapted_linear(layer: nn.Module) -> bool:
    """Whether `layer` is an `nn.Linear` inside an adapter."""
    return isinstance(dict(layer.named_children()).get("base_layer"), nn.Linear)


def base_of(model: Any) -> Any:
    """The classifier inside a `PeftModel`."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def add_adapters(model: nn.Module, peft_config: Any) -> nn.Module:
    """The classifier's new head trains beside the adapters."""
    import peft

    if has_adapters(model):
        raise ValueError("The model has adapters already. Leave out peft_config, or pass the base model.")
    if peft_config.task_type is None and not getattr(peft_config, "modules_to_save", None):
        peft_config = copy.copy(peft_config)
        peft_config.modules_to_save = [[n for n, m in model.named_modules() if isinstance(m, nn.Linear)][-1]]
    return peft.get_peft_model(model, peft_config)


def load_adapter_weights(model: Any, checkpoint: str) -> None:
    """Into a model that got its adapter from `add_adapter`, which `Trainer` saves but cannot load."""
    import peft

    weights = {name.removeprefix("base_model.model."): w for name, w in peft.load_peft_weights(checkpoint).items()}
    report: Any = peft.set_peft_model_state_dict(model, weights, model.active_adapters()[0])
    if unknown := report.unexpected_keys:
        raise ValueError(f"{checkpoint} holds another adapter than the model's: it has {unknown[0]}.")


def refuse_unmergeable(model: Any) -> None:
    if has_adapters(model) and any(one.is_prompt_learning for one in model.peft_config.values()):
        raise ValueError("Learnt prompts cannot be merged into a plain checkpoint. Use weight adapters, such as LoRA.")


def merged_copy(model: nn.Module) -> Any:
    """A copy with its active adapters merged into its weights, whether peft wrapped it or `add_adapter` was used."""
    if not has_adapters(model):
        return copy.deepcopy(model)
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    def unwrap(parent: nn.Module) -> None:
        for name, child in parent.named_children():
            if isinstance(child, ModulesToSaveWrapper):
                own = [
                    child.modules_to_save[active] for active in child.active_adapters if active in child.modules_to_save
                ]
                child = (own or [child.original_module])[0]
            elif isinstance(child, BaseTunerLayer):
                child.merge()
                child = child.get_base_layer()
            setattr(parent, name, child)
            unwrap(child)

    refuse_unmergeable(model)
    unwrap(plain := base_of(copy.deepcopy(model)))
    vars(plain).pop("peft_config", None)
    plain._hf_peft_config_loaded = False
    return plain.requires_grad_(True)
