"""Turn images and texts into a model's tensors, the same way in training, evaluation and prediction."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import timm.data
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.images import open_image, within_aspect
from ..data.texts import exceeds, shortened, text_parts, window_overlap

# Options of `timm.data.create_transform`. "light" keeps most of the picture, since what is graded may be small.
AUGMENTATIONS: dict[str, dict[str, Any] | None] = {
    "none": None,
    "light": {"scale": (0.7, 1.0), "ratio": (0.9, 1.1), "color_jitter": None},
    "autoaugment": {"auto_augment": "original", "color_jitter": None},
}
_PAPER_ERASING, _TIMM_CROP_AREAS = 0.4, (0.08, 1.0)
_TOKENIZING = threading.Lock()  # Each call sets the tokenizer's padding and truncation, for every thread.
_BICUBIC = Image.Resampling.BICUBIC
# What a run adds to a processor. A checkpoint keeps these in its config, as timm's processor has no file.
ADDED_SETTINGS = ("pixel_window", "text_pairs")


def modality_of(processor: Any) -> str:
    return "text" if isinstance(processor, PreTrainedTokenizerBase) else "image"


def added_settings(holder: Any) -> dict[str, Any]:
    return {name: value for name in ADDED_SETTINGS if (value := vars(holder).get(name))}


def describe_processor(processor: Any) -> Any:
    """The settings that decide which tensors an input becomes."""
    added = added_settings(processor)
    if modality_of(processor) == "text":
        own = processor.model_max_length, processor.padding_side, processor.truncation_side, len(processor)
    else:
        own = getattr(processor, "data_config", None) or processor.to_dict()
    return (own, added) if added else own


def data_config_of(processor: Any) -> dict[str, Any]:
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
        self.takes_pairs = vars(processor).get("text_pairs", False)
        self._to_bytes: Callable | None = None
        self._erase: Callable | None = None
        if self.modality == "text":
            # Training's is in shared memory, where a loader's workers can set it.
            self.has_truncated = torch.tensor(False).share_memory_() if augment else torch.tensor(False)
            return
        config, options = data_config_of(processor), AUGMENTATIONS[augment or "none"]
        self._window, self._size = vars(processor).get("pixel_window"), config["input_size"][:0:-1]
        self._crops = (
            config.get("crop_mode", "center") == "center"
            if hasattr(processor, "data_config")
            else bool(dict(processor.size).get("shortest_edge"))
        )
        self.augments, side = options is not None, max(self._size)
        self._zoom = (options or {}).get("scale", _TIMM_CROP_AREAS)[0] ** -0.5
        # At twice the size, the reduction hardly shows after resizing, so training can afford it.
        self._min_size = side if reduced_jpegs else 2 * side if options else None
        self._mean, self._std = (255 * torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
        if options is not None or hasattr(processor, "data_config"):
            # timm's prefetcher mode stops at bytes, which are then normalised a batch at a time.
            self._to_bytes = timm.data.create_transform(
                **config, is_training=options is not None, use_prefetcher=True, **(options or {})
            )
            self._is_grey = config["input_size"][0] == 1
        if augment == "autoaugment":
            self._erase = timm.data.random_erasing.RandomErasing(_PAPER_ERASING, mode="pixel", device="cpu")

    def prepare(self, item: Any) -> Any:
        if self.modality == "text":
            limit = self.processor.model_max_length, self.processor.truncation_side
            return shortened(text_parts(item, self.takes_pairs), *limit)
        return self.transform(self.decode(item))

    def is_truncated(self, prepared: Any) -> bool:
        def count_tokens(*parts: str) -> int:
            with _TOKENIZING:
                return len(self.processor(*parts, verbose=False)["input_ids"])

        return self.modality == "text" and exceeds(prepared, self.processor.model_max_length, count_tokens)

    def decode(self, item: Any) -> Image.Image:
        """The part of preparing an image that is the same in every epoch."""
        return self._in_proportion(open_image(item, self._min_size, self._window))

    def transform(self, image: Image.Image) -> Any:
        if self._to_bytes is None:
            return self.processor(image, return_tensors="pt")["pixel_values"][0]
        return np.asarray(self._to_bytes(image.convert("L") if self._is_grey else image))

    def batch(self, prepared: Sequence[Any]) -> dict[str, Tensor]:
        if self.modality == "text":
            with _TOKENIZING:
                encoded = self.processor(list(prepared), padding=True, truncation=True, return_tensors="pt")
            if any(one.overflowing for one in encoded.encodings or ()):
                self.has_truncated.fill_(True)
            return dict(encoded)
        if self._to_bytes is None:
            return {"pixel_values": torch.stack(list(prepared))}
        pixels = torch.from_numpy(np.stack(prepared)).float().sub_(self._mean).div_(self._std)
        return {"pixel_values": self._erase(pixels) if self._erase else pixels}

    def windows(self, texts: Sequence[str]) -> tuple[dict[str, Tensor], list[int]]:
        """A batch of the overlapping parts of the texts, and the text that each belongs to."""
        overlap = window_overlap(self.processor.model_max_length)
        with _TOKENIZING:
            encoded = self.processor(
                list(texts), padding=True, truncation=True, stride=overlap, return_overflowing_tokens=True
            )
        owners = encoded.pop("overflow_to_sample_mapping")
        return {name: torch.from_numpy(np.array(values)) for name, values in encoded.items()}, owners

    def example(self, device: torch.device) -> dict[str, Tensor]:
        """A batch of two made-up inputs."""
        texts = [("One.", "Two."), ("And a longer one.", "Two.")] if self.takes_pairs else ["One.", "And a longer one."]
        items: list[Any] = (
            texts if self.modality == "text" else [Image.linear_gradient("L"), Image.radial_gradient("L")]
        )
        return {name: tensor.to(device) for name, tensor in self.batch([*map(self.prepare, items)]).items()}

    def levels(self, prepared: Any) -> np.ndarray:
        """A prepared image from 0 to 255."""
        return prepared if self._to_bytes else (prepared * self._std + self._mean).round().numpy()

    def _in_proportion(self, image: Image.Image) -> Image.Image:
        (width, height), (wanted_width, wanted_height) = image.size, self._size
        if self._crops:
            return within_aspect(image)
        if self.augments:
            # Random crops have about the model's proportions, and would lose the ends of a long image. Pixels beyond
            # what the smallest crop needs would only fill the cache.
            scale = min(self._zoom, math.sqrt(width * height / (wanted_width * wanted_height)))
            return image.resize((round(scale * wanted_width) or 1, round(scale * wanted_height) or 1), _BICUBIC)
        return image
