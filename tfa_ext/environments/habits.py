"""What environments written for other libraries do, and a run must honour or refuse."""

from collections.abc import Iterator
from typing import Any

import gymnasium

from tfa_ext import errors, specs
from tfa_ext.environments import py_adapter
from tfa_ext.environments.spaces import actions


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
    has_choices = actions.integer_bounds(env.action_space) is not None
    has_name = has_choices and env.has_wrapper_attr("action_masks")
    return has_name and callable(env.get_wrapper_attr("action_masks"))


def refuse_running_statistics(env: gymnasium.Env) -> None:
    """Each copy would keep statistics of its own, and no checkpoint or saved policy holds any."""
    for wrapper in filter(_keeps_statistics, layers(env)):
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
    for wrapper in filter(_keeps_statistics, layers(env)):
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
    return inner.env if isinstance(inner, py_adapter.PyEnvironmentAdapter) else inner


def _keeps_statistics(layer: gymnasium.Env) -> bool:
    """Whether a wrapper holds the like of a `RunningMeanStd`, or transforms by such a mean."""
    if not isinstance(layer, gymnasium.Wrapper) or not getattr(layer, "update_running_mean", True):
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
