"""Finds the processes of a run and measures their resident memory."""

import collections
import contextlib
import os
import sys
from collections.abc import Container
from typing import NamedTuple

import psutil

# Far cheaper than psutil's scan of every process on the machine, where the kernel offers it.
_PROC_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_GONE = (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess)
_NOT_OURS = (PermissionError, psutil.AccessDenied)


class Usage(NamedTuple):
    """Resident bytes of one process: now, and at most so far."""

    rss: int
    peak: int


def family(root: int, *, without: Container[int] = ()) -> list[int]:
    """Returns the ids of `root` and its descendants, parents first, leaving out some branches."""
    children = _listed_children if _PROC_LISTS_CHILDREN else _scan_for_children(root).__getitem__
    pids = [root]
    for pid in pids:
        pids.extend(child for child in children(pid) if child not in without and child not in pids)
    return pids


def children_of_thread(pid: int, thread_id: int) -> list[int]:
    """Returns the processes that one thread started. Empty where the system does not say."""
    try:
        return [int(word) for word in _read(f"/proc/{pid}/task/{thread_id}/children").split()]
    except _GONE + _NOT_OURS:
        return []


def measure(pids: list[int]) -> dict[int, Usage]:
    """Returns the usage of those of `pids` that are still there."""
    usages = {}
    for pid in pids:
        try:
            usages[pid] = _usage(pid)
        except _GONE + _NOT_OURS:
            continue
    return usages


def total_rss(usages: dict[int, Usage]) -> int:
    """Returns the resident bytes of all the processes together."""
    return sum(usage.rss for usage in usages.values())


def _scan_for_children(root: int) -> dict[int, list[int]]:
    children = collections.defaultdict(list)
    with contextlib.suppress(*_GONE):
        for process in psutil.Process(root).children(recursive=True):
            with contextlib.suppress(*_GONE, *_NOT_OURS):
                children[process.ppid()].append(process.pid)
    return children


def _listed_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except _GONE + _NOT_OURS:
        return []
    return [child for thread in threads for child in children_of_thread(pid, int(thread))]


def _usage(pid: int) -> Usage:
    if sys.platform == "linux":
        status = _read(f"/proc/{pid}/status")
        rss = _status_bytes(status, b"VmRSS:")
        peak = _status_bytes(status, b"VmHWM:")
    elif sys.platform == "win32":
        info = psutil.Process(pid).memory_info()
        rss, peak = info.rss, info.peak_wset
    else:
        import resource

        rss = psutil.Process(pid).memory_info().rss
        # Only one's own high-water mark can be read. macOS gives it in bytes.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if pid == os.getpid() else 0
    return Usage(rss, max(rss, peak))


def _status_bytes(status: bytes, key: bytes) -> int:
    rest = status.partition(key)[2]  # a zombie has no memory lines
    return int(rest.split(maxsplit=1)[0]) * 1024 if rest else 0


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
