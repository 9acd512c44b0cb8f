"""How many cores and how much memory a run may really use."""

import math
import os
from typing import NamedTuple

import psutil

from tfa_ext import console
from tfa_ext.errors import check_float
from tfa_ext.supervision import status
from tfa_ext.supervision.memory.cgroups import Cgroups
from tfa_ext.supervision.process import tree

LIMIT_SETTING = "train_eval.memory_limit_gb"
DOES_NOT_FIT = "The run does not fit in memory."
THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")  # else the host's cores
MARGIN_FRACTION = 0.05
MIN_MARGIN_BYTES = 128 * 2**20


class MemoryLimit(NamedTuple):
    """What the whole process tree may use, and what sets that limit."""

    bytes: int
    source: str

    @property
    def usable(self) -> int:
        """The most that a plan may take. Above it the memory guard stops the run."""
        return max(0, self.bytes - max(MIN_MARGIN_BYTES, int(self.bytes * MARGIN_FRACTION)))

    def __str__(self) -> str:
        return f"{console.format_bytes(self.bytes)} ({self.source})"


def cpu_limit(*, cgroups: Cgroups | None = None) -> int:
    """Returns the number of cores that affinity and the container's quota allow, at least 1."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = (cgroups or Cgroups()).cpu_quota()
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def memory_limit(
    limit_gb: float | None = None, *, cgroups: Cgroups | None = None, own_bytes: int | None = None
) -> MemoryLimit:
    """Returns what this process tree may use in all, what it already uses included.

    Args:
        limit_gb: the user's own limit, in GiB.
        cgroups: the control groups to read; by default those of this process.
        own_bytes: the tree's resident memory, if the caller has just measured it.
    """
    if own_bytes is None:
        own_bytes = tree.total_rss(tree.measure(tree.family(status.current.run_pid)))
    limits = [MemoryLimit(psutil.virtual_memory().available + own_bytes, "available RAM")]
    headroom = (cgroups or Cgroups()).memory_headroom()
    if headroom is not None:
        limits.append(MemoryLimit(headroom + own_bytes, "container limit"))
    if limit_gb is not None:
        limits.append(MemoryLimit(limit_in_bytes(limit_gb), LIMIT_SETTING))
    return min(limits)


def limit_in_bytes(limit_gb: float) -> int:
    """Checks a value of `train_eval.memory_limit_gb` and returns it in bytes."""
    gibibytes = check_float(LIMIT_SETTING, limit_gb, low_open=True)
    return math.ceil(min(gibibytes, 2**30) * 2**30)
