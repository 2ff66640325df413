"""Explain a score by hiding one part of the input at a time. It needs only a scorer, so it serves every model."""

import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from ..modalities.images import decode_image, is_deep, to_rgb
from ..modalities.texts import text_parts
from ..report.explanation import Explanation
from ..scorers.scorer import Scorer, score_all

# A square of a quarter of the side moves by a cell at a time. A model of small images can afford finer cells.
_COARSE_CELLS = 8
_FINE_CELLS = 12
_SMALL_SIDE = 128
_MOST_PARTS_OF_A_TEXT = 128
# Scripts without spaces go by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def explain_image(scorer: Scorer, item: Any, cut: int, label: str) -> Explanation:
    original = decode_image(item)
    side = max(scorer.prepare(item).shape)
    cells = _FINE_CELLS if side <= _SMALL_SIDE else _COARSE_CELLS
    span = cells // 4
    deep_mode = "F" if original.mode == "F" else "I"
    image = original.convert(deep_mode) if is_deep(original) else to_rgb(original)
    image = image.reduce(max(1, min(original.size) // (2 * side)))  # the model sees no more
    pixels = np.asarray(image)
    fill = np.median(pixels, axis=(0, 1))
    # Squares also reach over the edges, so that every cell is hidden equally often.
    stretches = [slice(max(first, 0), min(first + span, cells)) for first in range(1 - span, cells)]
    squares = list(product(stretches, repeat=2))

    def in_pixels(stretch: slice, length: int) -> slice:
        return slice(stretch.start * length // cells, stretch.stop * length // cells)

    def variants() -> Iterator[Image.Image]:
        nothing = (slice(0, 0), slice(0, 0))
        for rows, columns in [nothing, *squares]:
            hidden = pixels.copy()
            hidden[in_pixels(rows, image.height), in_pixels(columns, image.width)] = fill
            variant = Image.fromarray(hidden)
            variant.info = {"span": original.info.get("span")}
            yield variant

    score, falls = _falls(scorer, variants(), cut)
    grid = np.zeros((cells, cells), dtype=np.float32)
    for square, fall in zip(squares, falls, strict=True):
        grid[square] += fall / span**2
    weights = np.array(Image.fromarray(grid).resize(original.size, Image.Resampling.BICUBIC))
    shown = to_rgb(image, (float(pixels.min()), pixels.max() + 1e-3) if is_deep(image) else None)
    return Explanation(weights, cut, label, score, image=shown)


def explain_text(scorer: Scorer, item: Any, cut: int, label: str) -> Explanation:
    """The words of a long text are left out a few at a time, and share their weight."""
    texts = text_parts(item, getattr(scorer, "takes_pairs", False))
    words = [(index, found) for index, text in enumerate(texts) for found in _WORD.finditer(text)]
    parts = np.array_split(np.arange(len(words)), min(len(words), _MOST_PARTS_OF_A_TEXT))

    def without(part: np.ndarray) -> Any:
        left = list(texts)
        for index, found in (words[word] for word in part[::-1]):
            left[index] = left[index][: found.start()] + left[index][found.end() :].lstrip()
        left = [text.strip() or "." for text in left]
        return left[0] if len(left) == 1 else tuple(left)

    score, falls = _falls(scorer, map(without, [parts[0][:0], *parts]), cut)
    sizes = [*map(len, parts)]
    return Explanation(np.repeat(falls / sizes, sizes), cut, label, score, words=[found[0] for _, found in words])


def _falls(scorer: Scorer, variants: Iterable[Any], cut: int) -> tuple[float, np.ndarray]:
    """The first variant's score, and how far each other one lies below it."""
    with warnings.catch_warnings(action="ignore"):  # a text that is too long would be named once for each
        scores = score_all(scorer, variants, progress=False)[:, cut]
    return float(scores[0]), scores[0] - scores[1:]
