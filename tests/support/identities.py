"""Pictures of made-up identities."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_identities(folder, count=30, per_identity=4):
    """An identity is a hue; brightness and noise vary between its pictures and have to be learnt away."""
    rng = np.random.default_rng(0)
    for identity in range(count):
        Path(folder, f"p{identity}").mkdir(parents=True)
        hue = 25 * np.cos(2 * np.pi * (identity / count + np.arange(3) / 3))
        for index in range(per_identity):
            pixels = rng.normal(rng.uniform(70, 190) + hue, 5, (32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, f"p{identity}", f"{index}.png"))
    return Path(folder)
