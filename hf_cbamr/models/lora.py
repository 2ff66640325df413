"""LoRA and its kin: adding them for training, and merging them into a plain model. peft is an extra."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file
from torch import nn
from transformers import PreTrainedModel

from .plain import timm_model_in

_WEIGHTS_FILE = "adapter_model.safetensors"
_WRAPPER_PREFIX = "base_model.model."  # which a file's names have, whether or not peft wrapped the model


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
    if not peft_config.is_prompt_learning and not getattr(peft_config, "modules_to_save", None):
        peft_config = copy.copy(peft_config)
        peft_config.modules_to_save = _head_names(model)
    return peft.get_peft_model(model, peft_config)


def _head_names(model: Any) -> list[str]:
    """The modules that a classifier adds to its pretrained backbone. Of any other model, the last layer."""
    timm_model: Any = timm_model_in(model)
    if timm_model is not None:
        classifier = timm_model.get_classifier()
        parts = list(classifier) if isinstance(classifier, tuple) else [classifier]  # a distilled model has two
    elif isinstance(model, PreTrainedModel) and model.base_model is not model:
        parts = [part for part in model.children() if part is not model.base_model]
    else:
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        parts = layers[-1:]
    return [name for name, part in model.named_modules() if part in parts and list(part.parameters())]


def complete_adapter_file(model: Any, folder: Path) -> None:
    """Add what peft leaves out and the base model cannot restore.

    These are the statistics of batch normalisation, weights thawed by hand, and a frozen head or pooler, which loading
    may have drawn at random. They go into the adapter's own file, so that peft restores them too.
    """
    base = base_of(model)
    head = tuple(f"{name}." for name in _head_names(base))
    own_weights = [
        (name, weight)
        for name, weight in base.named_parameters()
        if weight.requires_grad or name.startswith(head) or "pooler" in name.split(".")
    ]
    peft_parts = {*model.peft_config, "original_module"}
    changing = {}
    for name, tensor in [*own_weights, *_statistics(base)]:
        if peft_parts.isdisjoint(name.split(".")):
            changing[_WRAPPER_PREFIX + name] = tensor.detach().cpu().contiguous()
    if changing:
        path = _weights_path(model, folder)
        save_file(changing | load(path.read_bytes()), path, {"format": "pt"})


def _statistics(model: nn.Module) -> list[tuple[str, Any]]:
    """Only normalisation learns in its buffers. Others are constants, such as masks, and may be large."""
    return [
        named
        for prefix, layer in model.named_modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase)
        for named in layer.named_buffers(prefix, recurse=False)
    ]


def load_adapter_weights(model: Any, checkpoint: str) -> None:
    """`Trainer` cannot load an adapter that came from `add_adapter`, or the best one if it has a name."""
    import peft

    weights = load(_weights_path(model, Path(checkpoint)).read_bytes())
    if base_of(model) is model:
        weights = {name.removeprefix(_WRAPPER_PREFIX): weight for name, weight in weights.items()}
    report: Any = peft.set_peft_model_state_dict(model, weights, _active_adapter(model))
    if report.unexpected_keys:
        raise ValueError(f"{checkpoint} holds another adapter than the model's: it has {report.unexpected_keys[0]}.")


def _active_adapter(model: Any) -> str:
    names = model.active_adapters() if base_of(model) is model else model.active_adapters
    return names[0]


def _weights_path(model: Any, folder: Path) -> Path:
    """peft saves an adapter that has a name in a folder of that name."""
    named = folder / _active_adapter(model) / _WEIGHTS_FILE
    return named if named.is_file() else folder / _WEIGHTS_FILE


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
                trained = [adapter for adapter in child.active_adapters if adapter in child.modules_to_save]
                child = child.modules_to_save[trained[0]] if trained else child.original_module
            elif isinstance(child, BaseTunerLayer):
                child.merge()
                child = child.get_base_layer()
            setattr(parent, name, child)
            unwrap(child)

    refuse_unmergeable(model)
    plain = base_of(copy.deepcopy(model))
    unwrap(plain)
    with suppress(AttributeError):  # some of peft's wrappers keep it themselves
        del plain.peft_config
    plain._hf_peft_config_loaded = False
    return plain.requires_grad_(True)
