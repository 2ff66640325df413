"""Fit a run to the machine that it is on."""

import os
import platform
import time
import warnings
from pathlib import Path

import psutil
import torch
from transformers import TrainingArguments

from ..models.head import evaluating
from .trainer import CBAMRTrainer

_SLOW_RUN_HOURS = 12
_STEP_COST_IN_FORWARDS = 3


def _usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def set_threads(args: TrainingArguments, num_threads: int | None) -> None:
    """`accelerate launch` limits a process to one thread, which suits a GPU and leaves a CPU's other cores idle."""
    launched = "ACCELERATE_DYNAMO_BACKEND" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if num_threads is None and launched and args.device.type == "cpu":
        num_threads = max(1, _usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if num_threads is not None:
        if num_threads < 1:
            raise ValueError(f"num_threads must be at least 1, but is {num_threads}.")
        torch.set_num_threads(num_threads)


def default_workers(args: TrainingArguments) -> int:
    """Loader processes: none on a CPU, where they would only take cores from the model."""
    if args.device.type == "cpu":
        return 0
    return min(8, max(0, _usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def has_bf16_units(args: TrainingArguments) -> bool:
    """Whether the run is on a CPU with bf16 instructions. Without them, bf16 is slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return args.device.type == "cpu" and any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16"))


def describe_hardware(device: torch.device, num_processes: int = 1) -> str:
    if device.type == "cuda":
        return f"{num_processes} x {torch.cuda.get_device_name(device)}"
    if device.type != "cpu":
        return f"{num_processes} x {device.type}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    return f"{num_processes * torch.get_num_threads()} thread(s) of {name or 'a CPU'}, no GPU"


def warn_if_slow(trainer: CBAMRTrainer) -> None:
    """Time a forward pass, and warn if the whole run would hold a CPU for more than half a day."""
    args = trainer.args
    if args.device.type != "cpu":
        return
    with evaluating(trainer.model):
        for _ in range(2):  # the first pass warms up
            start = time.perf_counter()
            logits, _ = trainer._forward(trainer.model, trainer._example)
    seconds_per_row = _STEP_COST_IN_FORWARDS * (time.perf_counter() - start) / len(logits)
    rows = len(trainer.train_dataset) * args.num_train_epochs / args.world_size
    if args.max_steps > 0:
        rows = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps
    if (hours := seconds_per_row * rows / 3600) > _SLOW_RUN_HOURS:
        warnings.warn(
            f"There is no GPU, and this run will take at least {hours / 24:.1f} days on this CPU. For minutes instead, "
            "stop it and add --preset fast.",
            stacklevel=2,
        )
