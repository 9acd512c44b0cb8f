"""The states that a search can go back to, and the actions that led to them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

BURST = 10  # the most steps from a state to its child
RAREST = 8  # features that a state is judged by
_MOST_STATES, _STATES_BYTES = 2**14, 512 * 2**20
_ENTRY = np.dtype(
    [
        ("burst", np.int32),  # the last on its path, or -1 at the start
        ("generation", np.int32),  # the bursts on its path
        ("depth", np.int32),  # in steps
        ("gain", np.float64),  # the return, less that of as many usual rewards
        ("stage", np.float64),  # the sum of the unusually high rewards
        ("tries", np.float32, (2,)),  # of long bursts, and of single steps
        ("keys", np.uint32, (2 * RAREST + 2,)),  # in its stage; in all; the commonest; the whole
        ("factor", np.float32),  # on its novelty
    ]
)


def capacity_for(state_bytes: int) -> int:
    return max(64, min(_MOST_STATES, _STATES_BYTES // state_bytes))


class Archive:
    """Has room for `capacity` states, and for the actions of `bursts`. Slot 0 is the start.

    Attributes:
        parents, lengths, actions: A tree of bursts, in the order in which they were played.
    """

    def __init__(self, capacity: int, bursts: int, action: np.ndarray) -> None:
        self._entries, self.states = np.zeros(capacity, _ENTRY), list[Any]()
        self.parents, self.lengths = np.zeros(bursts, np.int32), np.zeros(bursts, np.uint8)
        self.actions = np.zeros((bursts, BURST, *action.shape), action.dtype)
        self.num_bursts = 0

    @property
    def entries(self) -> np.ndarray:
        return self._entries[: len(self.states)]

    @property
    def room(self) -> int:
        return len(self._entries) - len(self.states)

    @staticmethod
    def blank(count: int) -> np.ndarray:
        return np.zeros(count, _ENTRY)

    def put(self, slot: int, entry: np.void, state: Any) -> None:
        """`slot` is one in use, or the first that is free."""
        self._entries[slot], self.states[slot : slot + 1] = entry, [state]

    def log(self, parent: int, actions: np.ndarray) -> int:
        """Returns the number of the new burst."""
        burst, self.num_bursts = self.num_bursts, self.num_bursts + 1
        self.parents[burst], self.lengths[burst] = parent, len(actions)
        self.actions[burst, : len(actions)] = actions
        return burst

    def path(self, burst: int) -> np.ndarray:
        """The actions from the start to the end of a burst."""
        bursts = []
        while burst >= 0:
            bursts.append(burst)
            burst = self.parents[burst]
        return self.actions[bursts[::-1]][np.arange(BURST) < self.lengths[bursts[::-1], None]]

    def generations(self) -> list[np.ndarray]:
        """The bursts on the way to any state, by their distance from the start."""
        entries, found = self.entries, [np.zeros(0, np.int32)]
        for generation in range(entries["generation"].max(), 0, -1):
            own = entries["burst"][entries["generation"] == generation]
            found.append(np.union1d(own, self.parents[found[-1]]))
        return found[:0:-1]

    def batches(self, bursts: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """Each has bursts of one length, which are repeated to fill it."""
        for length in np.unique(self.lengths[bursts]):
            alike = bursts[self.lengths[bursts] == length]
            for first in range(0, len(alike), size):
                yield np.resize(alike[first : first + size], size)
