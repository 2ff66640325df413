import json

import numpy as np
import pytest
from PIL import Image

from hf_cbamr.metrics.drift import Reference
from hf_cbamr.modalities.input_statistics import FLOORS, of_pixels


def smooth_pictures(count):
    """Their brightness and contrast vary so widely that no spread alone rules out a blank frame."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        low = rng.integers(5, 150)
        coarse = rng.integers(low, low + rng.integers(20, 100), size=(4, 4, 3), dtype=np.uint8)
        yield np.asarray(Image.fromarray(coarse).resize((32, 32))).transpose(2, 0, 1)


@pytest.fixture(scope="module")
def ordinary():
    return np.array([*map(of_pixels, smooth_pictures(400))])


@pytest.mark.parametrize("rows", [1, 3, 12, 40, 99, 100])
def test_a_blank_frame_is_unusual_however_few_rows_set_the_thresholds(ordinary, rows):
    stored = Reference.of(ordinary[:rows], ordinary[:rows, :7], FLOORS["image"]).to_dict()
    reference = Reference(**json.loads(json.dumps(stored, allow_nan=False)))
    blanks = np.array([of_pixels(np.full((3, 32, 32), level)) for level in (0, 100, 255)])
    assert reference.is_unusual(blanks).all()
    if rows >= 12:
        noise = np.random.default_rng(0).integers(256, size=(3, 32, 32))
        assert reference.is_unusual(of_pixels(noise)[None]).all()
        assert reference.is_unusual(ordinary[100:]).mean() < 0.03
