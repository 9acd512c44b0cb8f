"""The console as a Gymnasium vector environment. It imports no TensorFlow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import error, spaces, vector

from tfa_ext import errors
from tfa_ext.environments.atari.console.batch import Batch, Steps
from tfa_ext.environments.atari.console.settings import Settings


class ConsoleVectorEnv(vector.VectorEnv):
    """Atari games, skipped, pooled, shrunk and stacked as by ale-py's `AtariVectorEnv`.

    Observations are uint8 [B, stack_num, H, W], with a last axis of 3 in colour. Rewards are not
    clipped. After an episode ends, the row's next step starts another. `batch` saves and loads
    states, which do not hold the stack.

    Args:
        game: The name of a ROM, such as `montezuma_revenge`.
        num_envs: How many games are played at once.
        stack_num: How many frames each observation holds, the oldest first. An episode's first
            observation is padded with black ones.
        num_threads: How many threads step the games on the CPU.
        backend: `cpu`, or `cuda`, which returns observations on the GPU and stacks none.
        render_mode: None, or `rgb_array`, which is slower.
        **settings: The other fields of `Settings`.
    """

    def __init__(
        self,
        game: str,
        num_envs: int,
        *,
        stack_num: int = 4,
        num_threads: int = 1,
        backend: str = "cpu",
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs = errors.check_int("num_envs", num_envs)
        stack_num = errors.check_int("stack_num", stack_num)
        if backend == "cuda" and stack_num != 1:
            raise errors.refuse("stack_num", stack_num, "1 on a GPU, and stack the frames there")
        if render_mode is not None:
            errors.check_choice("render_mode", render_mode, ["rgb_array"])
            settings["keeps_screens"] = True
        rules = Settings(game, **settings)
        self.render_mode = render_mode
        self.metadata = {
            "autoreset_mode": vector.AutoresetMode.NEXT_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": 60 / rules.frame_skip,
        }
        shape = (stack_num, *(rules.size if rules.grayscale else rules.frame_shape))
        self.single_observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.single_action_space = spaces.Discrete(len(rules.actions))
        self.observation_space = vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = vector.utils.batch_space(self.single_action_space, num_envs)
        seeds = np.random.default_rng().integers(2**63, size=self.num_envs).tolist()
        self.batch = Batch(rules, seeds, num_threads, backend)
        self._shape = (self.num_envs, *shape)
        self._stack = np.zeros((self.num_envs, stack_num - 1, *shape[1:]), np.uint8)
        self._is_reset = False

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode in every row. One `seed` gives the row `i` the seed `seed + i`."""
        if options:
            raise errors.refuse("options", options, "None. For some rows, use `batch.restart`")
        seeds: Any = seed
        if seed is not None and np.ndim(seed) == 0:
            first = errors.check_int("seed", seed, 0)
            super().reset(seed=first)
            seeds = range(first, first + self.num_envs)
        steps = self.batch.reset(seeds=seeds)
        self._is_reset = True
        return self._observe(steps), self._info(steps)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if not self._is_reset:
            raise error.ResetNeeded("Call reset before step.")
        steps = self.batch.step(actions)
        endings = steps.is_terminated, steps.is_truncated
        return self._observe(steps), steps.reward.astype(np.float64), *endings, self._info(steps)

    def render(self) -> tuple[np.ndarray, ...] | None:
        """Returns each row's screen in RGB, if there is a `render_mode`."""
        if self.render_mode is None:
            return None
        return tuple(self.batch.screen(row) for row in range(self.num_envs))

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "batch"):
            self.batch.close()

    def _observe(self, steps: Steps) -> Any:
        frames = steps.frames.reshape(self.num_envs, 1, *self._shape[2:])
        if not self._stack.size:
            return frames
        self._stack[steps.is_first] = 0
        observations = np.concatenate([self._stack, frames], axis=1)
        self._stack[:] = observations[:, 1:]
        return observations

    def _info(self, steps: Steps) -> dict[str, np.ndarray]:
        return {"lives": steps.lives, "_lives": np.ones(self.num_envs, bool)}
