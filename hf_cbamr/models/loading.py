"""Build a classifier with a new head, and save it so that transformers and timm both load it."""

import copy
import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

_AUTO_CLASSES = {"image": "AutoModelForImageClassification", "text": "AutoModelForSequenceClassification"}
_MODEL_TYPES = {
    "image": MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "text": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}


def is_timm_model(model: nn.Module) -> bool:
    """Whether `model` came from `timm.create_model`, rather than from transformers."""
    return not isinstance(model, PreTrainedModel) and hasattr(model, "pretrained_cfg")


def load_model(
    name: str, *, modality: str, output_names: Sequence[str], image_size: int | None = None, pretrained: bool = True
) -> tuple[PreTrainedModel, Any]:
    """A classifier with one output per name, and its image processor or tokenizer.

    `name` is a Hub id, a folder or a timm architecture.
    """
    if image_size is not None and image_size < 1:
        raise ValueError(f"image_size must be a positive number of pixels, but is {image_size}.")
    architecture = name.removeprefix("timm/")
    try:
        if modality == "image" and not Path(name).is_dir() and "/" not in architecture and timm.is_model(architecture):
            return _load_timm(architecture, output_names, image_size, pretrained)
        return _load_transformers(name, modality, output_names, image_size, pretrained)
    except (OSError, _WeightsUnavailable) as error:
        raise FileNotFoundError(
            f"Could not load the model {name!r}: {str(error).splitlines()[0]}\n"
            "Ways on: check the name, the network and `hf auth login`; or download it elsewhere and pass its folder "
            "as --model; or choose another model, such as --model timm/resnet18.a1_in1k; or train a timm model from "
            "random weights with --no_pretrained."
        ) from error


class _WeightsUnavailable(Exception):
    pass


def _load_timm(
    architecture: str, output_names: Sequence[str], image_size: int | None, pretrained: bool
) -> tuple[PreTrainedModel, Any]:
    options: dict[str, Any] = {"num_classes": len(output_names)}
    if image_size and getattr(timm.models.get_pretrained_cfg(architecture), "fixed_input_size", False):
        options["img_size"] = image_size
    try:
        model = timm.create_model(architecture, pretrained=pretrained, **options)
    except Exception as error:  # timm passes on whatever its several download routes raise
        raise _WeightsUnavailable(str(error) or type(error).__name__) from error
    return wrap_timm(model, output_names, image_size)


def wrap_timm(
    model: nn.Module, output_names: Sequence[str], image_size: int | None = None, data_config: dict | None = None
) -> tuple[PreTrainedModel, Any]:
    """A copy of a timm model as a transformers model, and its processor.

    It goes through timm's own export: a wrapper built from a config would lose timm's initialisation, and would
    save keys that timm cannot load.
    """
    with tempfile.TemporaryDirectory() as folder:
        timm.models.save_for_hf(
            model,
            folder,
            model_config={"label_names": list(output_names)},
            data_config={"img_size": image_size} if image_size else data_config,
            safe_serialization=True,
        )
        config_path = Path(folder, "config.json")
        config = json.loads(config_path.read_text())
        config.get("model_args", {}).pop("num_classes", None)  # the wrapper passes it too
        config_path.write_text(json.dumps(config))
        wrapper, processor = load_saved(folder)
        for tensor in [*wrapper.parameters(), *wrapper.buffers()]:
            tensor.data = tensor.data.clone()  # weights may be mapped from the file that is about to go
    wrapper.config.name_or_path = wrapper.name_or_path = ""
    return wrapper, processor


def _load_transformers(
    name: str, modality: str, output_names: Sequence[str], image_size: int | None, pretrained: bool
) -> tuple[PreTrainedModel, Any]:
    config = AutoConfig.from_pretrained(name)
    if config.model_type not in _MODEL_TYPES[modality]:
        example = "timm/resnet18.a1_in1k" if modality == "image" else "sentence-transformers/all-MiniLM-L6-v2"
        raise ValueError(
            f"The data holds {modality} inputs, but {name!r} is a {config.model_type} model, which cannot classify "
            f"them. Choose another, such as --model {example}."
        )
    if config.model_type == "timm_wrapper":
        source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
        options: dict[str, Any] = {"num_classes": len(output_names)}
        if image_size and config.pretrained_cfg.get("fixed_input_size"):
            options["img_size"] = image_size
        return wrap_timm(timm.create_model(source, pretrained=pretrained, **options), output_names, image_size)

    _name_outputs(config, output_names)
    auto_class = getattr(transformers, _AUTO_CLASSES[modality])
    model = _with_new_head(auto_class, name, config) if pretrained else auto_class.from_config(config, dtype="float32")
    processor = load_processor(name, modality)
    if modality == "text":
        _prepare_tokenizer(processor, model.config)
    elif image_size:
        _resize_processor(processor, model.config, image_size)
    return model, processor


def _with_new_head(auto_class: Any, name: str, config: Any) -> PreTrainedModel:
    """The load report would list the new head as a fault, so only the backbone's gaps are reported."""
    with quiet():
        model, report = auto_class.from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, dtype="float32", output_loading_info=True
        )
    untrained = [*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])]
    if gaps := sorted(key for key in untrained if key.startswith(model.base_model_prefix) and "pooler" not in key):
        warnings.warn(
            f"{name} lacks {len(gaps)} backbone tensor(s), such as {gaps[0]}. They start at random.", stacklevel=2
        )
    return model


def _prepare_tokenizer(tokenizer: Any, config: Any) -> None:
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if config.pad_token_id is None:
        config.pad_token_id = tokenizer.pad_token_id
    positions = getattr(config, "max_position_embeddings", None)
    tokenizer.model_max_length = min(tokenizer.model_max_length, positions or tokenizer.model_max_length)


def _resize_processor(processor: Any, config: Any, image_size: int) -> None:
    if config.model_type in ("vit", "deit", "beit") and config.image_size != image_size:
        raise ValueError(
            f"This {config.model_type} model takes only {config.image_size}-pixel images. Leave out --image_size, or "
            "use the model's timm version, which can be resized."
        )
    for attribute in ("size", "crop_size"):
        if size := getattr(processor, attribute, None):
            setattr(processor, attribute, type(size)(**{side: image_size for side, old in dict(size).items() if old}))


def load_processor(name: str | os.PathLike, modality: str) -> Any:
    with quiet():
        return (AutoImageProcessor if modality == "image" else AutoTokenizer).from_pretrained(name)


def find_processor(model: nn.Module) -> Any:
    """The image processor or tokenizer that came with `model`, or None."""
    config = getattr(model, "config", model)
    if timm_config := getattr(config, "pretrained_cfg", None):
        return transformers.TimmWrapperImageProcessor(dict(timm_config))
    if not isinstance(model, PreTrainedModel) or not model.name_or_path:
        return None
    try:
        return load_processor(model.name_or_path, "text" if model.main_input_name == "input_ids" else "image")
    except (OSError, ValueError):  # only raw inputs need it, and the collator says so when it meets them
        return None


def as_pretrained(model: nn.Module, processor: Any, output_names: Sequence[str]) -> tuple[PreTrainedModel, Any]:
    """A copy of a trained classifier that saves as a plain checkpoint, and its processor."""
    if processor is None or not (isinstance(model, PreTrainedModel) or is_timm_model(model)):
        raise ValueError(
            f"A ranker needs a timm or transformers model with known preprocessing, but this is a "
            f"{type(model).__name__} with {processor}. Pass its processor to the trainer as processing_class."
        )
    if isinstance(model, PreTrainedModel) and model.config.model_type != "timm_wrapper":
        model = copy.deepcopy(model)
        _name_outputs(model.config, output_names)
        return model, processor
    timm_model = copy.deepcopy(getattr(model, "timm_model", model)).to("cpu", memory_format=torch.contiguous_format)
    return wrap_timm(timm_model, output_names, data_config=processor.data_config)


def _name_outputs(config: Any, output_names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(output_names))
    config.label2id = {label: index for index, label in enumerate(output_names)}
    config.problem_type = None


def load_saved(folder: str | os.PathLike) -> tuple[PreTrainedModel, Any]:
    """The classifier and processor in a folder, in evaluation mode. Missing weights are an error."""
    modality = "image" if AutoConfig.from_pretrained(folder).model_type in _MODEL_TYPES["image"] else "text"
    auto_class = getattr(transformers, _AUTO_CLASSES[modality])
    with quiet():
        model, report = auto_class.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"The weights in {folder} lack {len(missing)} tensor(s), such as {missing[0]}. Export it again."
        )
    return model.eval(), load_processor(folder, modality)


def save_model(model: PreTrainedModel, processor: Any, folder: str | os.PathLike) -> None:
    with quiet():
        model.save_pretrained(folder, state_dict=contiguous_state(model))
    if model.config.model_type != "timm_wrapper":  # whose preprocessing is in config.json
        processor.save_pretrained(folder)


def contiguous_state(model: nn.Module) -> dict[str, Any]:
    """The state dict in the only layout that safetensors stores; channels-last weights are not in it."""
    return {name: tensor.contiguous() for name, tensor in model.state_dict().items()}


@contextmanager
def quiet() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
