"""All that the package knows of devices: choosing one, its precision and its threads."""

import os
import platform
import re
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from transformers import PreTrainedModel, TrainingArguments

from .cores import usable_cores

_MOST_DECODERS = 8


@cache
def cpu_capabilities() -> dict[str, Any]:
    if not hasattr(torch.cpu, "get_capabilities"):  # older releases of torch do not tell
        return {}
    return dict(torch.cpu.get_capabilities())


def choose_device(device: str | int | torch.device | None) -> torch.device:
    """The device that was asked for, or by default the accelerator. A number is one of the accelerator's devices."""
    if device is None:
        return _default_device()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if accelerator:
        available += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    # Names are compared before torch reads them, as it takes cuda:256 for cuda:0.
    name = str(device).strip().lower()
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    if accelerator and name.isdecimal():
        name = f"{accelerator.type}:{name}"
    if name not in available and f"{name}:0" not in available:
        raise ValueError(f"The device {device!r} is not available. This machine has {', '.join(available)}.")
    return torch.device(name)


def require_device(current: torch.device, wanted: str | int | torch.device | None) -> None:
    """For a model that its owner has placed, and that is not ours to move."""
    if wanted is None:
        return
    chosen = choose_device(wanted)
    if chosen.type != current.type or chosen.index not in (None, current.index):
        raise ValueError(
            f"The ranker is on {current}, but the device {wanted!r} was asked for. Pass its folder instead, or load it "
            f"with Ranker.from_pretrained(folder, device={wanted!r})."
        )


def _default_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or _is_launched_on_cpu():
        return torch.device("cpu")
    return accelerator


def _is_launched_on_cpu() -> bool:
    """By `accelerate launch --cpu`, or by the same choice in `accelerate config`."""
    return parse_flag_from_env("ACCELERATE_USE_CPU")


class _ExactFloat32:
    """torch's switches are for the whole process, so they are put back only when the last overlapping call ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._before: list[tuple[Any, str]] = []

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
            self._make_exact(backends.cudnn, may_inherit=True)
            self._make_exact(backends.cudnn.conv, may_inherit=False)
            self._make_exact(backends.cuda.matmul, may_inherit=False)
            return
        for flags in (backends.mkldnn.conv, backends.mkldnn.matmul):
            if flags.fp32_precision != "none":  # which on a CPU is exact
                self._make_exact(flags, may_inherit=True)

    def _make_exact(self, flags: Any, *, may_inherit: bool) -> None:
        backends: Any = torch.backends
        precision = flags.fp32_precision
        if precision == "ieee":
            return
        # A flag that is not set reads as its parent's, and writing that value back would set it for good.
        if may_inherit and precision == backends.fp32_precision:
            precision = "none"
        self._before.append((flags, precision))
        flags.fp32_precision = "ieee"


without_tf32 = _ExactFloat32()


def without_hub_kernels(model: Any) -> None:
    """By default, transformers swaps layers for native code that it downloads. Only USE_HUB_KERNELS=1 asks for that."""
    if os.environ.get("USE_HUB_KERNELS", "").upper() not in ("1", "YES", "TRUE", "ON"):
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part.use_kernels and not part.kernel_config:
                part.use_kernels = False


def _own_cores() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def decoding_threads(device: torch.device) -> int:
    """On a CPU they compete with the model for cores. An accelerator leaves them all, whatever torch's own number."""
    if device.type != "cpu":
        return min(_MOST_DECODERS, _own_cores())
    return min(_MOST_DECODERS, max(1, torch.get_num_threads() // 4))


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
    PartialState(cpu=_default_device().type == "cpu")
    set_threads()


def default_workers(args: TrainingArguments) -> int:
    """Loader processes: none on a CPU, where they would only take cores from the model."""
    if args.device.type == "cpu":
        return 0
    return min(_MOST_DECODERS, _own_cores() - 1)


def has_bf16_units(args: TrainingArguments) -> bool:
    """Whether the run is on a CPU with bf16 instructions. Without them, bf16 is slower than float32."""
    return args.device.type == "cpu" and any(cpu_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))


def gpu_precision(args: TrainingArguments) -> dict[str, bool]:
    """Mixed precision on a GPU, unless `accelerate config` has chosen one."""
    if args.device.type != "cuda" or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        return {}
    return {"bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16": True}


def warn_of_unusable_gpu(args: TrainingArguments, wants_cpu: bool) -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if args.device.type != "cpu" or wants_cpu or is_hidden or _is_launched_on_cpu():
        return
    gpus = _installed_gpus()
    if not gpus:
        return
    cause = "built without CUDA"
    if torch.version.cuda:
        cause = f"built for CUDA {torch.version.cuda}, which the driver may be too old for"
    warnings.warn(
        f"This machine has a GPU ({gpus[0]}), but the run is on the CPU: torch {torch.__version__} "
        f"is {cause}. Install the build for your driver from pytorch.org.",
        stacklevel=2,
    )


def _installed_gpus() -> list[str]:
    """The names that NVIDIA's driver lists, whether or not torch can use them."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"^GPU \d+: ([^(]+) ", listing, re.MULTILINE)


def describe_hardware(device: torch.device, num_processes: int = 1) -> str:
    if device.type == "cuda":
        return f"{num_processes} x {torch.cuda.get_device_name(device)}"
    if device.type != "cpu":
        return f"{num_processes} x {device.type}"
    return f"{num_processes * torch.get_num_threads()} thread(s) of {_processor_name()}, no GPU"


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.split(":")[1].strip()
    return platform.processor() or "a CPU"
