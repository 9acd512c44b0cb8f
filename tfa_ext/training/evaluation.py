"""The environment of an evaluation, and playing whole episodes in it without learning."""

from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.trajectories import time_step as ts

from tfa_ext import errors
from tfa_ext.environments import batched
from tfa_ext.environments.loading import EnvironmentInfo, inspect_environment, load_environment
from tfa_ext.policies.policy import Policy
from tfa_ext.rollout.actor import Actor
from tfa_ext.rollout.collector import Episode
from tfa_ext.training.settings import Settings

_SETTINGS = ("train_eval.eval_env_name", "train_eval.eval_env_kwargs")


def environment_of(settings: Settings) -> dict[str, Any]:
    """The arguments of `load_environment` that make the environment of an evaluation."""
    name = settings.env_name if settings.eval_env_name is None else settings.eval_env_name
    if settings.eval_env_kwargs is None:
        return {"env_name": name}
    of_training = gin.get_bindings(load_environment).get("env_kwargs") or {}
    return {"env_name": name, "env_kwargs": {**of_training, **settings.eval_env_kwargs}}


def look_at_environment(settings: Settings, training: EnvironmentInfo) -> EnvironmentInfo:
    """That of the evaluations. It is refused if the policy could not act in it."""
    if settings.eval_env_name is None and settings.eval_env_kwargs is None:
        return training
    try:
        info = inspect_environment(**environment_of(settings))
    except errors.ConfigError as error:
        raise errors.ConfigError(f"For the evaluation: {error}", *_SETTINGS) from error
    if difference := batched.misfit(info.specs, training.specs):
        raise errors.ConfigError(
            f"The policy cannot act in the evaluation's environment, whose {difference}. Give both "
            "the same spaces.",
            *_SETTINGS,
        )
    return info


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
            step, infos = self._env.reset(), dict.fromkeys(range(size), Episode(0, 0).info)
            on_step(None, step)
            while playing.any() and lengths.max() < self._max_steps:
                decision = self._actor.act(step.step_type, tf.nest.flatten(step.observation))
                step = self._env.step(action := self._actor.action_of(decision))
                infos |= {k: x for k, x in getattr(self._env, "endings", {}).items() if playing[k]}
                on_step(action, step)
                returns += step.reward * playing
                lengths += playing
                playing &= step.step_type != ts.StepType.LAST
            episodes += map(
                Episode, returns[:size].tolist(), lengths[:size].tolist(), infos.values()
            )
        return episodes
