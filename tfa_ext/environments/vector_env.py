"""What a Gymnasium `VectorEnv` says of itself, and one of a single row as a plain environment."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, utils

from tfa_ext import errors
from tfa_ext.environments import ids, secrets

FINAL_OBSERVATION, FINAL_INFO, RESET_MASK = "final_obs", "final_info", "reset_mask"
HOW_TO_GIVE = (
    "Give a function that makes a new one, such as env_name=lambda num_envs: MyVectorEnv(num_envs)."
)


def takes_num_envs(function: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether it makes a batch. A plain environment may have an argument of that name too."""
    is_plain = inspect.isclass(function) and not issubclass(function, VectorEnv)
    if is_plain or "num_envs" in kwargs or "num_envs" in getattr(function, "keywords", ()):
        return False
    return "num_envs" in inspect.signature(function).parameters


def checked(env: Any, name: str, count: int) -> VectorEnv:
    """Returns `env`, or its like that restarts on the step after an episode's last."""
    if not isinstance(env, VectorEnv) or env.num_envs != count:
        raise errors.ConfigError(
            f"{name} returned {secrets.hide(repr(env)):.80} for num_envs={count}. It must return "
            "a gymnasium.vector.VectorEnv of that many environments.",
            ids.SETTING,
        )
    if mode_of(env) == AutoresetMode.NEXT_STEP:
        return env
    # Gymnasium's own two only step plain environments, and can do that in any mode.
    if type(env) is SyncVectorEnv:
        env.autoreset_mode = AutoresetMode.NEXT_STEP
    elif type(env) is AsyncVectorEnv:
        env.close()
        return AsyncVectorEnv(
            env.env_fns, env.shared_memory, context=env.context, daemon=env.daemon
        )
    return env


def mode_of(env: VectorEnv) -> AutoresetMode:
    inner = env.unwrapped
    if type(inner) in (SyncVectorEnv, AsyncVectorEnv):  # their metadata may be shared with others
        return AutoresetMode(vars(inner)["autoreset_mode"])
    mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    if mode not in (*AutoresetMode, *(each.value for each in AutoresetMode)):
        raise errors.refuse("metadata['autoreset_mode']", mode, "a gymnasium.vector.AutoresetMode")
    return AutoresetMode(mode)


def can_idle_a_row(env: VectorEnv) -> bool:
    """Between two episodes a row sits one step out, for which it must restart when it is told."""
    if mode_of(env) != AutoresetMode.SAME_STEP:
        return True
    options = _Watched({RESET_MASK: np.ones(env.num_envs, bool)})
    env.reset(seed=0)
    env.reset(options=options)
    return options.was_read


class _Watched(dict):
    """Options that know whether their mask was looked up."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key == RESET_MASK
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read |= key == RESET_MASK
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.was_read |= key == RESET_MASK
        return super().pop(key, *default)


def info_of_row(info: Mapping[str, Any], row: int) -> dict[str, Any]:
    """An entry `_key` says which rows have `key`. What has no rows belongs to each."""
    own = {}
    for key, value in info.items():
        is_mask = str(key).startswith("_") and key[1:] in info
        if is_mask or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(value, Mapping):
            own[key] = info_of_row(value, row)
        elif isinstance(value, list):
            own[key] = value[row]
        elif hasattr(value, "ndim") and value.ndim:
            own[key] = np.asarray(value)[row]
        else:
            own[key] = value
    return own


def row_of(batch: Any, row: int) -> Any:
    """A copy, since a vector environment may write over what it has returned."""
    if isinstance(batch, Mapping):
        return {key: row_of(value, row) for key, value in batch.items()}
    if isinstance(batch, tuple):
        is_text = isinstance(batch[0], str)
        return batch[row] if is_text else tuple(row_of(value, row) for value in batch)
    return np.asarray(batch)[row].copy() if np.asarray(batch).dtype != object else batch[row]


class OneRow(gymnasium.Env):
    """A `VectorEnv` of one environment."""

    def __init__(self, env: VectorEnv) -> None:
        self.env, self.metadata, self.render_mode = env, dict(env.metadata), env.render_mode
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._restarts_itself = mode_of(env) == AutoresetMode.SAME_STEP
        self._begun: tuple[Any, dict[str, Any]] | None = None  # an episode that it has started

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        begun, self._begun = self._begun, None
        if begun is not None and seed is None and options is None:
            return begun
        observation, info = self.env.reset(seed=seed, options=options)
        return row_of(observation, 0), info_of_row(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        empty: Any = utils.create_empty_array(self.action_space, 1)
        actions = utils.concatenate(self.action_space, [action], empty)
        observation, reward, terminated, truncated, info = self.env.step(actions)
        observation, info = row_of(observation, 0), info_of_row(info, 0)
        if self._restarts_itself and (terminated[0] or truncated[0]):
            last = info.pop(FINAL_OBSERVATION), info.pop(FINAL_INFO, {})
            self._begun, (observation, info) = (observation, info), last
        return observation, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.env.close()
