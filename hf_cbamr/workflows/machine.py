"""Fit a run to the machine that it is on."""

import os
import platform
import re
import shutil
import subprocess
import time
import warnings
from contextlib import suppress
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainingArguments

from ..inference.scorer import Scorer, score_all
from ..models.cpu_routes import cpu_capabilities

_SLOW_RUN_HOURS = 12
_STEP_COST_IN_FORWARDS = 3


def _usable_cores() -> int:
    """Physical cores where Linux tells them: a second thread on a core only slows torch."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = {path.read_text() for path in Path("/sys/devices/system/cpu").glob("cpu*/topology/core_cpus")}
    return min(allowed, len(cores) or allowed)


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
    return args.device.type == "cpu" and any(cpu_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))


def gpu_precision(args: TrainingArguments) -> dict[str, bool]:
    """Mixed precision on a GPU, unless `accelerate config` has chosen one."""
    if args.device.type != "cuda" or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        return {}
    return {"bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16": True}


def warn_of_unusable_gpu(args: TrainingArguments, wants_cpu: bool) -> None:
    is_hidden = (
        wants_cpu
        or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    )
    if args.device.type == "cpu" and not is_hidden and (tool := shutil.which("nvidia-smi")):
        with suppress(OSError, subprocess.TimeoutExpired):
            if gpus := re.findall(
                r"^GPU \d+: ([^(]+) ",
                subprocess.run([tool, "-L"], capture_output=True, text=True, timeout=10).stdout,
                re.M,
            ):
                cause = (
                    f"built for CUDA {torch.version.cuda}, which the driver may be too old for"
                    if torch.version.cuda
                    else "built without CUDA"
                )
                warnings.warn(
                    f"This machine has a GPU ({gpus[0]}), but the run is on the CPU: torch {torch.__version__} "
                    f"is {cause}. Install the build for your driver from pytorch.org.",
                    stacklevel=2,
                )


def describe_hardware(device: torch.device, num_processes: int = 1) -> str:
    if device.type == "cuda":
        return f"{num_processes} x {torch.cuda.get_device_name(device)}"
    if device.type != "cpu":
        return f"{num_processes} x {device.type}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    return f"{num_processes * torch.get_num_threads()} thread(s) of {name or 'a CPU'}, no GPU"


def warn_if_slow(scorer: Scorer, rows: Dataset, args: TrainingArguments) -> None:
    """Time a forward pass, and warn if the whole run would hold a CPU for more than half a day."""
    if args.device.type != "cpu":
        return
    sample = rows.select(range(min(len(rows), 8)))
    for _ in range(2):  # the first pass warms up
        start = time.perf_counter()
        score_all(scorer, sample, progress=False)
    seconds_per_row = _STEP_COST_IN_FORWARDS * (time.perf_counter() - start) / len(sample)
    seen = len(rows) * args.num_train_epochs / args.world_size
    if args.max_steps > 0:
        seen = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps
    if (hours := seconds_per_row * seen / 3600) > _SLOW_RUN_HOURS:
        warnings.warn(
            f"There is no GPU, and this run will take at least {hours / 24:.1f} days on this CPU. For minutes instead, "
            "stop it and add --preset fast.",
            stacklevel=2,
        )
