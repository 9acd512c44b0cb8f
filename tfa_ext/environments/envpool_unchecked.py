"""EnvPool's own version of any id, which stored runs were trained on and go on using."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from tfa_ext import errors
from tfa_ext.environments import envpool_backend, ids

NAME = "envpool_unchecked"  # as a value of `load_environment.backend`
_DOOM = {"stack_num": 1, "use_combined_action": True}  # we stack; buttons become one choice


@dataclasses.dataclass(frozen=True)
class Task:
    """An id of EnvPool's with its settings. Calling it makes one Gymnasium environment."""

    id: str
    config: dict[str, Any]
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"]}

    def __call__(self, render_mode: str | None = None) -> gymnasium.Env:
        if render_mode is not None:
            errors.check_choice("render_mode", render_mode, self.metadata["render_modes"])
        return _Single(self, render_mode)

    @property
    def max_episode_steps(self) -> int:
        return self.config["max_episode_steps"]

    def start(self, seeds: Sequence[int], num_threads: int, render_mode: str | None = None) -> Any:
        if "use_combined_action" in self.config:
            _make_doom_folder()
            if len(seeds) > 1:
                # Engines are forked side by side. A fork stops OpenBLAS's threads, and two that do
                # so at once can hang, so one engine goes first.
                self.start(seeds[:1], 1).close()
        options = {"num_envs": len(seeds), "env_seed": list(seeds), "num_threads": num_threads}
        return envpool_backend.import_envpool().make_gymnasium(
            self.id, render_mode=render_mode, **options, **self.config
        )

    def spaces(self) -> tuple[spaces.Space, spaces.Space]:
        """As Gymnasium's version has them: a mission is text, not bytes to learn from."""
        spec = envpool_backend.import_envpool().make_spec(self.id, **self.config)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its own bounds
            seen, actions = spec.gymnasium_observation_space, spec.gymnasium_action_space
        if isinstance(seen, spaces.Dict) and "mission" in seen.spaces:
            seen = spaces.Dict(
                {**seen.spaces, "mission": spaces.Text(np.size(seen["mission"].sample()))}
            )
        return seen, actions


def find(env_name: object, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Task:
    """Returns the task. `kwargs` are EnvPool's own settings."""
    envpool = envpool_backend.import_envpool()
    if not isinstance(env_name, str) or env_name not in envpool.list_all_envs():
        raise errors.refuse(ids.SETTING, env_name, "one of EnvPool's ids")
    defaults = envpool.make_spec(env_name).config._asdict()
    config = (_DOOM if "vzd_path" in defaults else {}) | dict(kwargs)
    config["max_episode_steps"] = max_episode_steps or defaults["max_episode_steps"]
    return Task(env_name, config)


class _Single(gymnasium.Env):
    """A pool of one, to be inspected, watched or played. A seed starts a new pool."""

    def __init__(self, task: Task, render_mode: str | None) -> None:
        self._task, self.render_mode = task, render_mode
        self.observation_space, self.action_space = task.spaces()
        self._pool: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or self._pool is None:
            self.close()
            seed = int(self.np_random.integers(2**31)) if seed is None else seed
            self._pool = self._task.start([seed], 1, self.render_mode)
        return self._unbatch(*self._pool.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._pool.step(np.array([action]))
        observation, info = self._unbatch(observation, info)
        return observation, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return self._pool.render()[0] if self.render_mode else None

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _unbatch(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        observation = _first(observation)
        if isinstance(observation, dict) and "mission" in observation:
            observation["mission"] = observation["mission"].tobytes().rstrip(b"\0").decode()
        info = _first(info)
        self.agent_pos = info.get("agent_pos")  # where MiniGrid itself has it
        info.pop("action_mask", None)  # the pool that trains reads none
        return observation, info


def _make_doom_folder() -> None:
    """Doom's engines would race to make it, and the pool would wait for ever for the loser."""
    try:
        Path("_vizdoom").mkdir(exist_ok=True)
    except OSError as error:
        raise errors.ConfigError(
            f"ViZDoom cannot write to {Path.cwd()}: {error.strerror}. Start from another directory."
        ) from error


def _first(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _first(value) for key, value in batch.items()}
    return tuple(map(_first, batch)) if isinstance(batch, tuple) else batch[0]
