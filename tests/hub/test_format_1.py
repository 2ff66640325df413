"""Exports of format 1 must open and score the same in every later release. Never edit the files in format_1/."""

import json
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from hf_cbamr import Ranker

STORED = Path(__file__).with_name("format_1")
TEXTS = ["the film was awful", "fine", "Great, GOOD film!", "bad bad bad"]


def tensor(name, shape):
    """Weights from a formula, so that the repository holds none."""
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, dtype=np.int64)
    steps = np.arange(math.prod(shape))
    waves = np.sin(zlib.crc32(name.encode()) % 1000 + 0.37 * steps + steps**2 % 101).reshape(shape)
    if len(shape) > 1:
        return (2 * waves / math.sqrt(math.prod(shape[1:]))).astype(np.float32)
    return (waves / 4 + name.endswith(("weight", "running_var"))).astype(np.float32)


def picture(index):
    row, column, channel = np.indices((45, 60, 3))
    return Image.fromarray(((index + 1) * (row + 2 * column) + 70 * index * channel).astype(np.uint8))


@pytest.mark.parametrize("modality", ["image", "text"])
def test_a_format_1_export_scores_as_it_always_has(modality, tmp_path):
    folder = shutil.copytree(STORED / modality, tmp_path / "export")
    stored = json.loads((STORED / f"{modality}.json").read_text())
    weights = {name: tensor(name, shape) for name, shape in stored["shapes"].items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    ranker = Ranker.from_pretrained(folder)
    results = ranker.predict(TEXTS if modality == "text" else map(picture, range(4)))
    np.testing.assert_allclose([result["scores"] for result in results], stored["scores"], atol=1e-4)
    assert [result["grade_label"] for result in results] == stored["grades"]

    ranker.save_pretrained(tmp_path / "again")
    assert "Rates at the thresholds" in (tmp_path / "again" / "README.md").read_text()
