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
_GRID = 3
_MOST_SIDE = 64
_MOST_CHARACTERS = 2000


def of_pixels(pixels: np.ndarray) -> np.ndarray:
    """The named statistics, a coarse layout and the focus, from levels 0 to 255 in (channels, height, width)."""
    step = max(1, min(pixels.shape[1:]) // _MOST_SIDE)
    colours = pixels[:, ::step, ::step].astype(np.float32)
    grey = colours.mean(axis=0)
    lines = pixels[len(pixels) // 2, ::step].astype(np.float32)  # whole ones, as skipping pixels would hide blur
    named = [
        grey.mean(),
        *np.log1p([grey.std(), _mean_change(lines, 1), _mean_change(lines, 3)]),
        (colours[0] - grey).mean(),
        (colours[-1] - grey).mean(),
        np.log1p(np.abs(colours - grey).mean()),
    ]
    return np.array([*named, *_layout(grey), _focus(pixels)], dtype=np.float64)


def _mean_change(lines: np.ndarray, order: int) -> np.floating:
    return np.abs(np.diff(lines, order)).mean()


def _layout(grey: np.ndarray) -> np.ndarray:
    """How much brighter than the whole each cell of a grid is. The first follows from the others, and is left out."""
    height = grey.shape[0] // _GRID
    width = grey.shape[1] // _GRID
    cells = grey[: _GRID * height, : _GRID * width].reshape(_GRID, height, _GRID, width)
    return (cells.mean(axis=(1, 3)) - grey.mean()).ravel()[1:]


def _focus(pixels: np.ndarray) -> float:
    """How much of the change between neighbours is fine detail, whatever the exposure. Blur lowers it."""
    step = max(1, round(min(pixels.shape[1:]) / _MOST_SIDE))
    middle_channel = Image.fromarray(pixels[len(pixels) // 2].astype(np.float32))
    grey = np.asarray(middle_channel.reduce(step))

    def energy(order: int) -> Any:
        return sum(np.square(np.diff(grey, order, axis)).mean() for axis in (0, 1))

    return float(np.log((energy(3) + 1e-3) / (energy(1) + 1e-3)))


def of_text(prepared: Any) -> np.ndarray:
    """The named statistics of a text, or of a pair of them."""
    whole = prepared if isinstance(prepared, str) else " ".join(prepared)
    text = whole[:_MOST_CHARACTERS]
    word_length = len(text) / max(len(text.split()), 1)
    counts = [
        sum(map(str.isupper, text)),
        sum(map(str.isdigit, text)),
        sum(not (character.isalnum() or character.isspace()) for character in text),
        sum(not character.isascii() for character in text),
    ]
    shares = np.array(counts) / max(len(text), 1)
    return np.array([np.log1p(len(whole)), np.log1p(word_length), *np.sqrt(shares)])


def measures_of(statistics: np.ndarray, scores: np.ndarray, modality: str) -> np.ndarray:
    """What a monitor compares: the named statistics, then the scores."""
    return np.hstack([statistics[:, : len(NAMES[modality])], scores])
