import os

import pytest

from hf_cbamr.models import cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slice/unit", {"slice/unit/cpu.max": "150000 100000", "slice/cpu.max": "max 100000"}),
        ("0::/slice/unit", {"slice/unit/cpu.max": "500000 100000", "slice/cpu.max": "200000 100000"}),
        ("3:memory:/other\n2:cpu,cpuacct:/unit", {"cpu/unit/cpu.cfs_quota_us": "2", "cpu/unit/cpu.cfs_period_us": "1"}),
    ],
)
def test_the_smallest_quota_from_the_own_group_up_counts(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(cores, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert cores.usable_cores() == 2
