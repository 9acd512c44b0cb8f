"""Steps a Gymnasium `VectorEnv`, whatever its autoreset mode, with no loop over its rows."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tfa_ext import errors, specs
from tfa_ext.environments import endings, secrets, seeding, source, vector_env
from tfa_ext.environments.spaces import fields
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.environments.vector_env import FINAL_INFO, FINAL_OBSERVATION, RESET_MASK
from tfa_ext.supervision import phases


class VectorSource:
    """A `Source`, whose step after an episode's last is only a restart.

    That is Gymnasium's `NEXT_STEP`. In the other two modes, such a row takes that step in an
    episode that nobody sees, and is then reset through its mask. By the toss of a coin it is reset
    twice, or an environment that goes round a list of levels would show only every other one.
    """

    def __init__(
        self, make: Callable[[int], VectorEnv], layout: layout_lib.Layout, seeds: Mapping[int, int]
    ) -> None:
        self.layout, self._indices, self._num_steps = layout, list(seeds), 0
        first = seeds[self._indices[0]]
        seeded = seeding.new_generators(first, seeding.CREATION)
        with self._blaming("while it was being created"), seeded:
            self._env = make(len(seeds))
        self._mode = vector_env.mode_of(self._env)
        takes_list = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._seed: Any = list(seeds.values()) if takes_list else first
        self._was_last, self._coin = np.zeros(len(seeds), bool), np.random.default_rng(first)

    def reset(self) -> source.Steps:
        seed, self._seed = self._seed, None
        self._was_last.fill(False)
        with self._blaming("in its reset"):
            observation, info = self._env.reset(seed=seed)
            return source.first_steps(self._frames(observation, info))

    def step(self, actions: np.ndarray) -> source.Steps:
        self._num_steps += 1
        native, was_last = self.layout.action.native(actions), self._was_last
        phases.poll()
        with self._blaming(None):
            observation, reward, terminated, truncated, info = self._env.step(native)
            shape = was_last.shape
            terminated = fields.checked(terminated, shape, "terminated", 0) != 0
            has_ended = terminated | (fields.checked(truncated, shape, "truncated", 0) != 0)
            reward = np.asarray(reward)
            fields.check_rows(reward, len(was_last), "reward")
            reward = fields.stack_floats(np.where(was_last, 0, reward), (), "reward")
            is_last, numbers = has_ended & ~was_last, {}
            frames = self._frames(observation, info, terminated)
            for row in np.flatnonzero(is_last).tolist():
                numbers[row] = endings.numbers_in(self._finish(frames, info, row, terminated[row]))
            if self._mode == AutoresetMode.NEXT_STEP:
                self._check_is_next_step(has_ended & was_last, is_last, info)
            else:
                needs_reset = has_ended & (self._mode == AutoresetMode.DISABLED)
                self._skip_some_episodes(was_last)
                self._restart(frames, was_last | needs_reset, shown=was_last)
        self._was_last = is_last
        discount = (was_last | ~terminated).astype(np.float32)
        return source.Steps(source.step_types(was_last, is_last), reward, discount, frames, numbers)

    def close(self) -> None:
        with self._blaming("while it was being closed"):
            self._env.close()

    def _finish(self, frames: list[np.ndarray], info: Any, row: int, is_terminal: bool) -> Any:
        """Puts an episode's last observation in its row, and returns its last info."""
        own = vector_env.info_of_row(info, row)
        if self._mode != AutoresetMode.SAME_STEP:
            return own
        if FINAL_OBSERVATION not in own:
            raise fields.BadValue(
                row, f"info[{FINAL_OBSERVATION!r}] is missing at an episode's end"
            )
        last = own.get(FINAL_INFO, {})
        for leaf, frame in zip(self.layout.leaves, frames, strict=True):
            any_mask = {specs.ACTION_MASK: np.ones(leaf.shape)} if is_terminal else {}
            try:
                frame[row] = leaf.read([own[FINAL_OBSERVATION]], [any_mask | last])[0]
            except fields.BadValue as bad:
                raise fields.BadValue(row, str(bad)) from None
        return last

    def _skip_some_episodes(self, rows: np.ndarray) -> None:
        if rows.any() and (again := rows & (self._coin.random(len(rows)) < 0.5)).any():
            self._env.reset(options={RESET_MASK: again})

    def _restart(self, frames: list[np.ndarray], rows: np.ndarray, shown: np.ndarray) -> None:
        if rows.any():
            observation, info = self._env.reset(options={RESET_MASK: rows.copy()})
            if shown.any():
                firsts = self._frames(observation, info, ~shown)
                for frame, first in zip(frames, firsts, strict=True):
                    frame[shown] = first[shown]

    def _check_is_next_step(self, ended_again: np.ndarray, is_last: np.ndarray, info: Any) -> None:
        wrong = is_last if FINAL_OBSERVATION in info else ended_again
        if wrong.any():
            raise fields.BadValue(
                int(wrong.argmax()),
                "it does not restart on the step after an episode's last. Say how it does in "
                "metadata['autoreset_mode']",
            )

    def _frames(self, observation: Any, info: Any, unasked: Any = False) -> list[np.ndarray]:
        """The rows that are `unasked` need no mask."""
        count = len(self._indices)
        return [leaf.read_batch(observation, info, count, unasked) for leaf in self.layout.leaves]

    @contextlib.contextmanager
    def _blaming(self, when: str | None) -> Iterator[None]:
        try:
            yield
        except fields.BadValue as bad:
            raise errors.TrainingError(
                f"Environment {self._indices[bad.row]} returned bad data at step "
                f"{self._num_steps}: {bad}. Fix the environment, or correct the value in a wrapper."
            ) from None
        except errors.Error:
            raise
        except (Exception, SystemExit) as error:
            details = secrets.hide(traceback.format_exc().rstrip())
            raise errors.TrainingError(
                f"The vector environment raised an exception {when or f'at step {self._num_steps}'}"
                f":\n{details}"
            ) from secrets.as_cause(error)
