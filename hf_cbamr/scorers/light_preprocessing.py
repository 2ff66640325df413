"""A model's preprocessing with NumPy, Pillow and tokenizers alone, from what `describe_preprocessing` stored."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..modalities.images import open_image, within_aspect
from ..modalities.texts import exceeds, shortened, text_parts, window_overlap

_LINES_AT_ONCE = 256


class ImageSteps:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.mean = 255 * np.float32(settings["mean"]).reshape(-1, 1, 1)
        self.std = 255 * np.float32(settings["std"]).reshape(-1, 1, 1)

    def prepare(self, item: Any) -> np.ndarray:
        """Bytes of shape (channels, height, width)."""
        image = open_image(item, self.settings["min_size"], self.settings["pixel_window"])
        return self._centre(self._resize(image)).transpose(2, 0, 1)

    def _resize(self, image: Image.Image) -> np.ndarray:
        size = self.settings["resize"]
        if isinstance(size, int):  # the short side
            image = within_aspect(image)
            size = [size if side == min(image.size) else int(size * side / min(image.size)) for side in image.size]
        if len(self.mean) == 1:
            image = image.convert("L")
        if self.settings["library"] == "pillow":
            return np.atleast_3d(np.asarray(image.resize(size, self.settings["resample"])))
        return _resize_as_torch(np.atleast_3d(np.asarray(image)), size, self.settings["resample"])

    def _centre(self, pixels: np.ndarray) -> np.ndarray:
        """The middle of the image. A crop that is larger than the image gives it a black frame."""
        width, height = self.settings["crop"]
        missing = [max(0, height - pixels.shape[0]), max(0, width - pixels.shape[1]), 0]
        if any(missing):
            pixels = np.pad(pixels, [(count // 2, count - count // 2) for count in missing])
        nearest: Any = round if self.settings["library"] == "pillow" else int
        top = nearest((pixels.shape[0] - height) / 2)
        left = nearest((pixels.shape[1] - width) / 2)
        return pixels[top : top + height, left : left + width]

    def batch(self, prepared: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {"pixel_values": (np.stack(prepared).astype(np.float32) - self.mean) / self.std}


class TextSteps:
    def __init__(self, settings: Mapping[str, Any], tokenizer_file: Path) -> None:
        from tokenizers import Tokenizer

        self.settings = settings
        self.tokenizer = Tokenizer.from_file(str(tokenizer_file))
        overlap = window_overlap(settings["truncation"]["max_length"])
        self.tokenizer.enable_truncation(**settings["truncation"], stride=0 if settings["text_pairs"] else overlap)
        self.tokenizer.enable_padding(**settings["padding"])

    def prepare(self, item: Any) -> Any:
        limit = self.settings["truncation"]
        return shortened(text_parts(item, self.settings["text_pairs"]), limit["max_length"], limit["direction"])

    def is_truncated(self, prepared: Any) -> bool:
        def count_tokens(text: str, pair: str | None = None) -> int:
            encoded = self.tokenizer.encode(text, pair)
            return len(encoded) + len(encoded.overflowing)

        return exceeds(prepared, self.settings["truncation"]["max_length"], count_tokens)

    def batch(self, prepared: Sequence[Any]) -> dict[str, np.ndarray]:
        return self._joined(self.tokenizer.encode_batch(list(prepared)))

    def windows(self, texts: Sequence[str]) -> tuple[dict[str, np.ndarray], list[int]]:
        """A batch of the overlapping parts of the texts, and the text that each belongs to."""
        parts = [[first, *first.overflowing] for first in self.tokenizer.encode_batch(list(texts))]
        return self._joined([one for own in parts for one in own]), [i for i, own in enumerate(parts) for _ in own]

    def _joined(self, encoded: Sequence[Any]) -> dict[str, np.ndarray]:
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(one, fields[name]) for one in encoded]) for name in self.settings["inputs"]}


def _resize_as_torch(pixels: np.ndarray, size: Sequence[int], resample: int) -> np.ndarray:
    """torch resizes bytes as Pillow does, but with 16-bit weights, which moves some pixels by a level."""
    for axis, new in ((1, size[0]), (0, size[1])):
        old = pixels.shape[axis]
        if old != new:
            distance = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / max(old / new, 1)
            if resample == Image.Resampling.BILINEAR:
                weights = np.maximum(1 - distance, 0)
            else:
                near = (1.5 * distance - 2.5) * distance**2 + 1
                far = -0.5 * (distance - 1) * (distance - 2) ** 2
                weights = np.select([distance < 1, distance < 2], [near, far])
            weights /= weights.sum(axis=1, keepdims=True)
            bits = next((n for n in range(22) if int(0.5 + weights.max() * 2 ** (n + 1)) >= 2**15), 22)
            whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
            # In float64, all of a large photograph at once would take gigabytes.
            blocks = np.array_split(pixels, pixels.shape[1 - axis] // _LINES_AT_ONCE + 1, axis=1 - axis)
            pixels = np.concatenate([_weigh(block, whole, bits, axis) for block in blocks], axis=1 - axis)
    return pixels


def _weigh(pixels: np.ndarray, weights: np.ndarray, bits: int, axis: int) -> np.ndarray:
    summed = np.moveaxis(np.tensordot(weights, pixels.astype(np.float64), (1, axis)), 0, axis)
    return np.floor(summed / 2**bits + 0.5).clip(0, 255).astype(np.uint8)
