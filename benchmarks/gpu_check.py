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

import numpy as np
import timm
import torch
from _timing import print_table, time_in_turn, waiter
from PIL import Image
from training import BATCH, against_bare, bare_step
from transformers import pipeline

from hf_cbamr import CBAMRConfig, CBAMRTrainer, Ranker, load_data, workflows
from hf_cbamr.models.devices import choose_device, default_workers, describe_hardware, gpu_precision
from hf_cbamr.models.loading import load_model

DEVICE, ROOT, SECONDS = choose_device(None), Path(__file__).parents[1], 570
IS_CPU = DEVICE.type == "cpu"
PAPERS_MODEL, OTHER_MODEL = ("rexnet_100", "convnext_atto") if IS_CPU else ("rexnet_200", "convnext_tiny")
SIZE, IMAGES, STEPS = (32, 240, 3) if IS_CPU else (224, 1500, 20)


def write_pictures(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for row in range(IMAGES):
        (home := folder / "photos" / str(label := row % 3)).mkdir(parents=True, exist_ok=True)
        blocks = rng.normal((80 + 40 * label, 120, 120), 40, (8, 8, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(blocks).resize((SIZE + 32,) * 2).save(home / f"{row}.jpg")


def device_tests(folder: Path) -> str:
    code = f"import sys, pytest{', support.simulated_device' * IS_CPU}; sys.exit(pytest.main(sys.argv[1:]))"
    flags = ["devices/on_accelerator.py", "-q", "--tb=line", "-p", "no:cacheprovider"]
    done = subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT / "tests", capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout[-2000:])
    return done.stdout.splitlines()[-1] + ", on a simulated device" * IS_CPU


def train(preset: str, precision: str, folder: Path) -> str:
    if precision == "fp16" and IS_CPU:
        return "not run: a CPU does not train in fp16"
    if precision == "bf16" and DEVICE.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "not run: this GPU has no bf16"
    own = (
        {"model": OTHER_MODEL, "time_budget": 0.7} if preset == "auto" else {"model": PAPERS_MODEL, "max_steps": STEPS}
    )
    options = {"preset": preset, "pretrained": False, "image_size": SIZE, "target_fpr": 0.2, precision: True}
    if IS_CPU:  # where bf16 may be emulated
        options |= {"per_device_train_batch_size": 4, "max_steps": 2}
    results = workflows.train(folder / "photos", output_dir=folder / f"{preset}-{precision}", **options | own)
    assert results and results.calibration and results.calibration.certified.all()
    paths = sorted((folder / "photos").glob("*/*"))[:: IMAGES // 16]
    there, here = (Ranker.from_pretrained(results.ranker.folder, device=one).score(paths) for one in (DEVICE, "cpu"))
    gap, margin = np.abs(there - here).max(), results.calibration.margin
    if gap > margin:
        raise SystemExit(f"the scores differ from the CPU's by {gap:.1e}, over the margin of {margin:.1e}")
    return (
        f"certified after {results.run.settings['steps']} steps; {gap:.1e} from the CPU's scores, margin {margin:.1e}"
    )


def training_speed(folder: Path) -> str:
    machine, rows = CBAMRConfig(), load_data(folder / "photos")["train"]
    is_bf16, workers = "bf16" in gpu_precision(machine), default_workers(machine)
    options = {"per_device_train_batch_size": BATCH, "dataloader_drop_last": True, "save_strategy": "no"}
    args = CBAMRConfig(str(folder), max_steps=2 * STEPS, bf16=is_bf16, dataloader_num_workers=workers, **options)
    model, processor = load_model("resnet18", modality="image", output_names="ab", image_size=SIZE, pretrained=False)
    bare = bare_step(timm.create_model("resnet18", num_classes=6), SIZE, str(DEVICE), is_bf16)
    own, theirs, ratio = against_bare(CBAMRTrainer(model, args, None, rows, None, processor), bare, str(DEVICE))
    return f"{own} images a second, the bare ResNet-18 {theirs}: {ratio}"


def prediction_speed(folder: Path) -> str:
    parts = load_model("resnet18", modality="image", output_names="ab", image_size=SIZE, pretrained=False)
    Ranker(*parts, labels=["0", "1", "2"]).save_pretrained(folder / "plain")
    paths = [str(path) for path in sorted((folder / "photos").glob("*/*"))[:256]]
    classify = pipeline("image-classification", str(folder / "plain"), device=DEVICE)
    calls = {"ours": Ranker.from_pretrained(folder / "plain").predict, "theirs": classify}
    rivals = {name: partial(call, paths, batch_size=32) for name, call in calls.items()}
    ours, theirs = time_in_turn(rivals, 2, waiter(str(DEVICE))).values()
    return f"{len(paths) / ours:.0f} images a second, {theirs / ours:.2f} times `pipeline`"


CHECKS = {
    "Device tests": device_tests,
    **{
        f"{name} in {precision}": partial(train, preset, precision)
        for name, preset in (("The paper's recipe", "default"), ("`auto`", "auto"))
        for precision in ("bf16", "fp16")
    },
    "Training": training_speed,
    "Prediction": prediction_speed,
}


def run_apart(name: str, folder: Path, seconds: float) -> tuple[str, str]:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_CBAMR_CACHE": str(folder / "cache")}
    try:
        command = [sys.executable, __file__, "--check", name, "--folder", folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=max(seconds, 1))
    except subprocess.TimeoutExpired:
        return "FAILED", "the ten minutes were over"
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        return "FAILED", (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:200]
    found = done.stdout.splitlines()[-1]
    return "skipped" if found.startswith("not run") else "passed", found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).check:
        return print("\n" + CHECKS[args.check](args.folder))
    end = time.monotonic() + SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        write_pictures(folder := Path(scratch))
        table = [[name, *run_apart(name, folder, end - time.monotonic())] for name in CHECKS]
    versions = ", ".join(f"{name} {version(name)}" for name in ("hf-cbamr", "torch", "transformers", "timm"))
    print(f"{describe_hardware(DEVICE)}; {platform.system()}, Python {platform.python_version()}; {versions}\n")
    print_table(["Check", "Outcome", "Details"], table)
    raise SystemExit(any(outcome == "FAILED" for _, outcome, _ in table))


if __name__ == "__main__":
    main()
