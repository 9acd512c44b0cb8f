"""What environments written for other libraries do, and a run must honour or point out."""

from collections.abc import Iterator
from typing import Any

import gymnasium

from tfa_ext import specs
from tfa_ext.environments import py_adapter
from tfa_ext.environments.spaces import actions


class MaskFromMethod(gymnasium.Wrapper):
    """Puts the result of sb3-contrib's `action_masks()` in `info`, where Gymnasium has masks."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated or truncated else self._with_mask(info)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if specs.ACTION_MASK in info:
            return info
        return {**info, specs.ACTION_MASK: self.env.get_wrapper_attr("action_masks")()}


def offers_masks(env: gymnasium.Env) -> bool:
    has_choices = actions.integer_bounds(env.action_space) is not None
    has_name = has_choices and env.has_wrapper_attr("action_masks")
    return has_name and callable(env.get_wrapper_attr("action_masks"))


def concerns(env: gymnasium.Env) -> Iterator[str]:
    """A sentence for each thing about `env` that the user would not expect."""
    if offers_masks(env) and not isinstance(env, MaskFromMethod):
        yield "action_masks() is not called, since Preprocessing.call_action_masks is off."
    while isinstance(env, gymnasium.Wrapper):
        kinds = [type(value).__name__.lower() for value in vars(env).values()]
        if any(kind.startswith("running") for kind in kinds):  # such as RunningMeanStd
            yield (
                f"the wrapper {type(env).__name__} keeps running statistics that no checkpoint or "
                "saved policy holds, so evaluating, resuming and loading start without them. "
                "Remove it: the agent's normalize_observations and reward_transform = 'scale' do "
                "the same and are saved."
            )
        env = env.env


def core(env: gymnasium.Env) -> object:
    """The object that holds an environment's state, inside whatever wraps it."""
    inner = env.unwrapped
    return inner.env if isinstance(inner, py_adapter.PyEnvironmentAdapter) else inner
