"""Estimates the memory of a batch of environments from one copy."""

import ctypes
import dataclasses
import gc
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tfa_ext.environments import definition as definition_lib
from tfa_ext.environments import in_process, source
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.supervision.process import tree

_KIB, _MIB = 2**10, 2**20
_ATARI_THREAD_BYTES = _MIB
_SMALL_COPY_BYTES = 32 * _KIB  # Below this, resident memory is too coarse to tell.
_OBJECT_BYTES = 64  # a typical Python object
_MARGIN = 1.15  # for pages that an environment touches only once it is stepped
_SLACK_BYTES = 4 * _MIB  # the allocator's, in each process


class Measurement(NamedTuple):
    """What building one environment showed."""

    layout: layout_lib.Layout
    copy_bytes: int  # what each copy adds
    process_bytes: int  # the rest of the process: Python, and the environment's libraries


@dataclasses.dataclass(frozen=True)
class BatchCost:
    """Bytes that a batch takes for each environment, and for each of its workers or threads."""

    per_env: int
    per_worker: int
    num_workers: int

    def resident_bytes(self, num_envs: int) -> int:
        workers = min(self.num_workers, num_envs)
        return _SLACK_BYTES + num_envs * self.per_env + workers * self.per_worker

    @classmethod
    def of_native_atari(
        cls, layout: layout_lib.Layout, row_bytes: int, num_threads: int
    ) -> "BatchCost":
        return cls(row_bytes + _buffer_bytes(layout, 3), _ATARI_THREAD_BYTES, num_threads)

    @classmethod
    def of_measured(cls, measured: Measurement, num_workers: int) -> "BatchCost":
        # From a worker, a frame is also pickled, queued, received, unpickled and joined.
        buffers = _buffer_bytes(measured.layout, 7 if num_workers else 2)
        raw = sum(
            math.prod(leaf.raw_shape) * leaf.raw_dtype.itemsize for leaf in measured.layout.leaves
        )
        per_env = int(measured.copy_bytes * _MARGIN) + raw + buffers
        return cls(per_env, measured.process_bytes + _SLACK_BYTES, num_workers)


def measure(
    definition: definition_lib.Definition,
    seeds: Mapping[int, int],
    poll: Callable[[int | None], None],
) -> Measurement:
    """Builds, resets and closes one environment.

    The first copy in a process also pays for imports and caches. So where it seems costly, and
    where freed memory can be handed back, a second is measured after the first has closed.
    """
    layout, grown, total = _measure_once(definition, seeds, poll)
    if grown > _SMALL_COPY_BYTES and _release_free_memory():
        gc.collect()
        layout, grown, total = _measure_once(definition, seeds, poll)
    return Measurement(layout, max(grown, _SMALL_COPY_BYTES), total - grown)


def _measure_once(
    definition: definition_lib.Definition,
    seeds: Mapping[int, int],
    poll: Callable[[int | None], None],
) -> tuple[layout_lib.Layout, int, int]:
    """Returns the layout, the bytes that the environment added, and the bytes in all."""
    _release_free_memory()
    before, objects_before = _resident_bytes(), sys.getallocatedblocks()
    running = in_process.InProcess(definition, seeds, poll)
    try:
        running.reset()
        _release_free_memory()
        total, objects = _resident_bytes(), sys.getallocatedblocks()
    except BaseException:
        source.close_after_failure(running)
        raise
    running.close()
    # Small Python objects fill gaps in pages that are resident already, but only for a few copies.
    grown = max(total - before, 0) + max(objects - objects_before, 0) * _OBJECT_BYTES
    return running.layout, grown, total


def _resident_bytes() -> int:
    """Of this process and its children, since an environment may start a simulator."""
    return tree.total_rss(tree.measure(tree.family(os.getpid())))


def _release_free_memory() -> bool:
    """Hands freed pages back to the system, so that reusing them shows. Only glibc can."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim is not None:
        trim(0)
    return trim is not None


def _buffer_bytes(layout: layout_lib.Layout, frame_copies: int) -> int:
    """One environment's frames in transit, and its stacks: the last, the next and the caller's."""
    return sum(
        math.prod(leaf.shape) * leaf.dtype.itemsize * (frame_copies + 3 * leaf.depth)
        for leaf in layout.leaves
    )
