"""The newest steps of several environments, in arrays that are allocated once."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import specs
from tfa_ext.acting.frames import StackedFrames, gather_newest
from tfa_ext.supervision import phases

Columns = dict[str, np.ndarray]
"""Steps by the name of each leaf, as `[columns, environments, ...]`."""

_BYTES_BETWEEN_POLLS = 2**27


class Ring:
    """A column is one step of every environment, and columns are numbered from the run's start.

    The step of environment b in column c has the key c × B + b, which is never used again. A leaf
    that stacks frames keeps only its newest.
    """

    def __init__(self, spec: Trajectory) -> None:
        self._spec = spec._replace(next_step_type=())  # it is the next column's step type
        self._leaves = {
            f"{field}_{index}": leaf
            for field, part in self._spec._asdict().items()
            for index, leaf in enumerate(tf.nest.flatten(part))
        }
        self._depths = {
            name: specs.stack_depth(leaf) if name.startswith("observation") else 1
            for name, leaf in self._leaves.items()
        }
        self.depth = max(self._depths.values())
        self.num_envs = self.length = 0
        self._arrays: dict[str, np.ndarray] = {}

    @property
    def step_bytes(self) -> int:
        return sum(
            leaf.shape.num_elements() * leaf.dtype.size // self._depths[name]
            for name, leaf in self._leaves.items()
        )

    def allocate(self, num_envs: int, length: int) -> None:
        """Writes every page, so that the memory is taken now and not as the ring fills."""
        self.num_envs, self.length = num_envs, length
        for name, leaf in self._leaves.items():
            shape = (*leaf.shape[:-1], *(size // self._depths[name] for size in leaf.shape[-1:]))
            array = self._arrays[name] = np.empty((length * num_envs, *shape), leaf.dtype.name)
            for part in np.array_split(array, 1 + array.nbytes // _BYTES_BETWEEN_POLLS):
                part.fill(0)
                phases.poll()

    def columns_of(self, rollout: Trajectory) -> Columns:
        """From a `[B, T]` trajectory."""
        batch_size, length = rollout.step_type.shape
        rows = np.arange(batch_size * length, dtype=np.int32)
        leaves = tf.nest.flatten(rollout._replace(next_step_type=()))
        columns = {}
        for (name, depth), leaf in zip(self._depths.items(), leaves, strict=True):
            if depth > 1:
                newest = gather_newest(leaf, rows, depth).numpy()
                leaf = newest.reshape(batch_size, length, *newest.shape[1:])
            columns[name] = np.asarray(leaf).swapaxes(0, 1)
        return columns

    def keys(self, start: int, stop: int) -> np.ndarray:
        """`[stop − start, B]`: those of a run of columns."""
        return np.arange(start, max(start, stop))[:, None] * self.num_envs + np.arange(
            self.num_envs
        )

    def slots(self, keys: np.ndarray) -> np.ndarray:
        return keys % (self.length * self.num_envs)

    def get(self, field: str, keys: np.ndarray) -> np.ndarray:
        """The values of a field that has one leaf, such as `reward`."""
        return self._arrays[f"{field}_0"][self.slots(keys)]

    def read(self, start: int, stop: int) -> Columns:
        slots = self.slots(self.keys(start, stop))
        return {name: array[slots] for name, array in self._arrays.items()}

    def write(self, start: int, columns: Mapping[str, np.ndarray]) -> None:
        for name, values in columns.items():
            kept = values[-self.length :]
            stop = start + len(values)
            self._arrays[name][self.slots(self.keys(stop - len(kept), stop))] = kept

    def trajectory(self, keys: np.ndarray, packed: bool) -> Trajectory:
        """The steps `keys` `[N, T]`, whose stacks `packed` leaves as `StackedFrames`."""
        slots = self.slots(keys)
        leaves = [
            self._stacks(name, keys, packed) if self._depths[name] > 1 else array[slots]
            for name, array in self._arrays.items()
        ]
        following = self.get("step_type", keys + self.num_envs)
        return tf.nest.pack_sequence_as(self._spec, leaves)._replace(next_step_type=following)

    def _stacks(self, name: str, keys: np.ndarray, packed: bool) -> np.ndarray | StackedFrames:
        depth, array = self._depths[name], self._arrays[name]
        sources = keys[..., None] + np.arange(1 - depth, 1) * self.num_envs
        # As for the actor, a frame from before the episode's first is blank.
        is_first = self.get("step_type", sources[..., :0:-1]) == StepType.FIRST
        is_blank = np.zeros(sources.shape, bool)
        is_blank[..., :-1] = np.logical_or.accumulate(is_first, -1)[..., ::-1]
        needed, index = np.unique(self.slots(sources), return_inverse=True)
        index = np.where(is_blank, 0, 1 + index.reshape(sources.shape)).astype(np.int32)
        # Compiled code wants one shape, so there is room for the most that consecutive keys need.
        room = len(keys) * max(keys.shape[1] + depth - 1, 2 * depth)
        frames = np.zeros((1 + room, *array.shape[1:]), array.dtype)
        np.take(array, needed, 0, frames[1 : 1 + len(needed)], mode="clip")
        if packed:
            return StackedFrames(tf.constant(frames), tf.constant(index))
        return np.concatenate([frames[index[..., age]] for age in range(depth)], -1)
