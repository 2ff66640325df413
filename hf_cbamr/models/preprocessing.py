"""Turn images and texts into a model's tensors, the same way in training, evaluation and prediction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import timm.data
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.images import open_image

# Options of `timm.data.create_transform`. "light" keeps most of the picture, since what is graded may be small.
AUGMENTATIONS: dict[str, dict[str, Any] | None] = {
    "none": None,
    "light": {"scale": (0.7, 1.0), "ratio": (0.9, 1.1), "color_jitter": None},
    "autoaugment": {"auto_augment": "original", "color_jitter": None},
}
_PAPER_ERASING = 0.4


def modality_of(processor: Any) -> str:
    return "text" if isinstance(processor, PreTrainedTokenizerBase) else "image"


def describe_processor(processor: Any) -> Any:
    """The settings that decide which tensors an input becomes."""
    if modality_of(processor) == "text":
        return processor.model_max_length, processor.padding_side, processor.truncation_side, len(processor)
    return getattr(processor, "data_config", None) or processor.to_dict()


def _data_config(processor: Any) -> dict[str, Any]:
    """An image processor's output size and normalisation, in timm's terms."""
    if hasattr(processor, "data_config"):
        return processor.data_config
    size = dict(processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size)
    height = size.get("height") or size["shortest_edge"]
    normalizes = getattr(processor, "do_normalize", False)
    return {
        "input_size": (3, height, size.get("width") or height),
        "interpolation": "bicubic",
        "mean": tuple(processor.image_mean) if normalizes else (0.0,) * 3,
        "std": tuple(processor.image_std) if normalizes else (1.0,) * 3,
    }


class Preprocessor:
    """`prepare` does the work on one input, and `batch` joins the results.

    Without augmentation the tensors are those of the model's own processor or tokenizer. `reduced_jpegs` decodes
    large JPEGs at a fraction of their size, which is faster, but gives other pixels than any other form of the image.
    """

    def __init__(self, processor: Any, augment: str | None = None, *, reduced_jpegs: bool = False) -> None:
        if augment is not None and augment not in AUGMENTATIONS:
            raise ValueError(f"Unknown augmentation {augment!r}. Choose from {', '.join(AUGMENTATIONS)}.")
        self.processor, self.modality = processor, modality_of(processor)
        self._to_bytes: Callable | None = None
        self._erase: Callable | None = None
        if self.modality == "text":
            return
        config, options = _data_config(processor), AUGMENTATIONS[augment or "none"]
        side = max(config["input_size"][1:])
        # At twice the size, the reduction hardly shows after resizing, so training can afford it.
        self._min_size = side if reduced_jpegs else 2 * side if options else None
        if options is not None or hasattr(processor, "data_config"):
            # timm's prefetcher mode stops at bytes, which are then normalised a batch at a time.
            self._to_bytes = timm.data.create_transform(
                **config, is_training=options is not None, use_prefetcher=True, **(options or {})
            )
            self._mean, self._std = (255 * torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
            self._is_grey = config["input_size"][0] == 1
        if augment == "autoaugment":
            self._erase = timm.data.random_erasing.RandomErasing(_PAPER_ERASING, mode="pixel", device="cpu")

    def prepare(self, item: Any) -> Any:
        if self.modality == "text":
            if not isinstance(item, str):
                raise ValueError(f"This model reads text, but got {type(item).__name__}: {item!r:.60}.")
            return item
        image = open_image(item, min_size=self._min_size)
        if self._to_bytes is None:
            return self.processor(image, return_tensors="pt")["pixel_values"][0]
        return np.asarray(self._to_bytes(image.convert("L") if self._is_grey else image))

    def batch(self, prepared: Sequence[Any]) -> dict[str, Tensor]:
        if self.modality == "text":
            return dict(self.processor(list(prepared), padding=True, truncation=True, return_tensors="pt"))
        if self._to_bytes is None:
            return {"pixel_values": torch.stack(list(prepared))}
        pixels = torch.from_numpy(np.stack(prepared)).float().sub_(self._mean).div_(self._std)
        return {"pixel_values": self._erase(pixels) if self._erase else pixels}
