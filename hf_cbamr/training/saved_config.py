"""Complete the config beside a trainer's weights, so that the folder opens as a classifier and scores as it did."""

import copy
import json
import re
import warnings
from pathlib import Path
from typing import Any

import timm
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..models.plain import is_timm_model, name_outputs
from ..models.preprocessing import added_settings, data_config_of
from ..models.timm_edits import rebuilt, shares_weight_names


def write_config(model: nn.Module, processor: Any, output_names: list[str], folder: Path) -> None:
    if is_timm_model(model):
        _write_for_timm(model, processor, output_names, folder / CONFIG_NAME)
    elif isinstance(model, PreTrainedModel):
        _write_for_transformers(model, processor, output_names, folder)


def _write_for_timm(model: Any, processor: Any, output_names: list[str], path: Path) -> None:
    settings = {"label_names": output_names, **added_settings(processor)}
    try:
        plain = rebuilt(model, processor)
        if not shares_weight_names(model, plain):
            raise ValueError("Its layers have other names than timm's. The trainer's export renames them.")
        timm.models._hub.save_config_for_hf(plain, str(path), settings, data_config=data_config_of(processor))
    except ValueError as error:  # the weights still serve to resume
        path.unlink(missing_ok=True)
        warnings.warn(f"Only the model's weights are saved, without a config. {error}", stacklevel=2)
        return
    config = json.loads(path.read_text(encoding="utf-8"))
    config.get("model_args", {}).pop("num_classes", None)  # transformers passes it too, and would fail
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _write_for_transformers(model: PreTrainedModel, processor: Any, output_names: list[str], folder: Path) -> None:
    config = copy.deepcopy(model.config)
    is_unnamed = all(re.fullmatch(r"LABEL_\d+", str(name)) for name in config.id2label.values())
    if is_unnamed and len(output_names) == config.num_labels:
        name_outputs(config, output_names)
    if processor is not None:
        config.update(added_settings(processor))
        if config.model_type == "timm_wrapper":  # whose processor has no file, and is loaded from the config
            config.pretrained_cfg = config.pretrained_cfg | data_config_of(processor)
    config.save_pretrained(folder)
