"""What environments written for other libraries do, and a run must honour or refuse."""

import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import vector

from tfa_ext import errors, specs
from tfa_ext.environments import ids, py_adapter, taking_apart, vector_env
from tfa_ext.environments.spaces import actions, preprocessing

_WRAPPERS = (gymnasium.Wrapper, vector.VectorWrapper)


class MaskFromMethod(gymnasium.Wrapper):
    """Puts the result of sb3-contrib's `action_masks()` in `info`, where Gymnasium has masks."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # A state at a time limit still has a value, which its allowed actions decide.
        info = info if terminated else self._with_mask(info)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if specs.ACTION_MASK in info:
            return info
        return {**info, specs.ACTION_MASK: self.env.get_wrapper_attr("action_masks")()}


class MasksFromMethod(vector.VectorWrapper):
    """The same, for a `VectorEnv` whose method gives a mask for each row."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return observation, self._with_masks(info)

    def step(self, actions: Any) -> Any:
        *outcome, info = self.env.step(actions)
        return *outcome, self._with_masks(info)

    def _with_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        return {specs.ACTION_MASK: _mask_method(self.env)(), **info}


class Unread(gymnasium.Wrapper):
    """A row of a `VectorEnv` that `read_as` takes for numbers, so that it shows no more than it."""

    def __init__(self, env: gymnasium.Env, is_async: bool) -> None:
        super().__init__(env)
        self.is_async = is_async

    def has_wrapper_attr(self, name: str) -> bool:
        return name != "action_masks" and super().has_wrapper_attr(name)


def with_masks(env: Any, wanted: preprocessing.Preprocessing) -> Any:
    """Returns a plain or vector `env` whose `info` holds what any `action_masks()` gives."""
    is_left_out = not wanted.read_as.keys().isdisjoint(
        {preprocessing.MASK_METHOD, specs.ACTION_MASK}
    )
    if is_left_out or not _has_choices(spaces_of(env)[1]):
        return env
    if isinstance(env, gymnasium.Env):
        has_name = env.has_wrapper_attr("action_masks")
        is_offered = has_name and callable(env.get_wrapper_attr("action_masks"))
        return MaskFromMethod(env) if is_offered else env
    if preprocessing.VECTOR_ENV in wanted.read_as:
        return env
    if _mask_method(env) is not None:
        return MasksFromMethod(env)
    if isinstance(inner := env.unwrapped, vector.SyncVectorEnv):
        inner.envs = [with_masks(row, wanted) for row in inner.envs]
    return env


def spaces_of(env: Any) -> tuple[gymnasium.Space, gymnasium.Space]:
    """Of one environment's observations and actions."""
    if isinstance(env, vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def is_stacked(env: Any, wanted: preprocessing.Preprocessing) -> bool:
    """Whether a wrapper of Gymnasium's, or one that is named like it, stacks the observations."""

    def is_open(layer: Any) -> bool:
        is_async = (
            layer.is_async if isinstance(layer, Unread) else type(layer) is taking_apart.WasAsync
        )
        return not (is_async and preprocessing.VECTOR_ENV in wanted.read_as)

    shown = itertools.takewhile(is_open, layers(env))
    return any("framestack" in type(layer).__name__.lower() for layer in shown)


def refuse_unsaved_state(env: Any) -> None:
    """Each copy would keep statistics of its own, and no checkpoint or saved policy holds any."""
    for hiding in (x for x in layers(env) if isinstance(x, vector.AsyncVectorEnv)):
        raise errors.ConfigError(
            f"{type(hiding).__name__} keeps its copies in processes where their masks, wrappers "
            "and seeds are out of reach. Have your function make a new AsyncVectorEnv itself, "
            "and put the rest in wrappers.",
            ids.SETTING,
        )
    for wrapper in filter(_keeps_statistics, layers(env)):
        raise errors.ConfigError(
            f"The wrapper {type(wrapper).__name__} keeps running statistics that no checkpoint or "
            "saved policy holds, so the policy would not act, or score, as it did in training. "
            "Remove it: the agent's normalize_observations and reward_transform = 'scale' do the "
            "same and are saved. Or give it fixed statistics, and set its update_running_mean to "
            "False.",
            "load_environment.wrappers",
        )


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and the environment, through any vector environment."""
    yield env
    if isinstance(env, (*_WRAPPERS, vector_env.OneRow)):
        yield from layers(env.env)
    for row in env.envs if isinstance(env, vector.SyncVectorEnv) else ():
        yield from layers(row)


def core(env: gymnasium.Env) -> object:
    """The object that holds an environment's state, inside whatever wraps it."""
    inner = env.unwrapped
    is_adapter = isinstance(inner, py_adapter.PyEnvironmentAdapter | vector_env.OneRow)
    return vars(inner)["env"] if is_adapter else inner


def _mask_method(env: vector.VectorEnv) -> Any:
    """That of the batch or of its wrappers, and not of a row."""
    method = getattr(env, "action_masks", None)
    if callable(method):
        return method
    return _mask_method(env.env) if isinstance(env, vector.VectorWrapper) else None


def _has_choices(space: gymnasium.Space) -> bool:
    if isinstance(space, gymnasium.spaces.Dict):
        return any(map(_has_choices, space.values()))
    if isinstance(space, gymnasium.spaces.Tuple):
        return any(map(_has_choices, space))
    return actions.integer_bounds(space) is not None


def _keeps_statistics(layer: Any) -> bool:
    """Whether a wrapper holds the like of a `RunningMeanStd`, or transforms by such a mean."""
    if not isinstance(layer, _WRAPPERS) or not getattr(layer, "update_running_mean", True):
        return False
    held = list(vars(layer).values())
    if any(type(each).__name__.lower().startswith("running") for each in held):
        return True
    transforms = isinstance(layer, gymnasium.ObservationWrapper | gymnasium.RewardWrapper)
    helpers = [each for each in held if not isinstance(each, gymnasium.Env)]
    return transforms and any(map(_has_running_mean, [layer, *helpers]))


def _has_running_mean(holder: object) -> bool:
    words = {word for name in getattr(holder, "__dict__", ()) for word in name.lower().split("_")}
    return "mean" in words and not words.isdisjoint({"count", "running", "moving", "momentum"})
