"""Steps an id in EnvPool, whose environments are written in C++."""

import dataclasses
import importlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from tfa_ext import errors
from tfa_ext.environments import ids, source
from tfa_ext.environments.spaces import fields, preprocessing
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.supervision import phases

_BACKEND, _KWARGS = "load_environment.backend", "load_environment.env_kwargs"
_OURS = ("num_envs", "batch_size", "num_threads", "seed", "env_seed", "max_episode_steps")
_DOOM = {"stack_num": 1, "use_combined_action": True}  # we stack; buttons become one choice
UNSOLVABLE = "MiniGrid-MultiRoom-"  # EnvPool 1.2.5 puts doors in the corners of these ids' rooms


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
        return _import().make_gymnasium(self.id, render_mode=render_mode, **options, **self.config)

    def spaces(self) -> tuple[spaces.Space, spaces.Space]:
        """As Gymnasium's version has them: a mission is text, not bytes to learn from."""
        spec = _import().make_spec(self.id, **self.config)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its own bounds
            seen, actions = spec.gymnasium_observation_space, spec.gymnasium_action_space
        if isinstance(seen, spaces.Dict) and "mission" in seen.spaces:
            seen = spaces.Dict(
                {**seen.spaces, "mission": spaces.Text(np.size(seen["mission"].sample()))}
            )
        return seen, actions


def find(env_name: object, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Task:
    """Returns the task, or refuses what EnvPool cannot run."""
    envpool = _import()
    if not isinstance(env_name, str) or env_name not in envpool.list_all_envs():
        hint = ids.nearest(str(env_name), envpool.list_all_envs())
        raise errors.ConfigError(
            f"EnvPool has no environment called {env_name!r}.{hint} "
            f"To run it in Python, set {_BACKEND} = 'gymnasium'.",
            ids.SETTING,
            _BACKEND,
        )
    if env_name.startswith(UNSOLVABLE):
        raise errors.ConfigError(
            f"Many of the mazes that EnvPool draws for {env_name} have no way to the goal, so no "
            f"agent could solve them. Set {_BACKEND} = 'gymnasium'.",
            _BACKEND,
        )
    defaults = envpool.make_spec(env_name).config._asdict()
    if "repeat_action_probability" in defaults:
        wanted = "'gymnasium' for Atari, which ale-py already steps natively and as fast"
        raise errors.refuse(_BACKEND, "envpool", wanted)
    known = [name for name in defaults if name not in _OURS]
    if not set(kwargs) <= set(known):
        raise errors.refuse(_KWARGS, kwargs, f"some of EnvPool's settings: {', '.join(known)}")
    config = (_DOOM if "vzd_path" in defaults else {}) | dict(kwargs)
    config["max_episode_steps"] = max_episode_steps or defaults["max_episode_steps"]
    try:
        envpool.make_spec(env_name, **config)
    except (TypeError, ValueError) as error:
        shown = {name: defaults[name] for name in kwargs}
        raise errors.refuse(_KWARGS, kwargs, f"values like EnvPool's own, {shown}") from error
    return Task(env_name, config)


class EnvPoolSource:
    """A `Source` whose environments all step in one native call."""

    def __init__(
        self,
        task: Task,
        seeds: Mapping[int, int],
        wanted: preprocessing.Preprocessing,
        num_threads: int,
    ) -> None:
        self.layout = layout_lib.describe(*task.spaces(), wanted, {})
        self._indices, self._was_last = list(seeds), np.zeros(len(seeds), bool)
        self._pool = task.start(list(seeds.values()), num_threads)

    def reset(self) -> source.Steps:
        self._was_last.fill(False)
        observation, _ = self._pool.reset()
        return source.first_steps(self._read(observation, np.zeros(len(self._indices)))[1])

    def step(self, actions: np.ndarray) -> source.Steps:
        space = self.layout.action
        if not space.is_continuous and ((actions < space.low) | (actions > space.high)).any():
            raise ValueError(f"Expected actions from {space.low} to {space.high}, got {actions}.")
        observation, reward, terminated, truncated, _ = self._pool.step(space.native(actions))
        phases.poll()
        step_type = source.step_types(self._was_last, terminated | truncated)
        self._was_last = step_type == source.LAST
        reward, frames = self._read(observation, reward)
        return source.Steps(step_type, reward, (~terminated).astype(np.float32), frames)

    def close(self) -> None:
        self._pool.close()
        del self._pool  # it ends its threads only when it is destroyed

    def _read(self, observation: Any, reward: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        frames = []
        try:
            for leaf in self.layout.leaves:
                values = observation
                for key in leaf.path:
                    values = values[key]
                frames.append(leaf.convert(values))
            return fields.stack_floats(reward, (), "reward"), frames
        except fields.BadValue as bad:
            raise errors.TrainingError(
                f"Environment {self._indices[bad.row]} returned bad data: {bad}."
            ) from None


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


def _import() -> Any:
    # Its import sets these, after which the user's own `plt.show()` would show nothing. Matplotlib
    # reads them once, so it goes first.
    unset = {"MPLBACKEND", "MPLCONFIGDIR"} - os.environ.keys()
    try:
        importlib.import_module("matplotlib")
        import envpool  # Optional, and slow to load.
    except ImportError as error:
        raise errors.ConfigError(
            f"{_BACKEND} = 'envpool' needs EnvPool: {error}. Run: pip install envpool", _BACKEND
        ) from error
    for name in unset:
        os.environ.pop(name, None)
    return envpool
