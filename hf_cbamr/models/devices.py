"""All that the package knows of devices: choosing one, its precision and its threads."""

import os
import platform
import re
import shutil
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import PreTrainedModel, TrainingArguments


@cache
def cpu_capabilities() -> dict[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch do not tell


def choose_device(device: str | torch.device | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = torch.device(device or accelerator or "cpu")
    except RuntimeError:
        chosen = None
    count = torch.accelerator.device_count() if accelerator else 0
    available = ["cpu", *(f"{accelerator.type}:{index}" for index in range(count) if accelerator)]
    if chosen is None or (chosen.type != "cpu" and f"{chosen.type}:{chosen.index or 0}" not in available):
        raise ValueError(f"The device {device!r} is not available. This machine has {', '.join(available)}.")
    return chosen


class _ExactFloat32:
    """torch's switches are for the whole process, so they are put back only when the last overlapping call ends."""

    def __init__(self) -> None:
        self._lock, self._calls, self._before = threading.Lock(), 0, list[tuple[Any, str]]()

    @contextmanager
    def __call__(self, device: torch.device) -> Iterator[None]:
        """cuDNN rounds float32 to 10 bits by default, and some CPUs to 7 after `set_float32_matmul_precision`.

        That would move scores across thresholds that were set without it.
        """
        with self._lock:
            self._calls += 1
            self._switch_off(device)
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                while self._before and not self._calls:
                    flags, precision = self._before.pop()
                    flags.fp32_precision = precision

    def _switch_off(self, device: torch.device) -> None:
        backends: Any = torch.backends
        if device.type == "cuda":
            children, others, exact = [backends.cudnn], [backends.cudnn.conv, backends.cuda.matmul], ["ieee"]
        else:
            children, others, exact = [backends.mkldnn.conv, backends.mkldnn.matmul], [], ["ieee", "none"]
        for flags in (*children, *others):
            if (precision := flags.fp32_precision) not in exact:
                # A flag that is not set reads as its parent's, and writing that value back would set it for good.
                inherits = flags in children and precision == backends.fp32_precision
                self._before.append((flags, "none" if inherits else precision))
                flags.fp32_precision = "ieee"


without_tf32 = _ExactFloat32()


def without_hub_kernels(model: Any) -> None:
    """By default, transformers swaps layers for native code that it downloads. Only USE_HUB_KERNELS=1 asks for that."""
    if os.environ.get("USE_HUB_KERNELS", "").upper() not in ("1", "YES", "TRUE", "ON"):
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part.use_kernels and not part.kernel_config:
                part.use_kernels = False


@cache
def _usable_cores() -> int:
    """Physical cores where Linux tells them: a second thread on a core only slows torch."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = {path.read_text() for path in Path("/sys/devices/system/cpu").glob("cpu*/topology/core_cpus")}
    return min(allowed, len(cores) or allowed)


def _own_cores() -> int:
    return max(1, _usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def decoding_threads(device: torch.device) -> int:
    """On a CPU they compete with the model for cores. An accelerator leaves them all, whatever torch's own number."""
    return min(8, max(1, torch.get_num_threads() // 4) if device.type == "cpu" else _own_cores())


def set_threads(num_threads: int | None = None) -> None:
    """`accelerate launch` limits a process to one thread, which leaves the other cores idle."""
    launched = "ACCELERATE_DYNAMO_BACKEND" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if num_threads is None and launched:
        num_threads = _own_cores()
    if num_threads is not None:
        if num_threads < 1:
            raise ValueError(f"num_threads must be at least 1, but is {num_threads}.")
        torch.set_num_threads(num_threads)


def start_processes() -> None:
    """Join the processes of a launcher, each with a device and its share of the cores."""
    PartialState(cpu=not torch.accelerator.is_available())
    set_threads()


def default_workers(args: TrainingArguments) -> int:
    """Loader processes: none on a CPU, where they would only take cores from the model."""
    if args.device.type == "cpu":
        return 0
    return min(8, _own_cores() - 1)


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
