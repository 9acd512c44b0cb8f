"""What the ways of running environments (in-process, workers, native Atari, EnvPool) share."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from tfa_ext import console, errors
from tfa_ext.environments.spaces import layout as layout_lib

FIRST, MID, LAST = 0, 1, 2  # TF-Agents' step types, which workers cannot import
ENDS_RETURN = "tfa_ext.ends_return"
"""The key in an `info` that makes its step's discount 0. The first reset must have it too."""


class Steps(NamedTuple):
    """One step of B environments, in new arrays, before frames are stacked."""

    step_type: np.ndarray  # int32 [B]
    reward: np.ndarray  # float32 [B]
    discount: np.ndarray  # float32 [B]; 0 only on termination
    frames: list[np.ndarray]  # [B, ...] for each leaf of the layout
    endings: Mapping[int, dict[str, float]] = {}  # the numbers in each LAST row's `info`


class Source(Protocol):
    """Steps B environments. One whose last step was LAST ignores its action and restarts."""

    layout: layout_lib.Layout

    def reset(self) -> Steps: ...

    def step(self, actions: np.ndarray) -> Steps: ...

    def close(self) -> None: ...


def close_after_failure(source: Source) -> None:
    """Closes `source` without letting a second failure hide the one being handled."""
    try:
        source.close()
    except errors.Error as error:
        console.warn(str(error))


def first_steps(frames: list[np.ndarray]) -> Steps:
    """Returns the steps of environments that have all been reset."""
    count = len(frames[0])
    return Steps(
        np.full(count, FIRST, np.int32),
        np.zeros(count, np.float32),
        np.ones(count, np.float32),
        frames,
    )


def step_types(was_last: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    """For a native batch that restarts an environment on the step after its last."""
    return np.where(was_last, FIRST, np.where(is_last, LAST, MID)).astype(np.int32)


def derive_seeds(seed: int | None, first_index: int, count: int) -> dict[int, int]:
    """Maps each environment's index to a 31-bit seed that depends on nothing else but `seed`."""
    entropy = np.random.SeedSequence(seed).entropy
    return {
        index: int(np.random.SeedSequence(entropy, spawn_key=(index,)).generate_state(1)[0] >> 1)
        for index in range(first_index, first_index + count)
    }
