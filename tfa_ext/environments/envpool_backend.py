"""Steps an id in EnvPool, whose environments are written in C++."""

import importlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from tfa_ext import errors
from tfa_ext.environments import source
from tfa_ext.environments.envpool_families import BACKEND
from tfa_ext.environments.spaces import fields
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.supervision import phases

_BOX, _GREY = 7, 5  # MiniGrid's codes
_NO_BALL = {(8, 3), (7, 3), (9, 3), (8, 2), (8, 4)}  # cells of ObstructedMaze's second room
_NO_LIMIT = 2**30


class MatchedPool:
    """A pool that ends, pays and shows its episodes as the `original` environment does.

    At its own time limit EnvPool does not say whether the episode also terminated. So the limit is
    kept here, and so is a maze's reward, which depends on it. In ObstructedMaze, EnvPool's boxes
    have another colour, and with two rooms its ball can lie where the original's never does.
    """

    def __init__(self, original: gymnasium.Env, seeds: Sequence[int], num_threads: int) -> None:
        assert original.spec is not None
        self._maze_steps = getattr(original.unwrapped, "max_steps", None)
        self._limit = min(filter(None, (self._maze_steps, original.spec.max_episode_steps)))
        self._has_blue_boxes = "ObstructedMaze" in original.spec.id
        self._has_stray_balls = "ObstructedMaze-1D" in original.spec.id
        self._was_cut = np.zeros(len(seeds), bool)
        options = {"num_envs": len(seeds), "env_seed": list(seeds), "num_threads": num_threads}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of spaces that go unused
            make = import_envpool().make_gymnasium
            self.native = make(original.spec.id, max_episode_steps=_NO_LIMIT, **options)
            _ = self.native.observation_space  # built once, on first use

    def reset(self) -> tuple[Any, dict[str, Any]]:
        self._was_cut.fill(False)
        observation, info = self.native.reset()
        self._redraw_strays(observation, info["env_id"])
        return self._recolour(observation), info

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        observation, reward, terminated, _, info = self.native.step(actions)
        elapsed = info["elapsed_step"]
        if self._was_cut.any():
            rows = np.flatnonzero(self._was_cut)
            self._restart(observation, rows)
            reward[rows], terminated[rows], elapsed[rows] = 0, False, 0
        self._redraw_strays(observation, np.flatnonzero(elapsed == 0))
        if self._maze_steps:
            reward = np.where(reward > 0, 1 - 0.9 * elapsed / self._maze_steps, reward)
        self._was_cut = (elapsed >= self._limit) & ~terminated
        return self._recolour(observation), reward, terminated, self._was_cut, info

    def close(self) -> None:
        self.native.close()

    def _restart(self, observation: Any, rows: np.ndarray) -> None:
        """Resets these environments, and writes what they show into `observation`."""
        first, info = self.native.reset(rows.astype(np.int32))
        _put(first, observation, info["env_id"])

    def _redraw_strays(self, observation: Any, rows: np.ndarray) -> None:
        while self._has_stray_balls and len(rows):
            rows = rows[[maze.target_pos in _NO_BALL for maze in self.native.debug_states(rows)]]
            if len(rows):
                self._restart(observation, rows)

    def _recolour(self, observation: Any) -> Any:
        if self._has_blue_boxes:
            cells = observation["image"]
            cells[..., 1][cells[..., 0] == _BOX] = _GREY
        return observation


class EnvPoolSource:
    """A `Source` whose environments all step in one native call."""

    def __init__(self, pool: Any, layout: layout_lib.Layout, indices: Sequence[int]) -> None:
        self.pool, self.layout = pool, layout
        self._indices, self._was_last = indices, np.zeros(len(indices), bool)

    def reset(self) -> source.Steps:
        self._was_last.fill(False)
        observation, _ = self.pool.reset()
        return source.first_steps(self._read(observation, np.zeros(len(self._indices)))[1])

    def step(self, actions: np.ndarray) -> source.Steps:
        (space,) = self.layout.action.parts.values()
        if not space.is_continuous and ((actions < space.low) | (actions > space.high)).any():
            raise ValueError(f"Expected actions from {space.low} to {space.high}, got {actions}.")
        observation, reward, terminated, truncated, _ = self.pool.step(space.native(actions))
        phases.poll()
        step_type = source.step_types(self._was_last, terminated | truncated)
        self._was_last = step_type == source.LAST
        reward, frames = self._read(observation, reward)
        return source.Steps(step_type, reward, (~terminated).astype(np.float32), frames)

    def close(self) -> None:
        self.pool.close()
        del self.pool  # it ends its threads only when it is destroyed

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
