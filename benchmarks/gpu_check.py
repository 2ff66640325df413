"""Check this machine's accelerator, or else its CPU, and print a table to paste into a bug report.

It needs no network: the pictures are generated, and the weights are random. Each check runs in a process of its own,
so that a crash in one leaves the others.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from _timing import print_table, time_in_turn, waiter
from PIL import Image
from training import BATCH, against_bare, bare_step
from transformers import pipeline

import hf_cbamr
from hf_cbamr import CBAMRConfig, CBAMRTrainer, Ranker, load_data, workflows
from hf_cbamr.models.devices import choose_device, default_workers, describe_hardware, gpu_precision
from hf_cbamr.models.loading import load_model


class Scale(NamedTuple):
    papers_model: str
    other_model: str
    image_size: int
    images: int
    steps: int
    timed_steps: int


FOR_A_CPU = Scale("rexnet_100", "convnext_atto", image_size=32, images=240, steps=2, timed_steps=6)
FOR_AN_ACCELERATOR = Scale("rexnet_200", "convnext_tiny", image_size=224, images=1500, steps=20, timed_steps=100)

ROOT = Path(__file__).parents[1]
MOST_SECONDS = 570
DEVICE = choose_device(None)
IS_CPU = DEVICE.type == "cpu"
SCALE = FOR_A_CPU if IS_CPU else FOR_AN_ACCELERATOR


def write_pictures(folder: Path) -> None:
    rng = np.random.default_rng(0)
    side = SCALE.image_size + 32
    for row in range(SCALE.images):
        label = row % 3
        home = folder / "photos" / str(label)
        home.mkdir(parents=True, exist_ok=True)
        blocks = rng.normal((80 + 40 * label, 120, 120), 40, (8, 8, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(blocks).resize((side, side)).save(home / f"{row}.jpg")


def pictures_in(folder: Path) -> list[str]:
    return sorted(str(path) for path in (folder / "photos").glob("*/*"))


def device_tests(folder: Path) -> str:
    imports = "sys, pytest, support.simulated_device" if IS_CPU else "sys, pytest"
    code = f"import {imports}; sys.exit(pytest.main(sys.argv[1:]))"
    flags = ["devices/on_accelerator.py", "-q", "--tb=line", "-p", "no:cacheprovider"]
    done = subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT / "tests", capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout[-2000:] or done.stderr[-2000:])
    summary = done.stdout.splitlines()[-1]
    return f"{summary}, on a simulated device" if IS_CPU else summary


def train(preset: str, precision: str, folder: Path) -> str:
    if precision == "fp16" and IS_CPU:
        return "not run: a CPU does not train in fp16"
    if precision == "bf16" and DEVICE.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "not run: this GPU has no bf16"
    options = {"preset": preset, "pretrained": False, "image_size": SCALE.image_size, "target_fpr": 0.2}
    options[precision] = True
    if preset == "auto":
        options |= {"model": SCALE.other_model, "time_budget": 0.7}
    else:
        options |= {"model": SCALE.papers_model, "max_steps": SCALE.steps}
    if IS_CPU:  # where bf16 may be emulated
        options |= {"per_device_train_batch_size": 4, "max_steps": SCALE.steps}
    results = workflows.train(folder / "photos", output_dir=folder / f"{preset}-{precision}", **options)
    assert results and results.calibration and results.calibration.certified.all()

    paths = pictures_in(folder)[:: SCALE.images // 16]
    on_device = Ranker.from_pretrained(results.ranker.folder, device=DEVICE).score(paths)
    on_cpu = Ranker.from_pretrained(results.ranker.folder, device="cpu").score(paths)
    gap = np.abs(on_device - on_cpu).max()
    margin = results.calibration.margin
    if gap > margin:
        raise SystemExit(f"the scores differ from the CPU's by {gap:.1e}, over the margin of {margin:.1e}")
    steps = results.run.settings["steps"]
    return f"certified after {steps} steps; {gap:.1e} from the CPU's scores, margin {margin:.1e}"


def small_model() -> tuple:
    return load_model("resnet18", modality="image", output_names="ab", image_size=SCALE.image_size, pretrained=False)


def training_speed(folder: Path) -> str:
    machine = CBAMRConfig()
    is_bf16 = "bf16" in gpu_precision(machine)
    args = CBAMRConfig(
        str(folder),
        max_steps=SCALE.timed_steps,
        per_device_train_batch_size=BATCH,
        bf16=is_bf16,
        dataloader_num_workers=default_workers(machine),
        dataloader_drop_last=True,
        save_strategy="no",
    )
    model, processor = small_model()
    trainer = CBAMRTrainer(model, args, None, load_data(folder / "photos")["train"], None, processor)
    bare = bare_step(timm.create_model("resnet18", num_classes=6), SCALE.image_size, str(DEVICE), is_bf16)
    own, theirs, ratio = against_bare(trainer, bare, str(DEVICE))
    return f"{own} images a second, the bare ResNet-18 {theirs}: {ratio}"


def prediction_speed(folder: Path) -> str:
    Ranker(*small_model(), labels=["0", "1", "2"]).save_pretrained(folder / "plain")
    paths = pictures_in(folder)[:256]
    classify = pipeline("image-classification", str(folder / "plain"), device=DEVICE)
    calls = {"ours": Ranker.from_pretrained(folder / "plain").predict, "theirs": classify}
    rivals = {name: partial(call, paths, batch_size=32) for name, call in calls.items()}
    ours, theirs = time_in_turn(rivals, 2, waiter(str(DEVICE))).values()
    return f"{len(paths) / ours:.0f} images a second, {theirs / ours:.2f} times `pipeline`"


CHECKS = {
    "Device tests": device_tests,
    "The paper's recipe in bf16": partial(train, "default", "bf16"),
    "The paper's recipe in fp16": partial(train, "default", "fp16"),
    "`auto` in bf16": partial(train, "auto", "bf16"),
    "`auto` in fp16": partial(train, "auto", "fp16"),
    "Training": training_speed,
    "Prediction": prediction_speed,
}


def run_apart(name: str, folder: Path, seconds: float) -> tuple[str, str]:
    """A check's outcome and details."""
    print(f"Checking: {name}", file=sys.stderr)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_CBAMR_CACHE": str(folder / "cache")}
    command = [sys.executable, __file__, "--check", name, "--folder", folder]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=max(seconds, 1))
    except subprocess.TimeoutExpired:
        return "FAILED", "the ten minutes were over"
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        return "FAILED", lines[-1][:200]
    details = done.stdout.splitlines()[-1]
    if details.startswith("not run"):
        return "skipped", details
    return "passed", details


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.check:
        print("\n" + CHECKS[args.check](args.folder))
        return
    end = time.monotonic() + MOST_SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_pictures(folder)
        table = [[name, *run_apart(name, folder, end - time.monotonic())] for name in CHECKS]
    system = f"{platform.system()}, Python {platform.python_version()}"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "timm"))
    print(f"{describe_hardware(DEVICE)}; {system}; hf-cbamr {hf_cbamr.__version__}, {libraries}\n")
    print_table(["Check", "Outcome", "Details"], table)
    if any(outcome == "FAILED" for _, outcome, _ in table):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
