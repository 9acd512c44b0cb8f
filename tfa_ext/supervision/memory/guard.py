"""Warns of steady memory growth, and stops the run before it reaches its limit."""

import time
from collections.abc import Callable

from tfa_ext.console import format_bytes
from tfa_ext.supervision import status
from tfa_ext.supervision.memory import limits, usage
from tfa_ext.supervision.memory.cgroups import Cgroups
from tfa_ext.supervision.memory.growth import Growth, GrowthDetector, Sample
from tfa_ext.supervision.phases import Deadline
from tfa_ext.supervision.process import tree

_SAMPLE_SECS = 1.0
_NEAR_BYTES = 512 * 2**20  # with less room than this, every check takes a sample
_LISTING_CPU_SHARE = 0.002  # listing the processes costs more than measuring them
_SECS_TO_SAVE = 2.0
_SPANS_TO_EXTRAPOLATE = 3
_UNPLANNED_SPAN_SECS = 10.0  # with no plan, a briefer climb may be compiling, and is no news
_OVER_LIMIT_SECS = 5.0
_WARN_AGAIN_FACTOR = 1.25


class MemoryGuard:
    """Watches the whole process tree. Call `check` a few times a second."""

    def __init__(self, run: status.Board, warn: Callable[[str], None]) -> None:
        self._run = run
        self._warn = warn
        self._cgroups = Cgroups()
        self._growth = GrowthDetector()
        self._pids: list[int] = []
        self._next_listing = 0.0
        self._next_sample = 0.0
        self._warned_at_bytes = 0
        self._stop_reason: str | None = None
        self._over_limit = Deadline(_OVER_LIMIT_SECS)

    def check(self) -> str | None:
        """Warns or requests a stop if need be. Returns an error if the stop went unheard."""
        now = time.monotonic()
        if now < self._next_sample:
            return None
        self._next_sample = now + _SAMPLE_SECS
        usages = tree.measure(self._list_processes(now))
        usage.record_peak(self._run, usages)
        planned = self._run.slots[status.PLANNED_BYTES]
        if not planned and not self._run.slots[status.UNDER_WAY]:
            return None  # a limit that is too low is the plan's to refuse, with a better message

        sample = Sample(now, {pid: each.rss for pid, each in usages.items()})
        self._growth.add(sample)
        used = sample.total
        limit = limits.memory_limit(self._run.limit_gb, cgroups=self._cgroups, own_bytes=used)
        if limit.usable - used < _NEAR_BYTES:
            self._next_sample = now
        if self._stop_reason is None:
            self._judge(sample, limit, planned)
        if self._stop_reason is None or used <= limit.bytes:
            self._over_limit.reset()
        elif self._over_limit.expired() and not self._run.slots[status.STOP_HEARD]:
            self._over_limit.reset()
            return f"{self._stop_reason} It passed the limit without pausing to save."
        return None

    def _list_processes(self, now: float) -> list[int]:
        if now >= self._next_listing:
            started = time.thread_time()
            self._pids = tree.family(self._run.run_pid)
            cost = time.thread_time() - started
            self._next_listing = now + min(max(_SAMPLE_SECS, cost / _LISTING_CPU_SHARE), 10.0)
        return self._pids

    def _judge(self, sample: Sample, limit: limits.MemoryLimit, planned: int) -> None:
        used = sample.total
        beyond_plan = used > planned  # the climb to the planned peak is expected, however steady
        trend = self._growth.steady_growth(_SPANS_TO_EXTRAPOLATE) if beyond_plan else None
        shortest = 0 if planned else _UNPLANNED_SPAN_SECS
        growth = self._growth.steady_growth(shortest_secs=shortest) if beyond_plan else None
        if growth and used > _WARN_AGAIN_FACTOR * self._warned_at_bytes:
            self._warned_at_bytes = used
            self._warn(
                f"Warning: memory is growing steadily: {self._describe(growth)}. The run uses "
                f"{format_bytes(used)}, and will save and stop near its limit of {limit}."
            )
        if used + (trend.bytes_per_sec * _SECS_TO_SAVE if trend else 0) > limit.usable:
            self._stop_reason = (
                f"The run is about to run out of memory: it uses {format_bytes(used)} and its "
                f"limit is {limit}. {self._blame(sample, trend)} {_more_memory(limit)}."
            )
            self._run.request_stop(status.FOR_MEMORY, self._stop_reason)

    def _blame(self, sample: Sample, trend: Growth | None) -> str:
        if trend:
            return f"Memory is growing: {self._describe(trend)}. Look for a leak there, or"
        largest = max(sample.rss, key=sample.rss.__getitem__)
        return (
            f"The largest process is {self._run.name_process(largest)}, at "
            f"{format_bytes(sample.rss[largest])}. Lower --num_parallel_environments or "
            "train_eval.rollout_length, or"
        )

    def _describe(self, growth: Growth) -> str:
        rate = format_bytes(growth.bytes_per_sec)
        return f"{self._run.name_process(growth.pid)} grows by {rate}/s"


def _more_memory(limit: limits.MemoryLimit) -> str:
    if limit.source == limits.LIMIT_SETTING:
        return f"raise {limits.LIMIT_SETTING}"
    return "give the run more memory"
