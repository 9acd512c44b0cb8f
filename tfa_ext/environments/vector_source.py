"""Steps a Gymnasium `VectorEnv`, whatever its autoreset mode, in one call."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from tfa_ext import specs
from tfa_ext.environments import endings, envpool_backend, guards, seeding, source, vector_env
from tfa_ext.environments.definition import Definition
from tfa_ext.environments.spaces import fields
from tfa_ext.environments.vector_env import RESET_MASK
from tfa_ext.supervision import phases


class VectorSource:
    """A `Source`, whose step after an episode's last is only a restart.

    That is Gymnasium's `NEXT_STEP`. In the other two modes, such a row takes that step in an
    episode that nobody sees, and is then reset through its mask. By the toss of a coin it is reset
    twice, or an environment that goes round a list of levels would show only every other one.
    """

    def __init__(self, definition: Definition, seeds: Mapping[int, int], num_threads: int) -> None:
        self._indices, self._num_steps, self._count = list(seeds), 0, len(seeds)
        seed = seeds[self._indices[0]]
        with self._blaming(source.CREATING), seeding.new_generators(seed, seeding.CREATION):
            self.env: Any = definition.make_batch(self._count, num_threads)
        self._was_last, self._coin = np.zeros(self._count, bool), np.random.default_rng(seed)
        self._has_threads = _has_threads(self.env)
        self._actions: Any = None  # of the step that is under way
        try:
            with self._blaming("in its reset"):
                self._mode = vector_env.mode_of(self.env)
                self._early_reset = observation, info = _first_reset(self.env, [*seeds.values()])
                first = fields.row_of(observation, 0), vector_env.info_of_row(info, 0, self._count)
                rules = definition.preprocessing, first, definition.is_for_learning
                self._reader = guards.Reader(self.env, *rules)
            self.layout = self._reader.layout
        except BaseException:
            source.close_after_failure(self)
            raise

    def reset(self) -> source.Steps:
        early, self._early_reset = self._early_reset, None
        self._was_last.fill(False)
        with self._blaming("in its reset"):
            return source.first_steps(self._frames(*early or self.env.reset()))

    def send(self, actions: np.ndarray) -> None:
        native = self.layout.action.native(actions)
        if self._has_threads:
            self.env.send(native)
        self._actions = native

    def recv(self) -> source.Steps:
        self._num_steps += 1
        actions, self._actions, was_last = self._actions, None, self._was_last
        with self._blaming(f"at step {self._num_steps}"):
            result = self.env.recv() if self._has_threads else self.env.step(actions)
            observation, reward, terminated, truncated, info = result
            terminated = fields.checked(terminated, was_last.shape, "terminated", 0) != 0
            truncated = fields.checked(truncated, was_last.shape, "truncated", 0) != 0
            reward = np.where(was_last, 0, fields.Batch(reward, self._count).rows("reward"))
            reward = fields.stack_floats(reward, (), "reward")
            has_ended = terminated | truncated
            is_last, numbers = has_ended & ~was_last, {}
            frames = self._frames(observation, info, np.flatnonzero(terminated).tolist())
            for row in np.flatnonzero(is_last).tolist():
                numbers[row] = endings.numbers_in(self._finish(frames, info, row, terminated[row]))
            if self._mode != AutoresetMode.NEXT_STEP:
                needs_reset = has_ended & (self._mode == AutoresetMode.DISABLED)
                self._skip_some_episodes(was_last)
                self._restart(frames, was_last | needs_reset, shown=was_last)
            elif (ended_again := has_ended & was_last).any():
                raise vector_env.misstated_mode(int(ended_again.argmax()))
        phases.poll()
        self._was_last = is_last
        discount = (was_last | ~terminated).astype(np.float32)
        return source.Steps(source.step_types(was_last, is_last), reward, discount, frames, numbers)

    def close(self) -> None:
        with self._blaming(source.CLOSING):
            if self._has_threads and self._actions is not None:
                self.env.recv()
            self.env.close()

    def _finish(self, frames: list[np.ndarray], info: Any, row: int, is_terminal: bool) -> Any:
        """Puts an episode's last observation in its row, and returns its last info."""
        own = vector_env.info_of_row(info, row, self._count)
        if (last := vector_env.pop_last_step(own, self._mode, row)) is None:
            return own
        try:
            finals = self._reader.read([last[0]], [last[1]], [0] * bool(is_terminal))
        except fields.BadValue as bad:
            bad.row = row
            raise
        for frame, final in zip(frames, finals, strict=True):
            frame[row] = final[0]
        return last[1]

    def _skip_some_episodes(self, rows: np.ndarray) -> None:
        if rows.any() and (again := rows & (self._coin.random(len(rows)) < 0.5)).any():
            self.env.reset(options={RESET_MASK: again})

    def _restart(self, frames: list[np.ndarray], rows: np.ndarray, shown: np.ndarray) -> None:
        if rows.any():
            observation, info = self.env.reset(options={RESET_MASK: rows.copy()})
            if shown.any():
                firsts = self._frames(observation, info, np.flatnonzero(~shown).tolist())
                for frame, first in zip(frames, firsts, strict=True):
                    frame[shown] = first[shown]

    def _frames(
        self, observation: Any, info: Any, need_no_mask: Sequence[int] = ()
    ) -> list[np.ndarray]:
        infos = vector_env.entry_by_row(info, specs.ACTION_MASK, self._count)
        return self._reader.read(fields.Batch(observation, self._count), infos, set(need_no_mask))

    @contextlib.contextmanager
    def _blaming(self, when: str) -> Iterator[None]:
        with source.blaming(None, when):
            try:
                yield
            except fields.BadValue as bad:
                raise source.bad_data(bad, self._indices, self._num_steps) from None


def _has_threads(env: VectorEnv) -> bool:
    """Whether it steps between a `send` and a `recv`, as EnvPool and ALE do."""
    return isinstance(env, envpool_backend.Pool) or type(env).__module__ == "ale_py.vector_env"


def _first_reset(env: VectorEnv, seeds: list[int]) -> Any:
    """Only some kinds take a seed for each row."""
    inner = env.unwrapped
    rows: list[Any] = inner.envs if isinstance(inner, SyncVectorEnv) else []
    seed: Any = seeds if rows or isinstance(inner, envpool_backend.Pool) else seeds[0]
    with seeding.new_generators(seeds[0], seeding.FIRST_RESET):
        for each, own_seed in zip(rows or [env], seeds, strict=False):
            seeding.seed_environment(each, own_seed)
        return env.reset(seed=seed)
