"""A model's preprocessing with NumPy, Pillow and tokenizers alone, from what `describe_preprocessing` stored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..modalities.images import open_image, within_aspect
from ..modalities.texts import exceeds, shortened, text_parts, window_overlap
from .torch_resizing import resize_as_torch

TOKENIZER_FILE = "tokenizer.json"


class ImageSteps:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.mean = 255 * np.float32(settings["mean"]).reshape(-1, 1, 1)
        self.std = 255 * np.float32(settings["std"]).reshape(-1, 1, 1)

    def prepare(self, item: Any) -> np.ndarray:
        """Bytes of shape (channels, height, width)."""
        image = open_image(item, self.settings["min_size"], self.settings["pixel_window"])
        pixels = self._crop_centre(self._resize(image))
        return pixels.transpose(2, 0, 1)

    def batch(self, prepared: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        pixels = np.stack(prepared).astype(np.float32)
        return {"pixel_values": (pixels - self.mean) / self.std}

    def _resize(self, image: Image.Image) -> np.ndarray:
        size = self.settings["resize"]
        if isinstance(size, int):  # that of the short side
            image = within_aspect(image)
            short_side = min(image.size)
            size = [size if side == short_side else int(size * side / short_side) for side in image.size]
        if len(self.mean) == 1:
            image = image.convert("L")
        resample = self.settings["resample"]
        if self.settings["library"] == "pillow":
            return np.atleast_3d(np.asarray(image.resize(size, resample)))
        return resize_as_torch(np.atleast_3d(np.asarray(image)), size, resample)

    def _crop_centre(self, pixels: np.ndarray) -> np.ndarray:
        """A crop that is larger than the image gives it a black frame."""
        width, height = self.settings["crop"]
        missing = [max(0, height - pixels.shape[0]), max(0, width - pixels.shape[1]), 0]
        if any(missing):
            pixels = np.pad(pixels, [(count // 2, count - count // 2) for count in missing])
        to_whole: Any = round if self.settings["library"] == "pillow" else int
        top = to_whole((pixels.shape[0] - height) / 2)
        left = to_whole((pixels.shape[1] - width) / 2)
        return pixels[top : top + height, left : left + width]


class TextSteps:
    def __init__(self, settings: Mapping[str, Any], tokenizer_file: Path) -> None:
        from tokenizers import Tokenizer

        self.settings = settings
        self.max_tokens = settings["truncation"]["max_length"]
        overlap = 0 if settings["text_pairs"] else window_overlap(self.max_tokens)
        self.tokenizer = Tokenizer.from_file(str(tokenizer_file))
        self.tokenizer.enable_truncation(**settings["truncation"], stride=overlap)
        self.tokenizer.enable_padding(**settings["padding"])

    def prepare(self, item: Any) -> Any:
        parts = text_parts(item, self.settings["text_pairs"])
        return shortened(parts, self.max_tokens, self.settings["truncation"]["direction"])

    def is_truncated(self, prepared: Any) -> bool:
        return exceeds(prepared, self.max_tokens, self._count_tokens)

    def batch(self, prepared: Sequence[Any]) -> dict[str, np.ndarray]:
        return self._as_arrays(self.tokenizer.encode_batch(list(prepared)))

    def windows(self, texts: Sequence[str]) -> tuple[dict[str, np.ndarray], list[int]]:
        """A batch of the overlapping parts of the texts, and the text that each belongs to."""
        windows = []
        owners = []
        for owner, first in enumerate(self.tokenizer.encode_batch(list(texts))):
            for window in (first, *first.overflowing):
                windows.append(window)
                owners.append(owner)
        return self._as_arrays(windows), owners

    def _count_tokens(self, text: str, pair: str | None = None) -> int:
        """Exact up to the limit, and above it for a text that is longer."""
        encoded = self.tokenizer.encode(text, pair)
        return len(encoded) + len(encoded.overflowing)

    def _as_arrays(self, encoded: Sequence[Any]) -> dict[str, np.ndarray]:
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(one, fields[name]) for one in encoded]) for name in self.settings["inputs"]}


def steps_for(settings: Mapping[str, Any], folder: Path) -> ImageSteps | TextSteps:
    if settings["modality"] == "text":
        return TextSteps(settings, folder / TOKENIZER_FILE)
    return ImageSteps(settings)
