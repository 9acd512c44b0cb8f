"""CPU and memory limits, read from imitation control groups."""

import os
from types import SimpleNamespace

import psutil
import pytest

from tfa_ext.supervision.memory import limits
from tfa_ext.supervision.memory.cgroups import Cgroups

GIB = 2**30
V2 = {
    "proc/self/cgroup": "0::/pod/job",
    "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 4 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\ninactive_file {GIB}\nactive_file {GIB}",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/job/memory.max": "max",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/",
    "proc/self/mountinfo": (
        "31 25 0:27 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "32 25 0:28 /docker/abc /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
    ),
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 300000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
}
V1_UNLIMITED = V1 | {
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Builds control groups on a host with 16 cores and 32 GiB available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=32 * GIB))

    def build(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return Cgroups(tmp_path)

    return build


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        (V2, 3, (3 * GIB, "container limit")),
        (V1, 3, (3 * GIB, "container limit")),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "20000 100000"}, 1, (3 * GIB, "container limit")),
        (V2 | {"sys/fs/cgroup/pod/memory.high": 3 * GIB}, 3, (2 * GIB, "container limit")),
        (V1_UNLIMITED, 16, (33 * GIB, "available RAM")),
        ({}, 16, (33 * GIB, "available RAM")),
    ],
    ids=["v2 parent", "v1", "under one core", "throttled", "v1 unlimited", "no groups"],
)
def test_the_tightest_limit_wins(machine, files, cores, memory):
    cgroups = machine(files)
    assert limits.cpu_limit(cgroups=cgroups) == cores
    assert limits.memory_limit(cgroups=cgroups, own_bytes=GIB) == memory


def test_the_users_limit_can_only_lower_it(machine):
    cgroups = machine(V2)
    assert limits.memory_limit(0.5, cgroups=cgroups, own_bytes=GIB) == (
        GIB // 2,
        "train_eval.memory_limit_gb",
    )
    assert limits.memory_limit(100, cgroups=cgroups, own_bytes=GIB).bytes == 3 * GIB
