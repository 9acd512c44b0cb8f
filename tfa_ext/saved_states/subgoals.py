"""Reads a route as a chain of subgoals: its rewards, and the rooms that it crosses between them."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfa_ext import specs
from tfa_ext.environments.spaces.layout import Layout
from tfa_ext.exploration.features import Blocks
from tfa_ext.saved_states.route import Rewards

PROGRESS = np.dtype([("reached", int), ("earned", float)])  # a subgoal, and the excess rewards
_LEAST_STAY = 24  # steps in a room, so that a flash of the screen is none


class RoomFinder:
    """Tells rooms apart in a task's first image. A task without one has a single room."""

    def __init__(self, layout: Layout) -> None:
        leaves = enumerate(layout.leaves)
        self._leaf = next((i for i, leaf in leaves if specs.is_image(leaf)), None)
        if self._leaf is not None:
            self._blocks = Blocks.in_rooms(tf.TensorSpec(layout.leaves[self._leaf].shape, tf.uint8))

    def __call__(self, frames: Sequence[np.ndarray], learn: bool = False) -> np.ndarray:
        if self._leaf is None:
            return np.zeros(len(frames[0]), int)
        return self._blocks.rooms_of(frames[self._leaf], learn)


class Subgoals:
    """Each unusually high reward begins a stage, whose subgoals are its rooms, without loops.

    Attributes:
        along: The route's own progress, at its start and after each step.
        bonus: The shaped reward for a room, which is the route's median reward.
    """

    def __init__(
        self, earned: np.ndarray, rooms: np.ndarray, rewards: Rewards, finder: RoomFinder
    ) -> None:
        """Takes the route's `[T]` rewards, and the `[T + 1]` rooms that `finder` saw along it."""
        self.rewards, self.finder = rewards, finder
        excess = np.append(0.0, rewards.excess(earned))
        stages = np.split(rooms, np.flatnonzero(excess))
        paths = [_without_loops(each) for each in stages]
        self._needs = np.cumsum([0.0, *excess[excess > 0]])
        self._firsts = np.cumsum([0, *map(len, paths)])
        self._next = np.concatenate([[*path[1:], -1] for path in paths])
        self._previous = np.concatenate([[-1, *path[:-1]] for path in paths])
        self.bonus = float(np.median(excess[excess > 0])) if excess.any() else 1.0
        self.along = np.zeros(len(rooms), PROGRESS)
        for t, reward in enumerate(earned[:, None], 1):
            self.along[t] = self.along[t - 1]
            self.advance(self.along[t : t + 1], reward, rooms[t : t + 1])

    def advance(
        self, progress: np.ndarray, rewards: np.ndarray, rooms: np.ndarray | None
    ) -> np.ndarray:
        """Updates `progress` by a step. Returns the shaped rewards, which cancel round a loop.

        None equals no room, so without `rooms` only a reward counts as progress.
        """
        progress["earned"] += self.rewards.excess(rewards)
        stages = np.searchsorted(self._needs, progress["earned"], "right") - 1
        reached = np.maximum(progress["reached"], self._firsts[stages])
        moved = 1 * (rooms == self._next[reached]) - (rooms == self._previous[reached])
        progress["reached"] = reached + moved
        return self.bonus * moved


def _without_loops(rooms: np.ndarray) -> list[int]:
    path = [rooms[0]]
    for room, stay in itertools.groupby(rooms):
        if room in path:
            del path[path.index(room) + 1 :]
        elif len(list(stay)) >= _LEAST_STAY:
            path.append(room)
    return path
