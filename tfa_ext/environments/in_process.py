"""Steps several Gymnasium environments one after another, in this process."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from tfa_ext import console, errors
from tfa_ext.environments import endings, guards, habits, ids, secrets, seeding, source
from tfa_ext.environments.definition import Definition
from tfa_ext.environments.source import FIRST, LAST, MID
from tfa_ext.environments.spaces import fields
from tfa_ext.supervision import phases

# The open batch that drives each environment, by the id of its innermost object.
_drivers: "weakref.WeakValueDictionary[int, InProcess]" = weakref.WeakValueDictionary()


class InProcess:
    """A `Source` of environments that live in this process, and so step in `recv`.

    Args:
        definition: What builds them.
        seeds: Each environment's seed, by the index that errors call it.
        poll: Called with an environment's index before each call into it, and with None after
            the last of a batch.
    """

    def __init__(
        self, definition: Definition, seeds: Mapping[int, int], poll: Callable[[int | None], None]
    ) -> None:
        self.envs: list[gymnasium.Env] = []
        self._indices, self._unused_seeds, self._poll = list(seeds), dict(seeds), poll
        self._step_types = [LAST] * len(seeds)
        self._num_steps = 0
        try:
            with source.blaming(None, source.CREATING):
                for env in definition.copies(self._indices, self._create):
                    self._adopt(env)
            # Only a reset shows whether `info` holds an action mask. Its result is kept for later.
            first = self._reset_one(self._indices[0], self.envs[0])
            self._early_resets = {self._indices[0]: first}
            self._ends_returns = source.ENDS_RETURN in first[1]
            poll(None)
            rules = definition.preprocessing, first, definition.is_for_learning
            try:
                self._reader = guards.Reader(self.envs[0], *rules)
            except fields.BadValue as bad:
                raise source.bad_data(bad, self._indices, 0) from None
            self.layout = self._reader.layout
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
        try:
            return source.first_steps(self._reader.read(*zip(*results, strict=True)))
        except fields.BadValue as bad:
            raise source.bad_data(bad, self._indices, self._num_steps) from None

    def send(self, actions: np.ndarray) -> None:
        self._actions = self.layout.action.split(actions)

    def recv(self) -> source.Steps:
        poll, step_types = self._poll, self._step_types
        observations, infos, rewards, terminal, numbers = [], [], [], [], {}
        self._num_steps += 1
        rows = zip(self._indices, self.envs, self._actions, strict=True)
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
                        numbers[row] = endings.numbers_in(info)
                        terminal += [row] * bool(terminated)
                    else:
                        step_types[row] = MID
                except fields.BadValue as bad:  # from one of our own wrappers
                    raise source.bad_data(bad, [index], self._num_steps) from None
                except (Exception, SystemExit) as error:
                    failure = source.raised(index, f"at step {self._num_steps}")
                    raise failure from secrets.as_cause(error)
            observations.append(observation)
            infos.append(info)
            rewards.append(reward)
        poll(None)
        discount = np.empty(len(step_types), np.float32)
        discount.fill(1)
        for row in terminal:
            discount[row] = 0
        if self._ends_returns:
            discount[[info.get(source.ENDS_RETURN, False) for info in infos]] = 0
        try:
            reward = fields.stack_floats(rewards, (), "reward")
            frames = self._reader.read(observations, infos, terminal)
        except fields.BadValue as bad:
            raise source.bad_data(bad, self._indices, self._num_steps) from None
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
                with source.blaming(index, source.CLOSING):
                    env.close()
            except errors.Error as error:
                failures.append(error)
        with contextlib.suppress(phases.StopRequested):
            self._poll(None)
        for failure in failures[1:]:
            console.warn(str(failure))
        if failures:
            raise failures[0]

    def _create(self, index: int, make: Callable[[], gymnasium.Env]) -> gymnasium.Env:
        self._poll(index)
        seeded = seeding.new_generators(self._unused_seeds[index], seeding.CREATION)
        fix = " (if it allows only one instance, set --num_parallel_environments=1)"
        with seeded, source.blaming(index, source.CREATING + fix * bool(self.envs)):
            return make()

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
            result = env.reset(seed=None) if seed is None else seeding.first_reset(env, seed)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise TypeError("reset() must return (observation, info), where info is a dict.")
        except (Exception, SystemExit) as error:
            failure = source.raised(index, f"in its reset at step {self._num_steps}")
            raise failure from secrets.as_cause(error)
        return result
