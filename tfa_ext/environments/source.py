"""What the ways of running environments (in-process, workers, a `VectorEnv`, Atari) share."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tfa_ext import console, errors
from tfa_ext.environments import secrets
from tfa_ext.environments.spaces import fields
from tfa_ext.environments.spaces import layout as layout_lib

FIRST, MID, LAST = 0, 1, 2  # TF-Agents' step types, which workers cannot import
ENDS_RETURN = "tfa_ext.ends_return"
"""The key in an `info` that makes its step's discount 0. The first reset must have it too."""
CREATING, CLOSING = "while it was being created", "while it was being closed"


class Steps(NamedTuple):
    """One step of B environments, in new arrays, before frames are stacked."""

    step_type: np.ndarray  # int32 [B]
    reward: np.ndarray  # float32 [B]
    discount: np.ndarray  # float32 [B]; 0 only on termination
    frames: list[np.ndarray]  # [B, ...] for each leaf of the layout
    endings: Mapping[int, dict[str, float]] = {}  # the numbers in each LAST row's `info`


class Source(Protocol):
    """Steps B environments. One whose last step was LAST ignores its action and restarts.

    `send` and `recv` take turns, and `reset` never comes between the two. `close` may.
    """

    layout: layout_lib.Layout

    def reset(self) -> Steps: ...

    def send(self, actions: np.ndarray) -> None:
        """Begins a step, in threads or processes if it has any. It keeps no view of `actions`."""

    def recv(self) -> Steps:
        """Finishes the step."""

    def close(self) -> None: ...


def close_after_failure(source: Source) -> None:
    """Closes `source` without letting a second failure hide the one being handled."""
    try:
        source.close()
    except errors.Error as error:
        console.warn(str(error))


@contextlib.contextmanager
def blaming(index: int | None, when: str) -> Iterator[None]:
    """Reports what the block raises as the failure of this environment, or of a whole batch."""
    try:
        yield
    except errors.Error:
        raise
    except (Exception, SystemExit) as error:
        raise raised(index, when) from secrets.as_cause(error)


def raised(index: int | None, when: str) -> errors.TrainingError:
    """Returns the error that reports the exception being handled."""
    culprit = "The vector environment" if index is None else f"Environment {index}"
    details = secrets.hide(traceback.format_exc().rstrip())
    return errors.TrainingError(f"{culprit} raised an exception {when}:\n{details}")


def bad_data(bad: fields.BadValue, indices: Sequence[int], step: int) -> errors.TrainingError:
    text = f"Environment {indices[bad.row]} returned bad data at step {step}: {bad}. {bad.fix}."
    return errors.TrainingError(secrets.hide(text))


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
