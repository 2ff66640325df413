"""Tiny runs through the workflows, on pictures that can only be memorised."""

from pathlib import Path

import numpy as np
from PIL import Image

from hf_cbamr import workflows

from .tiny import save_base_model


def write_blocks(folder, counts=(40, 40), seed=0, suffix="png", size=32):
    """Classes 0, 1, ... of random colour blocks. A seed gives the same pictures in any format and size."""
    rng = np.random.default_rng(seed)
    for label, count in enumerate(counts):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            blocks = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32), Image.BICUBIC)
            blocks.resize((size, size)).save(Path(folder, str(label), f"{seed}_{size}_{index}.{suffix}"))
    return str(folder)


def tiny_options(folder, kind="timm"):
    base = Path(folder, f"base-{kind}")
    options = {"model": str(base) if base.exists() else save_base_model(kind, base), "preset": "fast"}
    return (
        options
        | {"max_steps": 1, "target_fpr": 0.3, "disable_tqdm": True, "bf16": False}
        | ({"image_size": 32} if kind == "timm" else {})
    )


def train(dataset, output_dir, **options):
    return workflows.train(dataset, output_dir=str(output_dir), **tiny_options(Path(output_dir).parent) | options)


def quick_reports(monkeypatch):
    """Plots and resamples take most of a tiny run's time."""
    monkeypatch.setattr("hf_cbamr.ranker.evidence.write_report", lambda path, *_, **__: path.write_text("page"))
    from hf_cbamr.evidence.measure import measure

    monkeypatch.setitem(measure.__kwdefaults__, "num_resamples", 3)
