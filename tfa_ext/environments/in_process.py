"""Steps several Gymnasium environments one after another, in this process."""

import contextlib
import dataclasses
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from tfa_ext import console, errors, specs
from tfa_ext.environments import endings, habits, ids, secrets, seeding, source
from tfa_ext.environments.source import FIRST, LAST, MID
from tfa_ext.environments.spaces import fields, preprocessing
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.supervision import phases

# The open batch that drives each environment, by the id of its innermost object.
_drivers: "weakref.WeakValueDictionary[int, InProcess]" = weakref.WeakValueDictionary()


class InProcess:
    """A `Source` of environments that live in this process.

    Args:
        make: Builds one environment.
        seeds: Each environment's seed, by the index that errors call it.
        wanted: The preprocessing to apply.
        poll: Called with an environment's index before each call into it, and with None after
            the last of a batch.
    """

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        seeds: Mapping[int, int],
        wanted: preprocessing.Preprocessing,
        poll: Callable[[int | None], None],
    ) -> None:
        self.envs: list[gymnasium.Env] = []
        self._indices = list(seeds)
        self._unused_seeds = dict(seeds)
        self._poll, self._is_strict = poll, wanted.strict
        self._step_types = [LAST] * len(seeds)
        self._num_steps = 0
        try:
            for index, seed in seeds.items():
                poll(index)
                with seeding.new_generators(seed, seeding.CREATION):
                    self._adopt(self._call(index, "while it was being created", make))
            # Only a reset shows whether `info` holds an action mask. Its result is kept for later.
            first = self.envs[0]
            result = self._reset_one(self._indices[0], first)
            self._early_resets = {self._indices[0]: result}
            self._ends_returns = source.ENDS_RETURN in result[1]
            poll(None)
            spaces = (first.observation_space, first.action_space)
            layout = layout_lib.describe(*spaces, wanted, result[1], habits.stacks_frames(first))
            self.layout = dataclasses.replace(layout, concerns=tuple(habits.concerns(first)))
            self._is_masked = isinstance(layout.leaves[-1], fields.MaskField)
        except BaseException:
            source.close_after_failure(self)
            raise

    def reset(self) -> source.Steps:
        early, self._early_resets = self._early_resets, {}
        results = [
            early[index] if index in early else self._reset_one(index, env)
            for index, env in zip(self._indices, self.envs, strict=True)
        ]
        self._poll(None)
        self._step_types = [FIRST] * len(results)
        observations, infos = zip(*results, strict=True)
        try:
            frames = [leaf.read(observations, infos) for leaf in self.layout.leaves]
        except fields.BadValue as bad:
            raise self._bad_data(bad) from None
        return source.first_steps(frames)

    def step(self, actions: np.ndarray) -> source.Steps:
        poll, step_types = self._poll, self._step_types
        observations, infos, rewards, numbers = [], [], [], {}
        discount = np.empty(len(step_types), np.float32)
        discount.fill(1)
        self._num_steps += 1
        rows = zip(self._indices, self.envs, self.layout.action.split(actions), strict=True)
        for row, (index, env, action) in enumerate(rows):
            if step_types[row] == LAST:
                observation, info = self._reset_one(index, env)
                reward: Any = 0.0
                step_types[row] = FIRST
            else:
                poll(index)
                try:
                    observation, reward, terminated, truncated, info = env.step(action)
                    if terminated or truncated:
                        step_types[row] = LAST
                        discount[row] = not terminated
                        numbers[row] = endings.numbers_in(info)
                        if self._is_masked and (terminated or not self._is_strict):
                            info = self._with_any_mask(info)
                    else:
                        step_types[row] = MID
                except (Exception, SystemExit) as error:
                    raise _raised(index, f"at step {self._num_steps}") from secrets.as_cause(error)
            observations.append(observation)
            infos.append(info)
            rewards.append(reward)
        poll(None)
        if self._ends_returns:
            discount[[info.get(source.ENDS_RETURN, False) for info in infos]] = 0
        try:
            if self._num_steps == 1 and self._is_strict:
                self._check_no_mask_is_missed(infos)
            reward = fields.stack_floats(rewards, (), "reward")
            frames = [leaf.read(observations, infos) for leaf in self.layout.leaves]
        except fields.BadValue as bad:
            raise self._bad_data(bad) from None
        return source.Steps(np.array(step_types, np.int32), reward, discount, frames, numbers)

    def close(self) -> None:
        """Closes every environment, and then raises the first failure, if any."""
        failures: list[BaseException] = []
        envs, self.envs = self.envs, []
        for env in envs:
            del _drivers[id(habits.core(env))]
        for index, env in zip(self._indices, envs, strict=False):
            # A stop request stays pending, and must not leave the other environments open.
            with contextlib.suppress(phases.StopRequested):
                self._poll(index)
            try:
                self._call(index, "while it was being closed", env.close)
            except errors.Error as error:
                failures.append(error)
        with contextlib.suppress(phases.StopRequested):
            self._poll(None)
        for failure in failures[1:]:
            console.warn(str(failure))
        if failures:
            raise failures[0]

    def _adopt(self, env: gymnasium.Env) -> None:
        core = habits.core(env)
        if id(core) in _drivers:
            raise errors.ConfigError(
                f"The same {type(core).__name__} object was given for two environments, which "
                "would step and reset each other. Give its class, or a function that makes a new "
                "one at each call.",
                ids.SETTING,
            )
        _drivers[id(core)] = self
        self.envs.append(env)

    def _reset_one(self, index: int, env: gymnasium.Env) -> tuple[Any, Any]:
        self._poll(index)
        seed = self._unused_seeds.pop(index, None)
        try:
            result = env.reset(seed=None) if seed is None else _first_reset(env, seed)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise TypeError("reset() must return (observation, info), where info is a dict.")
        except (Exception, SystemExit) as error:
            raise _raised(index, f"in its reset at step {self._num_steps}") from secrets.as_cause(
                error
            )
        return result

    def _with_any_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        """A terminal state has no value for a mask to decide, so its `info` may omit one."""
        return {specs.ACTION_MASK: np.ones(self.layout.leaves[-1].shape), **info}

    def _check_no_mask_is_missed(self, infos: list[dict[str, Any]]) -> None:
        if not (self._is_masked or self.layout.action.is_continuous):
            for row, info in enumerate(infos):
                if isinstance(info, Mapping) and specs.ACTION_MASK in info:
                    raise fields.BadValue(
                        row, "info has an action_mask, but that of reset had none"
                    )

    @staticmethod
    def _call(index: int, when: str, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except errors.ConfigError:
            raise
        except (Exception, SystemExit) as error:
            raise _raised(index, when) from secrets.as_cause(error)

    def _bad_data(self, bad: fields.BadValue) -> errors.TrainingError:
        when = "in its reset at" if self._step_types[bad.row] == FIRST else "at"
        return errors.TrainingError(
            f"Environment {self._indices[bad.row]} returned bad data {when} step "
            f"{self._num_steps}: {bad}. Fix the environment, or correct the value in a wrapper."
        )


def _first_reset(env: gymnasium.Env, seed: int) -> Any:
    with seeding.new_generators(seed, seeding.FIRST_RESET):
        seeding.seed_environment(env, seed)
        return env.reset(seed=seed)


def _raised(index: int, when: str) -> errors.TrainingError:
    """Returns the error that reports the exception being handled."""
    details = secrets.hide(traceback.format_exc().rstrip())
    return errors.TrainingError(f"Environment {index} raised an exception {when}:\n{details}")
