"""Collects rollouts of a fixed length, and keeps the score of the episodes inside them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory

from tfa_ext.rollout.actor import Actor
from tfa_ext.rollout.storage import RolloutStorage
from tfa_ext.supervision import phases


class Episode(NamedTuple):
    raw_return: float
    length: int
    info: Mapping[str, float] = {}  # the numbers in its last `info`


class Collector:
    """Steps a batched `PyEnvironment`. Episodes run on from one rollout into the next."""

    def __init__(self, env: Any, spec: trajectory.Trajectory, length: int) -> None:
        self._env, self._length = env, length
        self._storage = RolloutStorage(spec, env.batch_size, length)
        self._is_nested = tf.nest.is_nested(spec.observation)
        self.reset()

    def reset(self) -> None:
        """Starts new episodes everywhere."""
        with phases.phase("reset"):
            self._step = self._env.reset()
        self._returns = np.zeros(self._env.batch_size)
        self._lengths = np.zeros(self._env.batch_size, np.int64)

    def collect(self, actor: Actor) -> tuple[trajectory.Trajectory, list[Episode]]:
        """Returns a view of the new rollout, and the episodes that ended in it."""
        storage, step, endings = self._storage, self._step, []
        actor.refresh()
        for t in range(self._length + 1):
            phases.at_rollout_step(t, self._length)
            is_transition = t < self._length
            observation = step.observation
            observation = tf.nest.flatten(observation) if self._is_nested else [observation]
            decision = actor.act(step.step_type, observation, advance=is_transition)
            storage.write_decision(t, step.step_type, observation, decision)
            if is_transition:
                self._step = step = self._env.step(actor.action_of(decision))
                endings.append(getattr(self._env, "endings", {}))
                storage.write_outcome(t, step)
        return storage.trajectory(), self._finish_episodes(endings)

    def _finish_episodes(self, endings: list[Mapping[int, Any]]) -> list[Episode]:
        arrays = self._storage.arrays
        returns = self._returns[:, None] + np.cumsum(arrays.reward[:, :-1], 1, np.float64)
        lengths = self._lengths[:, None] + np.cumsum(
            arrays.step_type[:, :-1] != ts.StepType.LAST, 1
        )
        counted_returns, counted_lengths = (
            np.zeros_like(self._returns),
            np.zeros_like(self._lengths),
        )
        episodes = []
        for t, b in np.argwhere(arrays.next_step_type[:, :-1].T == ts.StepType.LAST):
            raw_return = float(returns[b, t] - counted_returns[b])
            length = int(lengths[b, t] - counted_lengths[b])
            episodes.append(Episode(raw_return, length, endings[t].get(b, {})))
            counted_returns[b], counted_lengths[b] = returns[b, t], lengths[b, t]
        self._returns = returns[:, -1] - counted_returns
        self._lengths = lengths[:, -1] - counted_lengths
        return episodes
