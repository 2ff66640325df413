"""A few numbers that describe an input apart from its class, to notice inputs of another kind."""

from typing import Any

import numpy as np
from PIL import Image

NAMES = {
    "image": ("brightness", "contrast", "sharpness", "grain", "red", "blue", "saturation"),
    "text": ("length", "word length", "capitals", "digits", "punctuation", "other scripts"),
    "scores": (),
}
# Statistics, each with the sign that makes low values bad: too dark, too bright, no detail, and out of focus.
FLOORS = {"image": ((0, 1), (0, -1), (2, 1), (-1, 1)), "text": (), "scores": ()}
_GRID, _MOST_SIDE, _MOST_CHARACTERS = 3, 64, 2000


def of_pixels(pixels: np.ndarray) -> np.ndarray:
    """The named statistics, a coarse layout and the focus, from levels 0 to 255 in (channels, height, width)."""
    step = max(1, min(pixels.shape[1:]) // _MOST_SIDE)
    colours = pixels[:, ::step, ::step].astype(np.float32)
    grey = colours.mean(axis=0)
    middle = pixels[len(pixels) // 2, ::step].astype(np.float32)  # whole lines, as skipping pixels would hide blur
    spreads = [grey.std(), *(np.abs(np.diff(middle, order)).mean() for order in (1, 3))]
    casts = [(colours[0] - grey).mean(), (colours[-1] - grey).mean(), np.log1p(np.abs(colours - grey).mean())]
    height, width = (side // _GRID for side in grey.shape)
    layout = (
        grey[: _GRID * height, : _GRID * width].reshape(_GRID, height, _GRID, width).mean(axis=(1, 3)) - grey.mean()
    )
    return np.array([grey.mean(), *np.log1p(spreads), *casts, *layout.ravel()[1:], _focus(pixels)], dtype=np.float64)


def _focus(pixels: np.ndarray) -> float:
    """How much of the change between neighbours is fine detail, whatever the exposure. Blur lowers it."""
    step = max(1, round(min(pixels.shape[1:]) / _MOST_SIDE))
    grey = np.asarray(Image.fromarray(pixels[len(pixels) // 2].astype(np.float32)).reduce(step))
    slopes, bends = (sum(np.square(np.diff(grey, order, axis)).mean() for axis in (0, 1)) for order in (1, 3))
    return float(np.log((bends + 1e-3) / (slopes + 1e-3)))


def of_text(prepared: Any) -> np.ndarray:
    whole = prepared if isinstance(prepared, str) else " ".join(prepared)
    text = whole[:_MOST_CHARACTERS]
    kinds = (str.isupper, str.isdigit, lambda c: not (c.isalnum() or c.isspace()), lambda c: not c.isascii())
    shares = [sum(map(is_kind, text)) / max(len(text), 1) for is_kind in kinds]
    return np.array([np.log1p(len(whole)), np.log1p(len(text) / max(len(text.split()), 1)), *np.sqrt(shares)])


def measures_of(statistics: np.ndarray, scores: np.ndarray, modality: str) -> np.ndarray:
    """What a monitor compares: the named statistics, then the scores."""
    return np.hstack([statistics[:, : len(NAMES[modality])], scores])
