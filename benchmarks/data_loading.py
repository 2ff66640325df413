"""How loading scales with the number of files, and what reduced decoding saves on huge JPEGs.

    python benchmarks/data_loading.py [--files 230000]

All images but UTKFace's are generated. The huge ones imitate the DR benchmark's:
a textured disc on black, about 1 MB each.
"""

import argparse
import io
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hf_cbamr.modalities.images import open_image

CAMERA_SIZES = ((2592, 1944), (3888, 2592), (4752, 3168))
TRAINING_SIZE = 224


def write_fundus(path: Path, width: int, height: int) -> None:
    rng = np.random.default_rng(0)
    coarse_noise = rng.normal(0, 12, (height // 32, width // 32)).astype(np.float32)
    blotches = Image.fromarray(coarse_noise).resize((width, height))
    shade = np.asarray(blotches) + 2.2 * rng.standard_normal((height, width), dtype=np.float32)
    retina = Image.fromarray((shade[..., None] + np.array([170, 100, 60], np.float32)).clip(0, 255).astype(np.uint8))
    disc = Image.new("L", (width, height))
    ImageDraw.Draw(disc).circle((width / 2, height / 2), height / 2, fill=255)
    Image.composite(retina, Image.new("RGB", (width, height)), disc).save(path, quality=90)


def load_naively(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


def seconds_to_load(load: Callable[[Path], Image.Image], path: Path) -> float:
    start = time.process_time()
    load(path).resize((TRAINING_SIZE, TRAINING_SIZE), Image.Resampling.BICUBIC)
    return time.process_time() - start


def report_decoding(folder: Path, repeats: int) -> None:
    print(f"| JPEG, to {TRAINING_SIZE} pixels | Size | Full decode | open_image | Speed-up |\n|---|---|---|---|---|")
    for width, height in CAMERA_SIZES:
        path = folder / "fundus.jpeg"
        write_fundus(path, width, height)
        loaders = (load_naively, partial(open_image, min_size=TRAINING_SIZE))
        naive, ours = np.median([[seconds_to_load(load, path) for load in loaders] for _ in range(repeats)], axis=0)
        size = path.stat().st_size / 1e6
        print(
            f"| {width} x {height} | {size:.1f} MB | {naive * 1e3:.0f} ms | {ours * 1e3:.0f} ms | {naive / ours:.1f}x |"
        )


def report_loader(folder: Path) -> None:
    """What one worker of training's loader gives: from files, and from the images that it has kept decoded."""
    import torch

    from hf_cbamr import load_benchmark
    from hf_cbamr.data.splits import read_column
    from hf_cbamr.models.loading import load_model
    from hf_cbamr.models.preprocessing import Preprocessor
    from hf_cbamr.training.collator import Collator

    torch.set_num_threads(1)
    _, processor = load_model(
        "resnet18", modality="image", output_names="a", image_size=TRAINING_SIZE, pretrained=False
    )
    write_fundus(folder / "0.jpeg", *CAMERA_SIZES[1])
    sources = {"10 megapixels": [shutil.copy(folder / "0.jpeg", folder / f"{row}.jpeg") for row in range(1, 33)]}
    if "HF_CBAMR_DATA" in os.environ:
        sources["UTKFace"] = read_column(load_benchmark("utkface")["test"], "image")[:512]
    print(f"| Images per second and core, at {TRAINING_SIZE} pixels | First epoch | Later epochs |\n|---|---|---|")
    for name, images in sources.items():
        collate = Collator(["pixel_values"], Preprocessor(processor, "light"), seed=0)
        speeds = []
        for _ in range(2):
            start = time.process_time()
            for first in range(0, len(images), 32):
                collate([{"image": image, "label": 0} for image in images[first : first + 32]])
            speeds.append(f"{len(images) / (time.process_time() - start):.0f}")
        print(f"| {name} | {' | '.join(speeds)} |")


def write_tree(folder: Path, files: int) -> None:
    """AgePrediction's layout. Bytes after the JPEG's end make each file distinct."""
    buffer = io.BytesIO()
    Image.new("RGB", (16, 16)).save(buffer, "JPEG")
    for age in range(1, 101):
        home = folder / "train" / f"{age:03d}"
        home.mkdir(parents=True)
        for index in range(age - 1, files, 100):
            (home / f"{index}.jpg").write_bytes(buffer.getvalue() + str(index).encode())


def index_tree(folder: Path) -> tuple[float, float, float]:
    """CPU seconds of the first and the second load, and the process's peak memory in MB."""
    from hf_cbamr import load_benchmark

    seconds = []
    for _ in range(2):
        start = time.process_time()
        load_benchmark("age_prediction", folder)
        seconds.append(time.process_time() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds[0], seconds[1], peak / 1e6


def report_scale(folder: Path, files: int) -> None:
    print("| Files | First load, CPU | Later loads, CPU | Peak memory, with imports |\n|---|---|---|---|")
    results = []
    for count in (files // 10, files):
        tree = folder / str(count)
        write_tree(tree, count)
        # A fresh process, so that the peak is this load's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            first, later, peak = pool.submit(index_tree, tree).result()
        results.append((first, later, peak))
        print(f"| {count:,} | {first:.1f} s | {later:.1f} s | {peak:.0f} MB |")
    print("| Ratio | " + " | ".join(f"{large / small:.1f}x" for small, large in zip(*results, strict=True)) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=230_000, help="files in the larger tree; 0 skips this part")
    parser.add_argument("--repeats", type=int, default=9, help="decodes of each JPEG")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_CBAMR_CACHE"] = os.path.join(scratch, "cache")
        report_decoding(Path(scratch), arguments.repeats)
        print()
        report_loader(Path(scratch))
        if arguments.files:
            print()
            report_scale(Path(scratch), arguments.files)


if __name__ == "__main__":
    main()
