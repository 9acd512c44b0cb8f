"""Tells steady memory growth from noise and one-off steps, at several time scales."""

import collections
import itertools
from typing import NamedTuple

_SPANS_SECS = (1.0, 10.0, 100.0, 1000.0)
_SPANS_COMPARED = 5
_MIN_RISE_BYTES = 2 * 2**20  # from one span to the next


class Sample(NamedTuple):
    """Resident bytes by process id, at one moment."""

    time: float
    rss: dict[int, int]

    @property
    def total(self) -> int:
        return sum(self.rss.values())


class Growth(NamedTuple):
    """The process that grew most over some time, and how fast."""

    pid: int
    bytes_per_sec: float


class GrowthDetector:
    """Keeps the lowest sample of each of the last few seconds, tens of seconds, and so on.

    Working memory comes and goes above that floor. A leak lifts the floor in every span.
    """

    def __init__(self) -> None:
        self._floors = {
            span: collections.deque[Sample](maxlen=_SPANS_COMPARED + 1) for span in _SPANS_SECS
        }

    def add(self, sample: Sample) -> None:
        """Records a sample. Times must not decrease."""
        for span, floors in self._floors.items():
            if not floors or sample.time // span != floors[-1].time // span:
                floors.append(sample)
            elif sample.total < floors[-1].total:
                floors[-1] = sample

    def steady_growth(
        self, spans: int = _SPANS_COMPARED, shortest_secs: float = 0
    ) -> Growth | None:
        """Returns the growth if, at some time scale, the floor rose through the last `spans`."""
        for floors in (each for span, each in self._floors.items() if span >= shortest_secs):
            recent = list(floors)[:-1][-spans:]  # the newest span may not have seen its floor yet
            rises = [after.total - before.total for before, after in itertools.pairwise(recent)]
            if len(recent) == spans and min(rises) >= _MIN_RISE_BYTES:
                return _fastest(recent[0], recent[-1])
        return None


def _fastest(first: Sample, last: Sample) -> Growth:
    gains = {pid: rss - first.rss.get(pid, 0) for pid, rss in last.rss.items()}
    pid = max(gains, key=gains.__getitem__)
    return Growth(pid, gains[pid] / (last.time - first.time))
