"""Ranker.predict against pipeline("image-classification"): the same export, JPEG files, device and batch size."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from _timing import time_in_turn
from PIL import Image
from transformers import pipeline

from hf_cbamr import Ranker
from hf_cbamr.losses import output_names
from hf_cbamr.models.loading import load_model

LABELS = ["low", "middle", "high"]


def write_jpegs(folder: Path, count: int, size: int) -> list[str]:
    """Smooth pictures with some grain, which compress about as photographs do."""
    rng, paths = np.random.default_rng(0), [str(folder / f"{index}.jpg") for index in range(count)]
    for path in paths:
        smooth = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((size, size))
        Image.fromarray(rng.normal(smooth, 3).clip(0, 255).astype(np.uint8)).save(path)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="resnet18", help="a timm architecture, Hub id or folder; its weights are random")
    add("--device", default="cpu")
    add("--image_size", type=int, default=64, help="what the model sees")
    add("--file_size", type=int, default=200, help="the side of the JPEGs")
    add("--images", type=int, default=512)
    add("--batch_sizes", type=int, nargs="+", default=[1, 8, 32, 64])
    add("--repeats", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Not calibrated")

    with tempfile.TemporaryDirectory() as scratch:
        folder, names = Path(scratch), output_names("cbamr", LABELS, "per_cut")
        parts = load_model(
            args.model, modality="image", output_names=names, image_size=args.image_size, pretrained=False
        )
        Ranker(*parts, labels=LABELS).save_pretrained(folder / "export")
        paths = write_jpegs(folder, args.images, args.file_size)
        ranker = Ranker.from_pretrained(folder / "export", device=args.device)
        classify = pipeline("image-classification", str(folder / "export"), device=args.device)

        print(f"{args.model} at {args.image_size} px on {args.device}, {torch.get_num_threads()} thread(s)\n")
        print("| Batch size | pipeline, images/s | Ranker.predict, images/s | Ratio |\n|---|---|---|---|")
        for size in args.batch_sizes:
            rivals = {
                "pipeline": partial(classify, paths, batch_size=size),
                "Ranker": partial(ranker.predict, paths, batch_size=size, progress=False),
            }
            theirs, ours = time_in_turn(rivals, args.repeats).values()
            print(f"| {size} | {len(paths) / theirs:.0f} | {len(paths) / ours:.0f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
