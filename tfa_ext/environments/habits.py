"""What environments written for other libraries do, and a run must honour or refuse."""

from collections.abc import Iterator
from typing import Any

import gymnasium

from tfa_ext import errors, specs
from tfa_ext.environments import py_adapter, vector_env
from tfa_ext.environments.spaces import actions

_WRAPPERS = (gymnasium.Wrapper, gymnasium.vector.VectorWrapper)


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


def offers_masks(env: gymnasium.Env) -> bool:
    has_name = _has_choices(env.action_space) and env.has_wrapper_attr("action_masks")
    return has_name and callable(env.get_wrapper_attr("action_masks"))


def stacks_frames(env: gymnasium.Env) -> bool:
    """Whether a wrapper of Gymnasium's, or one that is named like it, stacks the observations."""
    return any("framestack" in type(layer).__name__.lower() for layer in _every_layer(env))


def refuse_running_statistics(env: gymnasium.Env) -> None:
    """Each copy would keep statistics of its own, and no checkpoint or saved policy holds any."""
    for wrapper in filter(_keeps_statistics, _every_layer(env)):
        raise errors.ConfigError(
            f"The wrapper {type(wrapper).__name__} keeps running statistics that no checkpoint or "
            "saved policy holds, so the policy would not act, or score, as it did in training. "
            "Remove it: the agent's normalize_observations and reward_transform = 'scale' do the "
            "same and are saved. Or give it fixed statistics, and set its update_running_mean to "
            "False.",
            "load_environment.wrappers",
        )


def concerns(env: gymnasium.Env) -> Iterator[str]:
    """A sentence for each thing about `env` that the settings allow, and that may surprise."""
    if offers_masks(env) and not isinstance(env, MaskFromMethod):
        yield "action_masks() is not called, since Preprocessing.call_action_masks is off."
    for wrapper in filter(_keeps_statistics, _every_layer(env)):
        yield (
            f"the wrapper {type(wrapper).__name__} keeps running statistics that no checkpoint or "
            "saved policy holds, so they start anew. Only Preprocessing.strict = False allows it."
        )


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The wrappers from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def core(env: gymnasium.Env) -> object:
    """The object that holds an environment's state, inside whatever wraps it."""
    inner = env.unwrapped
    is_adapter = isinstance(inner, py_adapter.PyEnvironmentAdapter | vector_env.OneRow)
    return vars(inner)["env"] if is_adapter else inner


def _every_layer(env: Any) -> Iterator[Any]:
    """Those of a vector environment inside it too."""
    yield env
    if isinstance(env, (*_WRAPPERS, vector_env.OneRow)):
        yield from _every_layer(env.env)
    elif isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield from _every_layer(env.envs[0])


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
