"""Collects rollouts of a fixed length, and keeps the score of the episodes inside them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory

from tfa_ext.acting.actor import Actor
from tfa_ext.acting.storage import RolloutStorage
from tfa_ext.supervision import phases


class Episode(NamedTuple):
    raw_return: float
    length: int
    info: Mapping[str, float] = {}  # the numbers in its last `info`


class _Group:
    """A `BatchedEnvironment`, its rows of the rollout, and its actor."""

    actor: Actor

    def __init__(self, env: Any, start: int) -> None:
        self.env, self.rows = env, slice(start, start + env.batch_size)
        self._is_nested = tf.nest.is_nested(env.observation_spec())
        env.stop_stacking_images()

    def show(self, step: ts.TimeStep) -> None:
        self.step_type, seen = step.step_type, step.observation
        self.observation = tf.nest.flatten(seen) if self._is_nested else [seen]
        self.actor.see(self.step_type, self.observation)


class Collector:
    """Steps groups of environments in turn, so that one is acted for while the others step.

    Episodes run on from one rollout into the next. Call `start` first.
    """

    def __init__(self, groups: Sequence[Any], spec: trajectory.Trajectory, length: int) -> None:
        starts = np.cumsum([0, *(env.batch_size for env in groups)]).tolist()
        self._groups = list(map(_Group, groups, starts))
        self._num_envs, self._length = starts[-1], length
        self._is_whole = np.concatenate([np.arange(x.batch_size) < x.num_whole for x in groups])
        self._storage = RolloutStorage(spec, self._num_envs, length)

    def start(self, policy: TFPolicy) -> None:
        """Starts new episodes everywhere, which this policy plays."""
        for group in self._groups:
            with phases.phase("compile"):
                group.actor = Actor(policy, group.env.batch_size, stacks=True)
        self.restart()

    def restart(self) -> None:
        """Drops the episodes under way, and starts new ones."""
        for group in self._groups:
            with phases.phase("reset"):
                group.show(group.env.reset())
        self._returns = np.zeros(self._num_envs)
        self._lengths = np.zeros(self._num_envs, np.int64)

    def collect(self) -> tuple[trajectory.Trajectory, list[Episode]]:
        """Returns a view of the new rollout, and the whole episodes that ended in it."""
        storage, endings = self._storage, {}
        storage.begin()
        for group in self._groups:
            group.actor.refresh()
        for t in range(self._length + 1):
            phases.at_rollout_step(t, self._length)
            for group in self._groups:
                env, actor, rows = group.env, group.actor, group.rows
                if t:
                    group.show(step := env.recv())
                    storage.write_outcome(t - 1, rows, step)
                    for row, info in env.endings.items():
                        endings[t - 1, rows.start + row] = info
                decision = actor.decide(advance=t < self._length)
                storage.write_decision(t, rows, group.step_type, group.observation, decision)
                if t < self._length:
                    env.send(actor.action_of(decision), storage.place_of_frame(t + 1, rows))
        return storage.trajectory(), self._finish_episodes(endings)

    def _finish_episodes(self, endings: Mapping[tuple[int, int], Any]) -> list[Episode]:
        arrays = self._storage.arrays
        returns = self._returns[:, None] + np.cumsum(arrays.reward[:, :-1], 1, np.float64)
        is_real_step = arrays.step_type[:, :-1] != ts.StepType.LAST
        lengths = self._lengths[:, None] + np.cumsum(is_real_step, 1)
        counted_returns = np.zeros_like(self._returns)
        counted_lengths = np.zeros_like(self._lengths)
        episodes = []
        ends = (arrays.next_step_type[:, :-1].T == ts.StepType.LAST) & self._is_whole
        for t, b in np.argwhere(ends).tolist():
            raw_return = float(returns[b, t] - counted_returns[b])
            length = int(lengths[b, t] - counted_lengths[b])
            episodes.append(Episode(raw_return, length, endings.get((t, b), {})))
            counted_returns[b], counted_lengths[b] = returns[b, t], lengths[b, t]
        self._returns = returns[:, -1] - counted_returns
        self._lengths = lengths[:, -1] - counted_lengths
        return episodes
