"""From files or texts to decisions: a ranker and its ONNX exports against transformers' `pipeline`, on the same cores.

All rivals hold the same calibrated model. Its weights are random, which changes no timing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from _timing import print_table, time_in_turn
from PIL import Image
from transformers import pipeline

from hf_cbamr import Ranker, workflows
from hf_cbamr.losses import output_names
from hf_cbamr.models.loading import load_model

LABELS = ["low", "middle", "high"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Case(NamedTuple):
    model: str
    image_size: int | None
    count: int
    batch_sizes: tuple[int, ...]


CASES = {
    "ReXNet-200, 224 px": Case("rexnet_200", 224, 16, (1, 8)),
    "ResNet-18, 64 px": Case("resnet18", 64, 192, (1, 32)),
    "MiniLM, 3 to 200 words": Case(MINILM, None, 128, (1, 32)),
}


def write_jpegs(folder: Path, count: int, size: int) -> list[str]:
    """Smooth pictures with some grain, which compress about as photographs do."""
    rng = np.random.default_rng(0)
    paths = [str(folder / f"{index}.jpg") for index in range(count)]
    for path in paths:
        smooth = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((size, size))
        Image.fromarray(rng.normal(smooth, 3).clip(0, 255).astype(np.uint8)).save(path)
    return paths


def make_texts(count: int) -> list[str]:
    """Mostly short, with a long tail, as comments and reviews are."""
    rng = np.random.default_rng(0)
    words = __doc__.split()
    return [" ".join(rng.choice(words, size)) for size in rng.lognormal(2.8, 0.8, count).clip(3, 200).astype(int)]


def calibrate_random_model(case: Case, inputs: list[str], folder: Path) -> pd.DataFrame:
    """Write the ranker to `folder`/torch, and return its rows."""
    modality = "image" if case.image_size else "text"
    names = output_names("cbamr", LABELS, "per_cut")
    parts = load_model(case.model, modality=modality, output_names=names, image_size=case.image_size, pretrained=False)
    Ranker(*parts, labels=LABELS).save_pretrained(folder / "plain")
    rows = pd.DataFrame({modality: inputs, "label": np.resize(LABELS, len(inputs))})
    workflows.calibrate(folder / "plain", rows, output_dir=folder / "torch", fpr=0.8)  # which few rows keep
    return rows


def export_all(case: Case, inputs: list[str], folder: Path) -> dict[str, Path]:
    rows = calibrate_random_model(case, inputs, folder)
    workflows.export(folder / "torch", output_dir=folder / "onnx")
    workflows.export(folder / "torch", rows, output_dir=folder / "int8", quantize=True, max_recall_loss=1)
    return {name: folder / name for name in ("torch", "onnx", "int8")}


def grade(call: Callable, inputs: list[str], batch_size: int) -> None:
    """With a batch of one, each input is a call of its own, as in a server."""
    for part in inputs if batch_size == 1 else [inputs]:
        call(part, batch_size=batch_size)


def cold_start(python: str, ranker: Path, image: str) -> None:
    subprocess.run([python, "-m", "hf_cbamr", "predict", ranker, image], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu")
    add("--file_size", type=int, default=200, help="the side of the JPEGs")
    add("--repeats", type=int, default=3)
    add("--light_python", default=sys.executable, help="the Python of an install without torch, for the cold start")
    args = parser.parse_args()
    table = []
    warnings.simplefilter("ignore")
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # which ONNX rankers follow
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            is_image = bool(case.image_size)
            inputs = write_jpegs(folder, case.count, args.file_size) if is_image else make_texts(case.count)
            exports = export_all(case, inputs, folder)
            task = f"{'image' if is_image else 'text'}-classification"
            calls = [pipeline(task, str(exports["torch"]), device=args.device)]
            devices = {"torch": args.device}  # ONNX stays on the CPU, as the `onnx` extra's runtime does
            calls += [Ranker.from_pretrained(path, device=devices.get(kind)).predict for kind, path in exports.items()]
            for size in case.batch_sizes:
                some = inputs[: len(inputs) // 4] if size == 1 else inputs
                rivals = {str(index): partial(grade, call, some, size) for index, call in enumerate(calls)}
                theirs, *ours = time_in_turn(rivals, args.repeats).values()
                table.append([name, size, f"{len(some) / theirs:.1f}", *(f"{theirs / own:.2f}" for own in ours)])
            if case.model == "resnet18":
                pythons = {"torch": sys.executable, "onnx": args.light_python}
                starts = {kind: partial(cold_start, py, exports[kind], inputs[0]) for kind, py in pythons.items()}
                cold = time_in_turn(starts, args.repeats)
    print(f"On {args.device}, {torch.get_num_threads()} thread(s)\n")
    print_table(["Model", "Batch", "`pipeline`, inputs per second", "Ranker, times as fast", "ONNX", "int8"], table)
    print_table(["One image from a cold start", "Seconds"], ([kind, f"{time:.2f}"] for kind, time in cold.items()))


if __name__ == "__main__":
    main()
