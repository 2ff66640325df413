"""Models of one channel. `pipeline` gives every model RGB, so a ranker holds an RGB model that scores the same."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from .forward import evaluating
from .preprocessing import LUMA, forget_grey_input, modality_of, reads_grey, rgb_data_config, to_grey, with_settings


def as_rgb_model(model: Any, processor: Any) -> tuple[Any, Any]:
    """A transformers model of one channel as a copy whose first layer also turns RGB into grey, with its processor.

    Any other model is returned as it is, and so is one whose first layer cannot do that.
    """
    if not reads_grey(processor):
        return model, processor
    config = copy.deepcopy(model.config)
    forget_grey_input(config)
    data_config = rgb_data_config(processor)
    if config.model_type == "timm_wrapper":
        config.model_args = (config.model_args or {}) | {"in_chans": 3}
        config.pretrained_cfg = config.pretrained_cfg | data_config
        for name in ("test_input_size", "min_input_size"):
            if config.pretrained_cfg.get(name):
                config.pretrained_cfg[name] = (3, *config.pretrained_cfg[name][1:])
        rgb_processor = with_settings(transformers.TimmWrapperImageProcessor(data_config), processor)
    else:
        config.num_channels = 3
        rgb_processor = copy.deepcopy(processor)
    forget_grey_input(rgb_processor)

    with torch.random.fork_rng(devices=[]):
        rgb_model = type(model)(config).to(model.device, model.dtype).eval()
        images = torch.randn(2, *data_config["input_size"]).to(model.device, model.dtype)
    if not _copy_weights(model, rgb_model):
        return model, processor
    with evaluating(model):
        is_equal = torch.allclose(rgb_model(images).logits, model(to_grey(images)).logits, rtol=0.02, atol=0.02)
    if not is_equal:
        return model, processor
    if hasattr(model, "seen_rows"):
        rgb_model.seen_rows = model.seen_rows
    return rgb_model, rgb_processor


def as_rgb_batch(batch: Mapping[str, Tensor], processor: Any) -> dict[str, Tensor]:
    """A batch of the original model, for the one that `as_rgb_model` returned with `processor`."""
    if modality_of(processor) == "text" or reads_grey(processor):
        return dict(batch)
    return {name: values.expand(-1, 3, -1, -1) if values.ndim == 4 else values for name, values in batch.items()}


def _copy_weights(grey_model: Any, rgb_model: Any) -> bool:
    """Whether they fit. A kernel over grey becomes one for each colour, weighted as that colour is in grey."""
    weights = grey_model.state_dict()
    for name, wanted in rgb_model.state_dict().items():
        own = weights[name]
        if own.ndim == 4 and own.shape[1] == 1 and wanted.shape[1] == 3:
            weights[name] = own * own.new_tensor(LUMA).view(1, 3, 1, 1)
        if weights[name].shape != wanted.shape:
            return False
    rgb_model.load_state_dict(weights)
    return True
