"""Cuts an observation into features that recur, where whole observations hardly ever do."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import specs
from tfa_ext.acting.frames import newest_frames, pieces
from tfa_ext.compute.replicas import Replicas
from tfa_ext.exploration.coordinates import Coordinates
from tfa_ext.exploration.effort import elements_of
from tfa_ext.exploration.rooms import Rooms
from tfa_ext.networks.encoder import is_categorical, without_mask
from tfa_ext.normalization.pixels import block_sums
from tfa_ext.state import ArrayState, State, nest_state

_BLOCKS_A_SIDE, _LEVELS, _ROOMS = 21, 16, 24
_BINS_PER_DEVIATION = 4
_LEAST_PAIRS = 128
_COUNTED_BITS, _REMEMBERED_BITS = 20, 18
_BITS_PER_FEATURE = 64  # of an episode's memory, at the least


class Features:
    """The hashed features of the newest frame of each leaf, and last the hash of them all.

    An image's are its blocks, each with its grey level and the room. A grid's are its cells. All
    other numbers are coordinates, whose features are pairs of them, in bins.
    """

    shift, has_twins = 32 - _COUNTED_BITS, False

    def __init__(
        self, leaves: Sequence[tf.TensorSpec], replicas: Replicas, levels: int = _LEVELS
    ) -> None:
        self._leaves, self._replicas = leaves, replicas
        self._images = {
            i: Blocks.in_rooms(x, levels) for i, x in enumerate(leaves) if specs.is_image(x)
        }
        self._grids = [i for i, x in enumerate(leaves) if i not in self._images and _is_grid(x)]
        self.vectors = [i for i in range(len(leaves)) if i not in (*self._images, *self._grids)]
        is_category = np.repeat(
            np.array([is_categorical(leaves[i]) for i in self.vectors], bool),
            [leaves[i].shape.num_elements() // specs.stack_depth(leaves[i]) for i in self.vectors],
        )
        self.coordinates = Coordinates(is_category) if self.vectors else None
        self.start_size, self._pairs = len(is_category), _pairs(len(is_category))
        cells = sum(math.prod(leaves[i].shape[:2]) for i in self._grids)
        self.count = cells + self._pairs.shape[1] + sum(x.count for x in self._images.values()) + 1
        self.bits = 2 ** max(_REMEMBERED_BITS, (_BITS_PER_FEATURE * self.count).bit_length())
        self.counts = np.zeros(2**_COUNTED_BITS, np.uint32)
        self.wholes = np.zeros(2**_REMEMBERED_BITS, np.uint32)

    def calibrate(self, experience: Trajectory) -> None:
        """Gives the coordinates a rollout of random steps."""
        assert self.coordinates is not None
        step_type, leaves = np.asarray(experience.step_type).T, _leaves(experience)
        action = elements_of(experience).swapaxes(0, 1)
        steps = (action[:-1], step_type[:-1] != StepType.LAST)
        self.coordinates.take_in(functools.partial(self._values, leaves), *steps, self._replicas)

    def keys(
        self, experience: Trajectory, stages: np.ndarray, starts: np.ndarray, learn: bool
    ) -> np.ndarray:
        leaves, is_first = _leaves(experience), np.asarray(experience.step_type).T == StepType.FIRST
        blocks = [each.codes(leaves[i], stages.shape, learn) for i, each in self._images.items()]
        keys, places = np.empty((*stages.shape, self.count), np.uint32), salts(self.count - 1)
        for times in pieces(len(stages), stages.shape[1] * self.count):
            codes = [each[times] for each in blocks]
            for i in self._grids:
                grid = newest_frames(leaves[i], self._leaves[i], times)
                cells = grid.reshape(*grid.shape[:2], grid.shape[2] * grid.shape[3], -1)
                codes.append(cells.astype(np.uint32) @ salts(cells.shape[3]))
            if self.coordinates:
                values = self._values(leaves, times)
                scaled = self.coordinates(values, _starts(values, is_first[times], starts))
                bins = np.rint(_BINS_PER_DEVIATION * scaled).astype(np.int64)
                codes.append(bins[..., self._pairs[0]] * 0x10001F + bins[..., self._pairs[1]])
            parts = np.concatenate(codes, 2, dtype=np.uint32, casting="unsafe")
            parts += stages[times, :, None] * np.uint32(0x9E3779B1) + np.uint32(1)
            parts *= places
            keys[times, :, :-1] = scramble(parts)
            keys[times, :, -1] = scramble(parts.sum(2, np.uint32))
        return keys

    def metrics(self) -> dict[str, float]:
        found = {}
        if self._images:
            found["scenes_seen"] = sum(each.rooms_seen for each in self._images.values())
        if self.coordinates:
            found["ignored_coordinates"] = float(np.sum(self.coordinates.gain == 0))
        return found

    def state_variables(self) -> State:
        rooms = {f"scenes_{i}": blocks.rooms for i, blocks in self._images.items()}
        return nest_state(
            counts=ArrayState(self.counts.view),
            wholes=ArrayState(self.wholes.view),
            parts=nest_state(coordinates=self.coordinates, **rooms),
        )

    def _values(self, leaves: Sequence[Any], times: slice) -> np.ndarray:
        """`[n, B, D]`: the coordinates as the environment gave them."""
        frames = [newest_frames(leaves[i], self._leaves[i], times) for i in self.vectors]
        return np.concatenate([x.reshape(*x.shape[:2], -1) for x in frames], 2, dtype=np.float32)


class Blocks:
    """Reduces each block of an image to one of `levels`, in one of `rooms`. A rest is left out."""

    def __init__(self, spec: tf.TensorSpec, block: Sequence[int], levels: int, rooms: int) -> None:
        self._spec, self._block, self._levels = spec, block, levels
        self.grid = [side // size for side, size in zip(spec.shape[:2], block, strict=True)]
        self.count = math.prod(self.grid) * spec.shape[2] // specs.stack_depth(spec)
        self.rooms = Rooms(rooms, self.count) if rooms > 1 else None
        self.rooms_seen = 0.0

    @classmethod
    def in_rooms(cls, spec: tf.TensorSpec, levels: int = _LEVELS) -> "Blocks":
        return cls(spec, [side // _BLOCKS_A_SIDE for side in spec.shape[:2]], levels, _ROOMS)

    def rooms_of(self, images: np.ndarray, learn: bool) -> np.ndarray:
        """The room that each of `[B, H, W, C]` shows."""
        return self.codes(images[:, None], (1, len(images)), learn)[0, :, 0] // self._levels

    def codes(self, leaf: Any, shape: tuple[int, ...], learn: bool) -> np.ndarray:
        """`[T + 1, B, count]`: level + levels × room."""
        (height, width), levels = self._block, np.empty((*shape, self.count), np.uint8)
        for times in pieces(shape[0], shape[1] * self.count * height * width):
            images = newest_frames(leaf, self._spec, times)
            images = images[:, :, : self.grid[0] * height, : self.grid[1] * width]
            totals = block_sums(images, height, width).reshape(levels[times].shape)
            levels[times] = totals * np.uint32(self._levels) // (256 * height * width)
        if self.rooms is None:
            return levels
        rooms, self.rooms_seen = self.rooms.place(levels.reshape(-1, self.count), learn)
        return levels + (self._levels * rooms).astype(np.uint32).reshape(*shape, 1)


@functools.cache
def salts(count: int) -> np.ndarray:
    """Odd numbers that look random, and are the same in every run."""
    return scramble(np.arange(1, count + 1, dtype=np.uint32)) | np.uint32(1)


def scramble(keys: np.ndarray) -> np.ndarray:
    """A one-to-one hash of uint32, in place: the last step of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        keys ^= keys >> shift
        keys *= np.uint32(factor)
    keys ^= keys >> 16
    return keys


def _starts(values: np.ndarray, is_first: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """`[n, B, D]`: the values that each one's episode began with. It updates the `carried` ones."""
    began = np.maximum.accumulate(is_first * np.arange(1, len(values) + 1)[:, None])
    starts = np.concatenate([carried[None], values])[began, np.arange(len(carried))]
    carried[:] = starts[-1]
    return starts


def _leaves(experience: Trajectory) -> list[Any]:
    return tf.nest.flatten(without_mask(experience.observation))


def _is_grid(leaf: tf.TensorSpec) -> bool:
    return leaf.shape.rank >= 2 and leaf.dtype.is_integer


def _pairs(size: int) -> np.ndarray:
    """`[2, pairs]`: nearer coordinates first, since they more often belong together."""
    if size == 1:
        return np.zeros((2, 1), int)
    pairs = ((i, i + gap) for gap in range(1, size) for i in range(size - gap))
    chosen = list(itertools.islice(pairs, max(size - 1, _LEAST_PAIRS)))
    return np.array(chosen, int).reshape(-1, 2).T
