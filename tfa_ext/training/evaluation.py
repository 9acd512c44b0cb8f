"""The environment of an evaluation, and playing whole episodes in it without learning."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gin
import gymnasium
import numpy as np
from tf_agents.trajectories import time_step as ts

from tfa_ext import errors
from tfa_ext.acting.actor import Actor
from tfa_ext.acting.collector import Episode
from tfa_ext.environments import batched, habits
from tfa_ext.environments.loading import EnvironmentInfo, inspect_environment, load_environment
from tfa_ext.policies.policy import Policy
from tfa_ext.training.action_counts import ActionCounts
from tfa_ext.training.policy_copy import PolicyCopy
from tfa_ext.training.settings import EVAL_ENVIRONMENT, Settings

Choose = Callable[[ts.TimeStep], Any]  # a batch of actions
OnStep = Callable[[Any, ts.TimeStep], None]  # after the action that led to it, or None at a reset

_STEPS_WITHOUT_A_LIMIT = 27_000  # half an hour of an Atari game
_BRIEF_STEPS = 2_000  # an untrained policy may stand still until the time limit


def environment_of(settings: Settings) -> dict[str, Any]:
    """The arguments of `load_environment` that make the environment of an evaluation."""
    name = settings.env_name if settings.eval_env_name is None else settings.eval_env_name
    own = {"env_kwargs": settings.eval_env_kwargs, "reset_options": settings.eval_env_reset_options}
    return {"env_name": name} | {
        key: {**(gin.get_bindings(load_environment).get(key) or {}), **changes}
        for key, changes in own.items()
        if changes is not None
    }


def look_at_environment(settings: Settings, training: EnvironmentInfo) -> EnvironmentInfo:
    """That of the evaluations. It is refused if the policy could not act in it."""
    if not settings.evaluates_elsewhere:
        return training
    try:
        info = inspect_environment(**environment_of(settings))
    except errors.ConfigError as error:
        raise errors.ConfigError(f"For the evaluation: {error}", *EVAL_ENVIRONMENT) from error
    if difference := batched.misfit(info.specs, training.specs):
        raise errors.ConfigError(
            f"The policy cannot act in the evaluation's environment, whose {difference}. Give both "
            "the same spaces.",
            *EVAL_ENVIRONMENT,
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


def longest_episode(limit: float | None, training_lengths: Sequence[float]) -> float:
    """An environment may have a limit that only the lengths of its episodes show."""
    return limit or max(_STEPS_WITHOUT_A_LIMIT, 2 * max(training_lengths, default=0))


class Evaluator:
    """Plays rounds of one episode per environment, so that short episodes are not favoured.

    Attributes:
        actions: Those of the last `run`.
    """

    def __init__(
        self, policy: Policy, env: batched.BatchedEnvironment, limit: float | None
    ) -> None:
        self._policy, self._env, self._limit = policy, env, limit
        env.stop_stacking_images()  # as a collector does, which may have the same environment
        self._actor = Actor(policy, env.batch_size, stacks=True)

    def take_policy(self, training_lengths: Sequence[float]) -> None:
        """Call it before `run`, whenever the policy has changed."""
        if isinstance(self._policy, PolicyCopy):
            self._policy.take_weights()
        self._actor.refresh()
        self._max_steps = longest_episode(self._limit, training_lengths)

    def run(self, count: int, on_step: OnStep) -> list[Episode]:
        episodes: list[Episode] = []
        self.actions = ActionCounts(self._env.action_spec())
        while len(episodes) < count:
            episodes += self._round(count - len(episodes), self._max_steps, on_step, self.actions)
        return episodes

    def run_briefly(self, count: int, budget: int, on_step: OnStep) -> list[Episode]:
        """Only the rounds that end within `budget` steps in all, and soon. It may be none."""
        episodes: list[Episode] = []
        left = min(budget // self._env.batch_size, _BRIEF_STEPS)
        while left > 0 and len(episodes) < count:
            played = self._round(count - len(episodes), min(left + 1, self._max_steps), on_step)
            left -= max(each.length for each in played)
            episodes += played if left >= 0 else []
        return episodes

    def _round(self, count: int, *rules: Any) -> list[Episode]:
        return play_round(self._env, min(count, self._env.batch_size), self._actor.choose, *rules)


def play_round(
    env: batched.BatchedEnvironment,
    size: int,
    choose: Choose,
    max_steps: float,
    on_step: OnStep,
    actions: ActionCounts | None = None,
) -> list[Episode]:
    """An episode in each of the first `size` rows. One that is cut has no `info`."""
    playing = np.arange(env.batch_size) < size
    returns, lengths = np.zeros(len(playing)), np.zeros(len(playing), np.int64)
    step, infos = env.reset(), dict.fromkeys(range(size), Episode(0, 0).info)
    on_step(None, step)
    while playing.any() and lengths.max() < max_steps:
        action = choose(step)
        if actions is not None:
            actions.add(action, playing)
        step = env.step(action)
        infos |= {row: x for row, x in env.endings.items() if playing[row]}
        on_step(action, step)
        returns += step.reward * playing
        lengths += playing
        playing &= step.step_type != ts.StepType.LAST
    return list(map(Episode, returns[:size].tolist(), lengths[:size].tolist(), infos.values()))
