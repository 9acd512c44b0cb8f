"""Keeps the steps that led up to rewards, for as long as they beat the critic's expectation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfa_ext.state import ArrayState, State

_LEAST_GAP = 0.01  # so that a step that is learnt still has a chance to show that it was forgotten

Column = Callable[[int], Sequence[np.ndarray]]


class Outcomes(NamedTuple):
    """What a rollout's transitions gave. Each field is `[B, T]`."""

    is_first: np.ndarray
    ends_return: np.ndarray  # with the episode, or with a lost life
    weight: np.ndarray  # 0 for the row between two episodes
    reward: np.ndarray
    value: np.ndarray
    value_after: np.ndarray  # 0 where the episode terminated


class Batch(NamedTuple):
    """Each field is `[N, ...]`. With no clip yet, the weights are zero."""

    places: np.ndarray
    weights: np.ndarray
    returns: np.ndarray
    fields: list[np.ndarray]


class Clips:
    """A clip is the last `length` steps before a positive reward, back to the one before it.

    Where there are costs, the end of a return makes a clip too, since ending soon is the reward.
    A step's gap is how far its return is above the critic's value. A new clip takes the place of
    the one with the least total gap, if its own is larger. `fields` are examples of the arrays that
    are stored for each step.
    """

    def __init__(self, count: int, length: int, gamma: float, fields: Sequence[np.ndarray]) -> None:
        self._length, self._gamma = length, gamma
        self._fields = [np.zeros((count, length, *x.shape), x.dtype) for x in fields]
        self._weights, self._returns, self._gaps = np.zeros((3, count, length), np.float32)
        self._recent: list[np.ndarray] = []  # rings of each field, then of three outcomes
        self._ages, self._now = np.zeros(0, np.int64), 0

    def add(self, outcomes: Outcomes, column: Column) -> None:
        """Takes in a rollout. `column(t)` gives the fields `[B, ...]` of its step t."""
        if len(outcomes.reward) != len(self._ages):
            self._resize(len(outcomes.reward))
        numbers = np.stack([outcomes.weight, outcomes.reward, outcomes.value], -1)
        for t in range(numbers.shape[1]):
            self._now = (self._now + 1) % self._length
            for recent, values in zip(self._recent, (*column(t), numbers[:, t]), strict=True):
                recent[self._now] = values
            self._ages[outcomes.is_first[:, t]] = 0
            self._ages = np.minimum(self._ages + 1, self._length)
            is_cut = (outcomes.reward[:, t] > 0) | outcomes.ends_return[:, t]
            for env in np.flatnonzero(is_cut & (outcomes.weight[:, t] > 0)):
                self._offer(env, outcomes.value_after[env, t])
                self._ages[env] = 0

    def sample(self, size: int, rng: np.random.Generator) -> Batch:
        """Draws steps in proportion to their gaps."""
        gaps = self._gaps.ravel().astype(np.float64)
        places = rng.choice(len(gaps), size, p=gaps / gaps.sum() if gaps.any() else None)
        at = np.unravel_index(places, self._gaps.shape)
        return Batch(places, self._weights[at], self._returns[at], [x[at] for x in self._fields])

    def revise(self, places: np.ndarray, gaps: np.ndarray) -> None:
        """Notes the gaps that the critic now gives some sampled steps."""
        is_stored = self._weights.flat[places] > 0
        self._gaps.flat[places] = np.maximum(gaps, _LEAST_GAP) * is_stored

    def working_bytes(self, num_envs: int, size: int) -> int:
        """Of the environments' recent steps and of a batch, which no checkpoint holds."""
        step = sum(field[0, 0].nbytes for field in self._fields) + 12
        return step * (num_envs * self._length + 2 * size)

    def state_variables(self) -> State:
        arrays = {"weights": self._weights, "returns": self._returns, "gaps": self._gaps}
        arrays |= {f"fields/{index}": field for index, field in enumerate(self._fields)}
        return {name: ArrayState(array.view) for name, array in arrays.items()}

    def _resize(self, num_envs: int) -> None:
        shape = (self._length, num_envs)
        self._recent = [np.zeros((*shape, *x.shape[2:]), x.dtype) for x in self._fields]
        self._recent.append(np.zeros((*shape, 3), np.float32))
        self._ages = np.zeros(num_envs, np.int64)

    def _offer(self, env: int, value_after: float) -> None:
        size = self._ages[env]
        times = np.arange(self._now + 1 - size, self._now + 1) % self._length
        weights, rewards, values = self._recent[-1][times, env].T
        if not rewards.any():
            return
        # Costs that are still to come count. Gains do not, since the clip does not show them.
        returns, following = np.zeros(size), min(value_after, 0.0)
        for i in reversed(range(size)):
            returns[i] = following = rewards[i] + self._gamma * following
        gaps = np.maximum(returns - values, 0.0) * (weights > 0)
        totals = self._gaps.sum(1)
        clip = totals.argmin()
        if gaps.sum() <= totals[clip]:
            return
        for kept, new in ((self._weights, weights), (self._returns, returns), (self._gaps, gaps)):
            kept[clip] = np.pad(new, (0, self._length - size))
        for field, recent in zip(self._fields, self._recent, strict=False):
            field[clip, :size] = recent[times, env]
