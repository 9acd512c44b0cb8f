"""Plays whole episodes, up to a cap, without learning."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.trajectories import time_step as ts

from tfa_ext.policies.policy import Policy
from tfa_ext.rollout.actor import Actor
from tfa_ext.rollout.collector import Episode


class Evaluator:
    """Plays rounds of one episode per environment, so that short episodes are not favoured."""

    def __init__(self, policy: Policy, env: PyEnvironment, max_steps: int) -> None:
        self._env, self._max_steps = env, max_steps
        self._actor = Actor(policy, env.batch_size, policy.suits_xla)

    def run(
        self, count: int, on_step: Callable[[np.ndarray | None, ts.TimeStep], None]
    ) -> list[Episode]:
        """Returns `count` episodes. One that reaches the cap counts with its score so far.

        `on_step` gets each time step, after the action that led to it. A reset has none.
        """
        self._actor.refresh()
        episodes: list[Episode] = []
        while len(episodes) < count:
            size = min(self._env.batch_size, count - len(episodes))
            playing = np.arange(self._env.batch_size) < size
            returns, lengths = np.zeros(len(playing)), np.zeros(len(playing), np.int64)
            step = self._env.reset()
            on_step(None, step)
            while playing.any() and lengths.max() < self._max_steps:
                action = self._actor.act(step.step_type, tf.nest.flatten(step.observation))[0]
                step = self._env.step(action)
                on_step(action, step)
                returns += step.reward * playing
                lengths += playing
                playing &= step.step_type != ts.StepType.LAST
            episodes += map(Episode, returns[:size].tolist(), lengths[:size].tolist())
        return episodes
