"""What a Gymnasium `VectorEnv` says of itself, and one of a single row as a plain environment."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, utils

from tfa_ext import errors
from tfa_ext.environments import ids, secrets, taking_apart
from tfa_ext.environments.spaces import fields

RESET_MASK = "reset_mask"
_FINAL_OBSERVATION = ("final_obs", "final_observation")  # the second until Gymnasium 1.0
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
    if not isinstance(env, VectorEnv) or env.num_envs != count:
        raise errors.ConfigError(
            f"{name} returned {secrets.hide(repr(env)):.80} for num_envs={count}. It must return "
            "a gymnasium.vector.VectorEnv of that many environments.",
            ids.SETTING,
        )
    return env


def mode_of(env: VectorEnv) -> AutoresetMode:
    if isinstance(inner := env.unwrapped, SyncVectorEnv):  # its metadata may be shared with others
        return AutoresetMode(inner.autoreset_mode)
    mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    if mode not in (*AutoresetMode, *(each.value for each in AutoresetMode)):
        raise errors.refuse("metadata['autoreset_mode']", mode, "a gymnasium.vector.AutoresetMode")
    return AutoresetMode(mode)


def form_of(env: VectorEnv) -> Literal["sync", "async", "wrapped async", "whole", "rows"]:
    """The first two are taken apart. The last can be stepped only as batches of one."""
    was_async = isinstance(env.unwrapped, taking_apart.WasAsync)
    if taking_apart.is_bare(env):
        return "async" if was_async else "sync"
    if was_async:
        return "wrapped async"
    return "whole" if _can_idle_a_row(env) else "rows"


def _can_idle_a_row(env: VectorEnv) -> bool:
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


def info_of_row(info: Mapping[str, Any], row: int, count: int) -> dict[str, Any]:
    """An entry `_key` says which rows have `key`. What has not `count` rows belongs to each."""
    own = {}
    for key, value in info.items():
        is_mask = str(key).startswith("_") and key[1:] in info
        if is_mask or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(value, Mapping):
            own[key] = info_of_row(value, row, count)
        elif isinstance(value, list) and len(value) == count:
            own[key] = value[row]
        elif getattr(value, "ndim", 0) and len(value) == count:
            own[key] = np.asarray(value)[row]
        else:
            own[key] = value
    return own


def entry_by_row(info: Mapping[str, Any], key: str, count: int) -> list[dict[str, Any]]:
    """For each row, an `info` with only this entry."""
    entry = {name: info[name] for name in (key, f"_{key}") if name in info}
    if isinstance(values := entry.get(key), np.ndarray | tuple) and np.all(info.get(f"_{key}", 1)):
        return [{key: value} for value in fields.Batch(values, count).rows(f"info[{key!r}]")]
    return [info_of_row(entry, row, count) for row in range(count)] if entry else [{}] * count


def pop_last_step(info: dict[str, Any], mode: AutoresetMode, row: int) -> tuple[Any, Any] | None:
    """From one row's `info` at an episode's end: its last observation and info, if it restarted."""
    finals = [info.pop(key) for key in _FINAL_OBSERVATION if key in info]
    if mode != AutoresetMode.SAME_STEP:
        if finals and mode == AutoresetMode.NEXT_STEP:
            raise misstated_mode(row)
        return None
    if not finals:
        raise fields.BadValue(row, "info['final_obs'] is missing at an episode's end")
    return finals[0], info.pop("final_info", {})


def misstated_mode(row: int) -> fields.BadValue:
    problem = "it does not restart on the step after an episode's last"
    return fields.BadValue(row, problem, "Say how it does in metadata['autoreset_mode']")


class OneRow(gymnasium.Env):
    """A `VectorEnv` of one environment."""

    def __init__(self, env: VectorEnv) -> None:
        self.env, self.metadata, self.render_mode = env, dict(env.metadata), env.render_mode
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._mode = mode_of(env)
        self._begun: tuple[Any, dict[str, Any]] | None = None  # an episode that it has started

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        begun, self._begun = self._begun, None
        if begun is not None and seed is None and options is None:
            return begun
        observation, info = self.env.reset(seed=seed, options=options)
        return fields.row_of(observation, 0), info_of_row(info, 0, 1)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        empty: Any = utils.create_empty_array(self.action_space, 1)
        actions = utils.concatenate(self.action_space, [action], empty)
        observation, reward, terminated, truncated, info = self.env.step(actions)
        observation, info = fields.row_of(observation, 0), info_of_row(info, 0, 1)
        if (terminated[0] or truncated[0]) and (last := pop_last_step(info, self._mode, 0)):
            self._begun, (observation, info) = (observation, info), last
        return observation, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.env.close()
