"""The environment of an evaluation, and playing whole episodes in it without learning."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gin
import gymnasium
import numpy as np
import tensorflow as tf
from tf_agents.environments.py_environment import PyEnvironment
from tf_agents.trajectories import time_step as ts

from tfa_ext import errors
from tfa_ext.acting.actor import Actor
from tfa_ext.acting.collector import Episode
from tfa_ext.environments import batched, habits
from tfa_ext.environments.loading import EnvironmentInfo, inspect_environment, load_environment
from tfa_ext.policies.policy import Policy
from tfa_ext.training.policy_copy import PolicyCopy
from tfa_ext.training.settings import Settings

_SETTINGS = ("train_eval.eval_env_name", "train_eval.eval_env_kwargs")
_STEPS_WITHOUT_A_LIMIT = 27_000  # half an hour of an Atari game


def environment_of(settings: Settings) -> dict[str, Any]:
    """The arguments of `load_environment` that make the environment of an evaluation."""
    name = settings.env_name if settings.eval_env_name is None else settings.eval_env_name
    if settings.eval_env_kwargs is None:
        return {"env_name": name}
    of_training = gin.get_bindings(load_environment).get("env_kwargs") or {}
    return {"env_name": name, "env_kwargs": {**of_training, **settings.eval_env_kwargs}}


def look_at_environment(settings: Settings, training: EnvironmentInfo) -> EnvironmentInfo:
    """That of the evaluations. It is refused if the policy could not act in it."""
    if not settings.evaluates_elsewhere:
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


def runs_outside_python(info: EnvironmentInfo) -> bool:
    """Whether stepping it leaves this process's interpreter and global random numbers alone."""
    has_workers = bool(gin.get_bindings(load_environment).get("num_workers"))
    return has_workers or info.definition.runs_in_threads


def step_limit(settings: Settings, info: EnvironmentInfo) -> float | None:
    """Where an evaluation cuts an episode. None if nothing says that every episode ends."""
    if settings.max_eval_episode_steps is not None:
        return settings.max_eval_episode_steps
    definition = info.definition
    if info.kind == "atari" or "max_episode_steps" in info.task:
        return math.inf
    if (callable(definition.origin) or definition.wrappers) and not runs_outside_python(info):
        with definition.make() as env:
            if any(isinstance(x, gymnasium.wrappers.TimeLimit) for x in habits.layers(env)):
                return math.inf
    return None


class Evaluator:
    """Plays rounds of one episode per environment, so that short episodes are not favoured."""

    def __init__(self, policy: Policy, env: PyEnvironment, limit: float | None) -> None:
        self._policy, self._env, self._limit = policy, env, limit
        self._actor = Actor(policy, env.batch_size)

    def take_policy(self, training_lengths: Sequence[float]) -> None:
        """Call it before `run`, whenever the policy has changed.

        An environment may have a limit that only the lengths of its episodes show.
        """
        if isinstance(self._policy, PolicyCopy):
            self._policy.take_weights()
        self._actor.refresh()
        longest = max(training_lengths, default=0)
        self._max_steps = self._limit or max(_STEPS_WITHOUT_A_LIMIT, 2 * longest)

    def run(
        self, count: int, on_step: Callable[[np.ndarray | None, ts.TimeStep], None]
    ) -> list[Episode]:
        """Returns `count` episodes. One that is cut counts with its score so far, and no `info`.

        `on_step` gets each time step, after the action that led to it. A reset has none.
        """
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
