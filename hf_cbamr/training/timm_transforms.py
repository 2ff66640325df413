"""Read timm's data config from a transform, so that a ranker can prepare images in the same way."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import timm.data
import torch
from PIL import Image

_CROP_MODES = ("center", "squash", "border")
_INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")
_PROBE_SHAPE = (61, 83, 3)


def is_transform(processor: Any) -> bool:
    """A `Compose` of torchvision, which is also what timm makes."""
    return isinstance(getattr(processor, "transforms", None), list)


def data_config_of_transform(transform: Any) -> dict[str, Any]:
    """The config whose own transform gives the same tensor for a picture of noise."""
    noise = np.random.default_rng(0).integers(256, size=_PROBE_SHAPE, dtype=np.uint8)
    probe = Image.fromarray(noise)
    if len(_normalization(transform)["mean"]) == 1:
        probe = probe.convert("L")
    wanted = transform(probe)
    if isinstance(wanted, torch.Tensor) and wanted.is_floating_point():
        for config in _candidates(transform, tuple(wanted.shape)):
            found = timm.data.create_transform(**config)(probe)
            if found.shape == wanted.shape and torch.allclose(found, wanted, atol=1e-4):
                return config
    raise ValueError(
        "A ranker can resize, crop the centre and normalise, but the transform in processing_class does something "
        "else, or is random. Pass the transform that you evaluate with, or timm's data config."
    )


def _candidates(transform: Any, input_size: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    sizes = [step.size for step in transform.transforms if hasattr(step, "size")]
    if not sizes:
        return
    resized = np.atleast_1d(sizes[0])[0]
    # timm rounds the quotient down, so a share that is a hair too large would lose a pixel.
    crop_pct = 1.0 if resized == input_size[1] else float(input_size[1] / (resized + 1e-6))
    fixed = {"input_size": input_size, "crop_pct": crop_pct, **_normalization(transform)}
    for crop_mode, interpolation in product(_CROP_MODES, _INTERPOLATIONS):
        yield fixed | {"crop_mode": crop_mode, "interpolation": interpolation}


def _normalization(transform: Any) -> dict[str, tuple[float, ...]]:
    for step in transform.transforms:
        if hasattr(step, "mean"):
            return {"mean": tuple(map(float, step.mean)), "std": tuple(map(float, step.std))}
    return {"mean": (0.0,) * 3, "std": (1.0,) * 3}
