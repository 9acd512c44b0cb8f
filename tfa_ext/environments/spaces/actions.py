"""Describes a Gymnasium action space as one array, and converts a policy's actions to it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfa_ext import errors, specs
from tfa_ext.environments import secrets

_OPEN = 1e30  # a bound beyond it is no bound
_NARROWEST = 2.0**-16  # a range, as a share of its distance from zero, that float32 can explore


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

    @property
    def has_amounts(self) -> bool:
        return self.is_continuous

    @property
    def parts(self) -> dict[tuple[Any, ...], "Actions"]:
        """As a nest has them."""
        return {(): self}

    def pack(self, values: Sequence[Any]) -> Any:
        return values[0]

    def flat_mask(self, mask: Any, outer: tuple[int, ...] = ()) -> np.ndarray:
        """Joins a mask that has one part for each component of a MultiDiscrete action."""
        if isinstance(mask, tuple | list) and mask:
            return np.concatenate([self.flat_mask(part, outer) for part in mask], -1)
        return np.reshape(mask, (*outer, -1))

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

    def native(self, batch: np.ndarray) -> np.ndarray:
        """Returns the actions in the environment's own type, continuous ones within bounds."""
        if self.is_continuous:
            batch = np.minimum(np.maximum(batch, self.low), self.high)
            if self.native_dtype.kind != "f":
                batch = np.rint(batch)
        return batch.astype(self.native_dtype)

    def unpack(self, batch: np.ndarray) -> Any:
        """Undoes `check`."""
        return batch

    def split(self, batch: np.ndarray) -> list[Any]:
        """Returns what each environment's `step` takes."""
        return list(self.native(batch)) if self.is_continuous or self.shape else batch.tolist()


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
    if space.shape is not None and 0 in space.shape:
        raise unsupported(space, "It has no elements. Give it at least one")
    if isinstance(space, spaces.Box):
        _check_box(space)
        return Actions(space.shape, np.dtype(np.float32), space.low, space.high, space.dtype)
    bounds = integer_bounds(space)
    if bounds is None:
        raise unsupported(space, "Use Discrete, MultiDiscrete, MultiBinary, Box, Dict or Tuple")
    low, high = bounds
    if np.sum(high.astype(np.float64) - low + 1) > specs.MAX_CATEGORIES:
        limit = f"{specs.MAX_CATEGORIES:,}"
        raise unsupported(space, f"It has over {limit} choices. Split them, or use a Box")
    if low.min() < -(2**31) or high.max() >= 2**31:
        raise unsupported(space, "Its values do not fit int32. Start them at 0")
    return Actions(low.shape, np.dtype(np.int32), low, high, np.dtype(space.dtype))


def _check_box(space: spaces.Box) -> None:
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    if space.dtype.kind != "f" and max(-low.min(), high.max()) > 2**53:
        raise unsupported(space, "Floats cannot hold all its integers. Give it real bounds")
    low, high = low.clip(-2 * _OPEN, 2 * _OPEN), high.clip(-2 * _OPEN, 2 * _OPEN)
    width = np.where((low < -_OPEN) | (high > _OPEN), 2.0, high - low)  # open, it explores by ±1
    distance = np.abs(np.clip(0.0, low, high))
    if ((width > 0) & (width < np.maximum(_NARROWEST * distance, 1 / _OPEN))).any():
        raise unsupported(space, "Float32 cannot tell its actions apart. Rescale it to [-1, 1]")


def unsupported(space: spaces.Space, advice: str) -> errors.ConfigError:
    return errors.ConfigError(
        f"The action space {secrets.hide(str(space)):.300} is not supported. {advice}, for "
        "instance by adding a gymnasium.ActionWrapper to load_environment.wrappers.",
        "train_eval.env_name",
    )
