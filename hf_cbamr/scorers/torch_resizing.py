"""Resize bytes in NumPy exactly as torch does: like Pillow, but with 16-bit weights, which moves some by a level."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

_LINES_AT_ONCE = 256  # In float64, all of a large photograph at once would take gigabytes.
_MOST_FRACTION_BITS = 22


def resize_as_torch(pixels: np.ndarray, size: Sequence[int], resample: int) -> np.ndarray:
    """`pixels` are in (height, width, channels), and `size` is (width, height)."""
    width, height = size
    pixels = _resize_axis(pixels, 1, width, resample)
    return _resize_axis(pixels, 0, height, resample)


def _resize_axis(pixels: np.ndarray, axis: int, length: int, resample: int) -> np.ndarray:
    if pixels.shape[axis] == length:
        return pixels
    weights = _filter_weights(pixels.shape[axis], length, resample)
    bits = _fraction_bits(weights.max())
    fixed_point = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    other_axis = 1 - axis
    num_blocks = pixels.shape[other_axis] // _LINES_AT_ONCE + 1
    blocks = np.array_split(pixels, num_blocks, axis=other_axis)
    return np.concatenate([_apply_filter(block, fixed_point, bits, axis) for block in blocks], axis=other_axis)


def _filter_weights(old: int, new: int, resample: int) -> np.ndarray:
    """The weight of each old pixel in each new one, of shape (new, old)."""
    old_centres = np.arange(old) + 0.5
    new_centres = (np.arange(new)[:, None] + 0.5) * old / new
    distance = np.abs(old_centres - new_centres) / max(old / new, 1)
    if resample == Image.Resampling.BILINEAR:
        weights = np.maximum(1 - distance, 0)
    else:
        near = (1.5 * distance - 2.5) * distance**2 + 1
        far = -0.5 * (distance - 1) * (distance - 2) ** 2
        weights = np.select([distance < 1, distance < 2], [near, far])
    return weights / weights.sum(axis=1, keepdims=True)


def _fraction_bits(largest_weight: float) -> int:
    """As many as leave the largest weight within a signed 16-bit number."""
    for bits in range(_MOST_FRACTION_BITS):
        if int(0.5 + largest_weight * 2 ** (bits + 1)) >= 2**15:
            return bits
    return _MOST_FRACTION_BITS


def _apply_filter(pixels: np.ndarray, weights: np.ndarray, bits: int, axis: int) -> np.ndarray:
    summed = np.tensordot(weights, pixels.astype(np.float64), (1, axis))
    levels = np.floor(np.moveaxis(summed, 0, axis) / 2**bits + 0.5)
    return levels.clip(0, 255).astype(np.uint8)
