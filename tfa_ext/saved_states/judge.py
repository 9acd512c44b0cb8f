"""Ranks a search's states by the default bonus's count of their features."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import specs
from tfa_ext.compute.replicas import Replicas
from tfa_ext.environments import batched, source
from tfa_ext.environments.spaces.layout import Layout
from tfa_ext.exploration.count import FEW_WHOLES
from tfa_ext.exploration.features import Features, scramble
from tfa_ext.networks.encoder import without_mask
from tfa_ext.saved_states.archive import RAREST
from tfa_ext.state import ArrayState, State, nest_state

_BITS = 22
_LEVELS = 128  # of grey, so that a player of one pixel shows in its block
_FRESH = 100  # states, after which a room of a stage begins to lose priority


class Judge:
    """Counts the features of the states that a search reaches: in their stage, and in all."""

    def __init__(self, layout: Layout) -> None:
        frames = tuple(dataclasses.replace(leaf, depth=1) for leaf in layout.leaves)
        self._layout = dataclasses.replace(layout, leaves=frames)
        self.spec = tensor_spec.from_spec(batched.time_step_spec(self._layout).observation)
        self._features = Features(tf.nest.flatten(without_mask(self.spec)), Replicas(), _LEVELS)
        self._has_rooms = any(map(specs.is_image, layout.leaves))
        self._counts, self._num_wholes = np.zeros(2**_BITS, np.uint32), np.zeros((), np.int64)
        self._start = np.zeros((1, self._features.start_size), np.float32)

    def calibrate(self, played: list[source.Steps], actions: np.ndarray) -> None:
        """Takes in time steps of random play, and the `[T + 1, B, ...]` actions taken in them."""
        if self._features.coordinates:
            self._features.calibrate(self.trajectory(played, actions.swapaxes(0, 1)))
        self._keys(played[0])  # row 0 is at the start of every route

    def count(self, steps: source.Steps, rows: np.ndarray, entries: np.ndarray) -> int:
        """Counts the states of these `rows`, and gives their `entries` the rarest features.

        Returns how many of their observations are new.
        """
        kinds, frames = np.full(len(rows), source.MID), [x[rows] for x in steps.frames]
        anywhere = self._keys(source.Steps(kinds, steps.reward[rows], steps.discount[rows], frames))
        stages = entries["stage"].astype(np.float32).view(np.uint32)
        keys = scramble(anywhere + scramble(stages + np.uint32(1))[:, None]) >> 32 - _BITS
        anywhere = anywhere[:, :-1] >> 32 - _BITS
        num_new = int(np.count_nonzero(self._counts[np.unique(keys[:, -1])] == 0))
        self._num_wholes += num_new
        for each in (keys, anywhere):
            np.add.at(self._counts, each, np.uint32(1))
        order = np.argsort(-self._rarity(keys[:, :-1], anywhere, 0.5), 1, kind="stable")
        rarest = order[:, np.arange(RAREST) % order.shape[1]]
        chosen = [np.take_along_axis(each, rarest, 1) for each in (keys, anywhere)]
        commonest = np.take_along_axis(keys, self._counts[keys[:, :-1]].argmax(1)[:, None], 1)
        entries["keys"], entries["factor"] = np.hstack([*chosen, commonest, keys[:, -1:]]), 1
        return num_new

    def novelty(self, entries: np.ndarray, power: float) -> np.ndarray:
        """By the counts as they are now. The commonest feature counts the visits to its room."""
        keys = entries["keys"]
        parts = self._rarity(keys[:, :RAREST], keys[:, RAREST:-2], power).mean(1)
        wholes = np.maximum(self._counts[keys[:, -1]], 1) * (1 + self._num_wholes / FEW_WHOLES)
        visits = _FRESH + self._counts[keys[:, -2]] if self._has_rooms else 1
        return entries["factor"] * (parts + 1 / wholes / RAREST) / visits

    def metrics(self) -> dict[str, float]:
        return {"coverage": int(np.count_nonzero(self._counts))} | self._features.metrics()

    def state_variables(self) -> State:
        arrays = {"counts": self._counts, "wholes": self._num_wholes, "start": self._start}
        own = {name: ArrayState(x.view) for name, x in arrays.items()}
        return own | nest_state(features=self._features)

    def trajectory(self, played: list[source.Steps], actions: Any = ()) -> Trajectory:
        step_type, reward, discount, frames, _ = zip(*played, strict=True)
        seen = self._layout.pack([np.stack(leaf, 1) for leaf in zip(*frames, strict=True)])
        step_type, reward, discount = (np.stack(x, 1) for x in (step_type, reward, discount))
        return Trajectory(step_type, seen, actions, (), step_type, reward, discount)

    def _keys(self, steps: source.Steps) -> np.ndarray:
        count = len(steps.reward)
        starts = np.repeat(self._start, count, 0)
        stages = np.zeros((1, count), np.uint32)
        keys = self._features.keys(self.trajectory([steps]), stages, starts, learn=True)
        self._start[:] = starts[0]
        return keys[0]

    def _rarity(self, in_stage: np.ndarray, anywhere: np.ndarray, power: float) -> np.ndarray:
        counts = [np.maximum(self._counts[x], 1).astype(np.float32) for x in (in_stage, anywhere)]
        return 1 / (counts[0] * counts[1] ** power)
