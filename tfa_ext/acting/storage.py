"""The rollout buffer: allocated once, written by NumPy, and read by TensorFlow without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory

from tfa_ext import compat, specs
from tfa_ext.acting.frames import StackedFrames


def rollout_bytes(spec: trajectory.Trajectory, num_envs: int, length: int) -> int:
    """The size of `RolloutStorage(spec, num_envs, length)`."""
    total = 0
    for leaf in tf.nest.flatten(spec):
        depth = specs.stack_depth(leaf)
        frame = leaf.shape.num_elements() * leaf.dtype.size // depth
        total += num_envs * (length + depth) * frame
        if depth > 1:
            total += frame + num_envs * (length + 1) * 4 * depth  # the blank frame and the index
    return total


class RolloutStorage:
    """`length` transitions of every environment, plus one row that is only bootstrapped from."""

    def __init__(self, spec: trajectory.Trajectory, num_envs: int, length: int) -> None:
        outer = (num_envs, length + 1)

        def column(leaf: tf.TensorSpec) -> _Column:
            return (_FrameColumn if specs.stack_depth(leaf) > 1 else _Column)(leaf, outer)

        columns = tf.nest.map_structure(column, spec)
        self.arrays = tf.nest.map_structure(lambda c: c.array, columns._replace(observation=()))
        self._columns = columns
        self._observations = tf.nest.flatten(columns.observation)
        self._decisions = tf.nest.flatten((self.arrays.action, self.arrays.policy_info))

    def begin(self) -> None:
        """Call it before each rollout, whose first row is the last of the one before."""
        for column in self._observations:
            column.carry_over()

    def write_decision(
        self,
        t: int,
        rows: slice,
        step_type: np.ndarray,
        observation: Sequence[Any],
        decision: Sequence[Any],
    ) -> None:
        """Stores step t of some environments: its flat observation, action and policy info."""
        self.arrays.step_type[rows, t] = step_type
        for column, value in zip(self._observations, observation, strict=True):
            column.write(t, rows, value)
        for array, value in zip(self._decisions, decision, strict=True):
            array[rows, t] = value

    def place_of_frame(self, t: int, rows: slice) -> np.ndarray:
        """Where the newest frame of the observation's first leaf is kept."""
        return self._observations[0].place(t, rows)

    def write_outcome(self, t: int, rows: slice, following: ts.TimeStep) -> None:
        """Stores what their action t led to."""
        self.arrays.next_step_type[rows, t] = following.step_type
        self.arrays.reward[rows, t] = following.reward
        self.arrays.discount[rows, t] = following.discount

    def trajectory(self) -> trajectory.Trajectory:
        """A `[B, length + 1]` view of the buffer, valid until the next write. Call it once."""
        is_first = self.arrays.step_type == ts.StepType.FIRST
        return tf.nest.map_structure(lambda column: column.tensor(is_first), self._columns)


class _Column:
    def __init__(self, leaf: tf.TensorSpec, outer: tuple[int, int]) -> None:
        self.array = compat.shareable_zeros((*outer, *leaf.shape), leaf.dtype.name)

    def carry_over(self) -> None:
        """Keeps what the next rollout needs of this one."""

    def tensor(self, is_first: np.ndarray) -> tf.Tensor:
        return compat.view_as_tensor(self.array)

    def place(self, t: int, rows: slice) -> np.ndarray:
        return self.array[rows, t]

    def write(self, t: int, rows: slice, value: np.ndarray) -> None:
        self.array[rows, t] = value


class _FrameColumn(_Column):
    """Keeps the newest frame of each stack. Frame 0 is blank and pads the start of an episode."""

    def __init__(self, leaf: tf.TensorSpec, outer: tuple[int, int]) -> None:
        self._depth = specs.stack_depth(leaf)
        num_envs, slots = outer[0], outer[1] + self._depth - 1
        frame_shape = (*leaf.shape[:-1], leaf.shape[-1] // self._depth)
        self._frames = compat.shareable_zeros((1 + num_envs * slots, *frame_shape), leaf.dtype.name)
        self._index = compat.shareable_zeros((*outer, self._depth), np.int32)
        self._began = np.zeros(
            (num_envs, 1), np.int64
        )  # the step, 0 or less, of each row's episode
        self.array = self._frames[1:].reshape(num_envs, slots, *frame_shape)

    def carry_over(self) -> None:
        self.array[:, : self._depth] = self.array[:, -self._depth :]

    def tensor(self, is_first: np.ndarray) -> StackedFrames:
        (num_envs, slots), steps = self.array.shape[:2], np.arange(is_first.shape[1])
        began = np.maximum.accumulate(np.where(is_first, steps, self._began), 1)
        self._began = began[:, -1:] - steps[-1]
        places = steps[:, None] + np.arange(self._depth)
        is_of_episode = places >= began[..., None] + self._depth - 1
        self._index[:] = (1 + slots * np.arange(num_envs)[:, None, None] + places) * is_of_episode
        return StackedFrames(*map(compat.view_as_tensor, (self._frames, self._index)))

    def place(self, t: int, rows: slice) -> np.ndarray:
        return self.array[rows, t + self._depth - 1]

    def write(self, t: int, rows: slice, value: np.ndarray) -> None:
        self.place(t, rows)[...] = value[..., -self.array.shape[-1] :]  # nothing, if it is there
