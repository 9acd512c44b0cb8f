"""Presents a user's unbatched TF-Agents `PyEnvironment` as a Gymnasium environment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfa_ext import errors
from tfa_ext.environments import ids, source

_MAX_CATEGORIES = 1024


def is_py_environment(env: Any) -> bool:
    """Whether `env` is a `PyEnvironment`, judged without importing TF-Agents."""
    return all(hasattr(env, name) for name in ("observation_spec", "action_spec", "batched"))


class PyEnvironmentAdapter(gymnasium.Env):
    """A last step with discount 0 is a termination, and any other last step a truncation.

    A discount of 0 within an episode ends the return. Only learning needs the others to be 1.
    """

    render_mode = "rgb_array"

    def __init__(self, env: Any, is_for_learning: bool) -> None:
        if env.batched:
            raise errors.ConfigError(
                f"{type(env).__name__} is batched already. Pass a function that returns one "
                "unbatched environment, and set the number of environments instead.",
                ids.SETTING,
            )
        self.env, self._is_for_learning = env, is_for_learning
        self._action_spec = env.action_spec()
        self.observation_space = _space(env.observation_spec(), is_action=False)
        self.action_space = _space(self._action_spec, is_action=True)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            try:  # noqa: SIM105
                self.env.seed(seed)
            except NotImplementedError:
                pass  # `seed` is optional in TF-Agents, and this is how the base class says so.
        return self.env.reset().observation, {source.ENDS_RETURN: False}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self.env.step(_as_spec(action, self._action_spec))
        is_last, ends_return = bool(step.is_last()), bool(step.discount == 0)
        if self._is_for_learning and step.discount != 1 and not ends_return:
            raise ValueError(
                f"{type(self.env).__name__} gave a discount other than 1 or 0. Give 1, and set the "
                "agent's gamma instead."
            )
        terminated, info = is_last and ends_return, {source.ENDS_RETURN: ends_return}
        return step.observation, step.reward, terminated, is_last and not terminated, info

    def render(self) -> Any:
        try:
            return self.env.render("rgb_array")
        except NotImplementedError:
            return None  # Gymnasium's way of saying the same.

    def close(self) -> None:
        self.env.close()


def _as_spec(action: Any, spec: Any) -> Any:
    if isinstance(spec, Mapping):
        return {key: _as_spec(action[key], child) for key, child in spec.items()}
    if isinstance(spec, tuple | list):
        parts = list(map(_as_spec, action, spec))
        return getattr(spec, "_make", type(spec))(parts)
    return np.asarray(action, spec.dtype)


def _space(spec: Any, is_action: bool) -> spaces.Space:
    if isinstance(spec, Mapping):
        return spaces.Dict({key: _space(child, is_action) for key, child in spec.items()})
    if isinstance(spec, tuple | list):
        return spaces.Tuple([_space(child, is_action) for child in spec])
    dtype = np.dtype(spec.dtype)
    if dtype.kind in "USO":
        return spaces.Text(1)
    if dtype.kind == "b":
        return spaces.Box(0, 1, spec.shape, np.uint8)
    widest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low = np.broadcast_to(getattr(spec, "minimum", widest[0]), spec.shape).astype(dtype)
    high = np.broadcast_to(getattr(spec, "maximum", widest[1]), spec.shape).astype(dtype)
    if dtype.kind != "f":
        counts = high.astype(np.float64) - low + 1
        # TF-Agents does not tell categories from counts. A bounded scalar is taken as a category.
        if not spec.shape and (is_action or counts <= _MAX_CATEGORIES):
            return spaces.Discrete(int(counts), start=int(low))
        if is_action:
            return spaces.MultiDiscrete(counts.astype(np.int64), start=low.astype(np.int64))
    return spaces.Box(low, high, spec.shape, dtype.type)
