"""Describes a Gymnasium action space as one array, and converts a policy's actions to it."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces

from tfa_ext import errors


@dataclasses.dataclass(frozen=True, eq=False)
class Actions:
    """One environment's action: an int32 or float32 array between `low` and `high`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    native_dtype: np.dtype  # what the environment itself expects

    @property
    def is_continuous(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def num_choices(self) -> int:
        """The length of an action mask: the choices of every discrete component, summed."""
        return int(np.sum(self.high - self.low + 1))

    def check(self, actions: Any, num_envs: int) -> np.ndarray:
        """Returns a batch of actions as an array, if it has the right shape and kind."""
        batch = np.asarray(actions)
        if batch.shape != (num_envs, *self.shape):
            raise ValueError(
                f"Expected actions of shape {(num_envs, *self.shape)}, one for each environment, "
                f"but got {batch.shape}."
            )
        if not self.is_continuous:
            if batch.dtype.kind not in "iub":
                raise ValueError(f"Expected integer actions, but got {batch.dtype}.")
        elif np.isnan(batch).any():
            raise errors.TrainingError(
                "The policy chose an action that is NaN, so its weights have probably diverged. "
                "Lower the learning rate."
            )
        return batch

    def split(self, batch: np.ndarray) -> list[Any]:
        """Returns each environment's action in its own type, continuous ones within bounds."""
        if self.is_continuous:
            batch = np.minimum(np.maximum(batch, self.low), self.high)
            if self.native_dtype.kind != "f":
                batch = np.rint(batch)
        elif not self.shape:
            return batch.tolist()
        return list(batch.astype(self.native_dtype))


def integer_bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """The lowest and highest values of a space of categories, or None for any other space."""
    if isinstance(space, spaces.Discrete):
        low, count = np.array(space.start, np.int64), np.array(space.n, np.int64)
    elif isinstance(space, spaces.MultiDiscrete):
        low, count = np.array(space.start, np.int64), np.array(space.nvec, np.int64)
    elif isinstance(space, spaces.MultiBinary):
        low, count = np.zeros(space.shape, np.int64), np.array(2)
    else:
        return None
    return low, np.asarray(low + count - 1)


def describe_actions(space: spaces.Space) -> Actions:
    """Returns the description of an action space, or refuses one that no agent can drive."""
    if isinstance(space, spaces.Box):
        return Actions(space.shape, np.dtype(np.float32), space.low, space.high, space.dtype)
    bounds = integer_bounds(space)
    if bounds is None:
        raise errors.ConfigError(
            f"The action space {space} is not supported. Use Discrete, MultiDiscrete, MultiBinary "
            "or Box, for instance by adding a gymnasium.ActionWrapper to "
            "load_environment.wrappers.",
            "train_eval.env_name",
        )
    return Actions(bounds[0].shape, np.dtype(np.int32), *bounds, np.dtype(space.dtype))
