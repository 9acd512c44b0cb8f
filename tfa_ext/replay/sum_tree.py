"""Finds slots in proportion to their priorities."""

import numpy as np

_WIDTH = 32  # children of a node. A wide tree takes few calls of NumPy


class SumTree:
    """Float64 sums, each recomputed from its children, so that no rounding error builds up."""

    def __init__(self, size: int) -> None:
        self._levels = [np.zeros(length) for length in _lengths(size)]

    @staticmethod
    def bytes_for(size: int) -> int:
        return 8 * sum(_lengths(size))

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0]

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self.leaves[slots] = priorities
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            slots = np.unique(slots // _WIDTH)
            above[slots] = below.reshape(-1, _WIDTH)[slots].sum(1)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """The slot at each point of the cumulative priority. It is never one without priority."""
        slots, rows = np.zeros(len(masses), np.int64), np.arange(len(masses))
        for level in reversed(self._levels):
            ends = level.reshape(-1, _WIDTH)[slots].cumsum(1)
            masses = np.minimum(masses, np.nextafter(ends[:, -1], 0))
            child = (ends > masses[:, None]).argmax(1)
            masses = masses - np.where(child > 0, ends[rows, child - 1], 0.0)
            slots = slots * _WIDTH + child
        return slots


def _lengths(size: int) -> list[int]:
    nodes = -(-size // _WIDTH)
    return [nodes * _WIDTH, *(_lengths(nodes) if nodes > 1 else ())]
