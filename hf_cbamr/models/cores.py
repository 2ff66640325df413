"""How many cores this process may use. It needs no torch."""

import math
import os
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_CONTROL_GROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Within the process's affinity and its control groups' quotas. A second thread on a core only slows a model."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    physical = {_read(_CPUS / f"cpu{cpu}/topology/core_cpus") or cpu for cpu in allowed}
    return min([len(physical), *_quotas()])


def requested_threads() -> int | None:
    """What OMP_NUM_THREADS asks for. It may list a number for each level of nesting, and the first is the outermost."""
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) > 0 else None


def _quotas() -> list[int]:
    """The cores' worth of time that each control group grants, from the process's own up to the root."""
    groups = {Path()}
    for line in _read(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups |= {own, *own.parents}
    quotas = [_quota_of(group) for group in groups]
    return [quota for quota in quotas if quota is not None]


def _quota_of(group: Path) -> int | None:
    """From version 2 or 1 of the group's files."""
    limit = _read(_CONTROL_GROUP / group / "cpu.max").split()
    if not limit:
        limit = [_read(_CONTROL_GROUP / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    if not all(number.isdecimal() for number in limit):
        return None
    return math.ceil(int(limit[0]) / int(limit[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
