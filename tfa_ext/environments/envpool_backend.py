"""Steps an id in EnvPool, whose environments are written in C++."""

import importlib
import os
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfa_ext import errors
from tfa_ext.environments import ids
from tfa_ext.environments.envpool_families import BACKEND
from tfa_ext.supervision.memory import limits

_BOX, _GREY = 7, 5  # MiniGrid's codes
_NO_BALL = {(8, 3), (7, 3), (9, 3), (8, 2), (8, 4)}  # cells of ObstructedMaze's second room
_NO_LIMIT = 2**30
_DOOM = {"stack_num": 1, "use_combined_action": True}  # we stack; buttons become one choice


class Pool(gymnasium.vector.VectorEnv):
    """EnvPool takes its seeds when it starts, so a reset with seeds starts it."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, task_id: str, num_envs: int, num_threads: int, **config: Any) -> None:
        self.num_envs, self._task_id = num_envs, task_id
        self._config = config | {"num_threads": num_threads}
        self.native: Any = None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None or self.native is None:
            self.close_extras()
            seed = int(self.np_random.integers(2**30)) if seed is None else seed
            self._start(seed if isinstance(seed, list) else [*range(seed, seed + self.num_envs)])
        return self._shown(self.native.reset()[0], np.arange(self.num_envs)), {}

    def step(self, actions: np.ndarray) -> Any:
        self.send(actions)
        return self.recv()

    def send(self, actions: np.ndarray) -> None:
        space = self.single_action_space
        if isinstance(space, spaces.Discrete):
            low, high = space.start, space.start + space.n - 1
            if actions.min() < low or actions.max() > high:
                raise ValueError(f"Expected actions from {low} to {high}, got {actions}.")
        self.native.send(actions)

    def recv(self) -> Any:
        observation, reward, terminated, truncated, info = self.native.recv()
        begun = np.flatnonzero(info["elapsed_step"] == 0)
        return self._shown(observation, begun), reward, terminated, truncated, {}

    def close_extras(self, **kwargs: Any) -> None:
        native, self.native = self.native, None  # it ends its threads only when it is destroyed
        if native is not None:
            native.close()

    def _start(self, seeds: list[int]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of spaces that go unused
            make = import_envpool().make_gymnasium
            self.native = make(self._task_id, num_envs=len(seeds), env_seed=seeds, **self._config)
            _ = self.native.observation_space  # built once, on first use

    def _shown(self, observation: Any, begun: np.ndarray) -> Any:
        """A maze's mission comes as bytes, which are no numbers to learn from."""
        if isinstance(observation, dict) and "mission" in observation:
            observation["mission"] = ("",) * self.num_envs
        return observation


class OwnPool(Pool):
    """EnvPool's own version of a task, with its own settings, as the id `EnvPool/<task_id>`."""

    metadata = Pool.metadata | {"render_modes": ["rgb_array"]}

    def __init__(
        self, task_id: str, num_envs: int, render_mode: str | None = None, **config: Any
    ) -> None:
        envpool = import_envpool()
        if task_id not in envpool.list_all_envs():
            raise errors.refuse(ids.SETTING, task_id, "EnvPool/ and one of envpool.list_all_envs()")
        self._is_doom = hasattr(envpool.make_spec(task_id).config, "vzd_path")
        config = (_DOOM if self._is_doom else {}) | config
        threads = min(num_envs, limits.cpu_limit())
        super().__init__(task_id, num_envs, threads, render_mode=render_mode, **config)
        spec, self.render_mode = envpool.make_spec(task_id, **config), render_mode
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its own bounds
            seen, actions = spec.gymnasium_observation_space, spec.gymnasium_action_space
        if isinstance(seen, spaces.Dict) and "mission" in seen.spaces:
            seen = spaces.Dict({**seen.spaces, "mission": spaces.Text(1)})
        self.single_observation_space, self.single_action_space = seen, actions

    def render(self) -> Any:
        return self.native.render() if self.render_mode else None

    def _start(self, seeds: list[int]) -> None:
        if self._is_doom:
            # Its engines would race to make this folder. They are forked side by side, and two
            # forks that stop OpenBLAS's threads at once can hang, so one engine goes first.
            Path("_vizdoom").mkdir(exist_ok=True)
            super()._start(seeds[:1])
            self.close_extras()
        super()._start(seeds)


class MatchedPool(Pool):
    """A pool that ends, pays and shows its episodes as the `original` environment does.

    At its own time limit EnvPool does not say whether the episode also terminated. So the limit is
    kept here, and so is a maze's reward, which depends on it. In ObstructedMaze, EnvPool's boxes
    have another colour, and with two rooms its ball can lie where the original's never does.
    """

    def __init__(self, original: gymnasium.Env, num_envs: int, num_threads: int) -> None:
        assert original.spec is not None
        super().__init__(original.spec.id, num_envs, num_threads, max_episode_steps=_NO_LIMIT)
        self.single_observation_space = original.observation_space
        self.single_action_space = original.action_space
        self._maze_steps = getattr(original.unwrapped, "max_steps", None)
        self._limit = min(filter(None, (self._maze_steps, original.spec.max_episode_steps)))
        self._has_blue_boxes = "ObstructedMaze" in original.spec.id
        self._has_stray_balls = "ObstructedMaze-1D" in original.spec.id
        self._was_cut = np.zeros(num_envs, bool)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._was_cut = np.zeros(self.num_envs, bool)
        return super().reset(**options)

    def recv(self) -> Any:
        observation, reward, terminated, _, info = self.native.recv()
        elapsed = info["elapsed_step"]
        if self._was_cut.any():
            rows = np.flatnonzero(self._was_cut)
            self._restart(observation, rows)
            reward[rows], terminated[rows], elapsed[rows] = 0, False, 0
        observation = self._shown(observation, np.flatnonzero(elapsed == 0))
        if self._maze_steps:
            reward = np.where(reward > 0, 1 - 0.9 * elapsed / self._maze_steps, reward)
        self._was_cut = (elapsed >= self._limit) & ~terminated
        return observation, reward, terminated, self._was_cut, {}

    def _restart(self, observation: Any, rows: np.ndarray) -> None:
        """Resets these environments, and writes what they show into `observation`."""
        first, info = self.native.reset(rows.astype(np.int32))
        _put(first, observation, info["env_id"])

    def _shown(self, observation: Any, begun: np.ndarray) -> Any:
        while self._has_stray_balls and len(begun):
            begun = begun[[maze.target_pos in _NO_BALL for maze in self.native.debug_states(begun)]]
            if len(begun):
                self._restart(observation, begun)
        if self._has_blue_boxes:
            cells = observation["image"]
            cells[..., 1][cells[..., 0] == _BOX] = _GREY
        return super()._shown(observation, begun)


def _put(part: Any, whole: Any, rows: np.ndarray) -> None:
    if isinstance(whole, dict):
        for key in whole:
            whole[key][rows] = part[key]
    else:
        whole[rows] = part


def import_envpool() -> Any:
    """Returns the module, or refuses the backend if it is not installed."""
    # Its import sets these, after which the user's own `plt.show()` would show nothing. Matplotlib
    # reads them once, so it goes first.
    unset = {"MPLBACKEND", "MPLCONFIGDIR"} - os.environ.keys()
    try:
        importlib.import_module("matplotlib")
        import envpool  # Optional, and slow to load.
    except ImportError as error:
        raise errors.ConfigError(
            f"{BACKEND} = 'envpool' needs EnvPool: {error}. Run: pip install envpool", BACKEND
        ) from error
    for name in unset:
        os.environ.pop(name, None)
    return envpool
