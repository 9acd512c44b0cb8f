"""Cuts an observation into parts that recur, where whole observations hardly ever do."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfa_ext import specs
from tfa_ext.bonuses.coordinates import Coordinates
from tfa_ext.bonuses.screens import Screens
from tfa_ext.networks.encoder import is_categorical
from tfa_ext.normalization.pixels import block_sums
from tfa_ext.state import State, nest_state

_BLOCKS_A_SIDE, _LEVELS, _SCENES = 21, 16, 24
_BINS_PER_DEVIATION = 4
_LEAST_PAIRS = 128


class Parts:
    """Reads the newest frame of each leaf, and gives each of `count` parts a code.

    An image's parts are its blocks, each with its grey level and the scene. A grid's are its cells.
    All other numbers are coordinates, whose parts are pairs of them, in bins.
    """

    def __init__(self, leaves: Sequence[tf.TensorSpec]) -> None:
        self._images = {i: _Blocks(x) for i, x in enumerate(leaves) if specs.is_image(x)}
        self._grids = [i for i, x in enumerate(leaves) if i not in self._images and _is_grid(x)]
        self.vectors = [i for i in range(len(leaves)) if i not in (*self._images, *self._grids)]
        is_category = np.repeat(
            np.array([is_categorical(leaves[i]) for i in self.vectors], bool),
            [leaves[i].shape.num_elements() // specs.stack_depth(leaves[i]) for i in self.vectors],
        )
        self.coordinates = Coordinates(is_category) if self.vectors else None
        self._pairs = _pairs(len(is_category))
        cells = sum(math.prod(leaves[i].shape[:2]) for i in self._grids)
        self.count = cells + self._pairs.shape[1] + sum(x.count for x in self._images.values())

    def values(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """`[n, D]`: the coordinates as the environment gave them."""
        columns = [frames[i].reshape(len(frames[i]), -1) for i in self.vectors]
        return np.concatenate([np.empty((len(frames[0]), 0)), *columns], 1, dtype=np.float32)

    def codes(self, frames: Sequence[np.ndarray], first: np.ndarray, learn: bool) -> np.ndarray:
        """`[n, count]` uint32. `first` holds the `values` that each episode began with."""
        codes = [blocks(frames[i], learn) for i, blocks in self._images.items()]
        for grid in (frames[i] for i in self._grids):
            cells = grid.reshape(len(grid), grid.shape[1] * grid.shape[2], -1)
            codes.append(cells.astype(np.uint32) @ salts(cells.shape[2]))
        if self.coordinates:
            scaled = _BINS_PER_DEVIATION * self.coordinates(self.values(frames), first)
            bins = np.rint(scaled).astype(np.int64)
            codes.append(bins[:, self._pairs[0]] * 0x10001F + bins[:, self._pairs[1]])
        return np.concatenate(codes, 1, dtype=np.uint32, casting="unsafe")

    def metrics(self) -> dict[str, float]:
        found = {}
        if self._images:
            counts = [blocks.scenes.counts for blocks in self._images.values()]
            found["scenes_seen"] = float(np.count_nonzero(counts))
        if self.coordinates:
            found["ignored_coordinates"] = float(np.sum(self.coordinates.gain == 0))
        return found

    def state_variables(self) -> State:
        found = {f"scenes_{i}": blocks.scenes for i, blocks in self._images.items()}
        return nest_state(coordinates=self.coordinates, **found)


class _Blocks:
    def __init__(self, leaf: tf.TensorSpec) -> None:
        self._block = tuple(side // _BLOCKS_A_SIDE for side in leaf.shape[:2])
        grid = [side // size for side, size in zip(leaf.shape[:2], self._block, strict=True)]
        self.count = math.prod(grid) * leaf.shape[2] // specs.stack_depth(leaf)
        self.scenes = Screens(_SCENES, self.count)

    def __call__(self, images: np.ndarray, learn: bool) -> np.ndarray:
        levels = block_levels(images, self._block, _LEVELS)
        return levels + _LEVELS * self.scenes.place(levels, learn)[:, None]


def block_levels(images: np.ndarray, block: Sequence[int], levels: int) -> np.ndarray:
    """`[n, blocks]`: the mean of each block, as one of `levels`. A remainder is left out."""
    height, width = block
    images = images[:, : images.shape[1] // height * height, : images.shape[2] // width * width]
    totals = block_sums(images, height, width)
    return np.reshape(totals * levels // (256 * height * width), (len(images), -1))


@functools.cache
def salts(count: int) -> np.ndarray:
    """Odd numbers that look random, and are the same in every run."""
    return scramble(np.arange(1, count + 1, dtype=np.uint32)) | np.uint32(1)


def scramble(keys: np.ndarray) -> np.ndarray:
    """A one-to-one hash of uint32: the last step of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        keys = (keys ^ (keys >> shift)) * np.uint32(factor)
    return keys ^ (keys >> 16)


def _is_grid(leaf: tf.TensorSpec) -> bool:
    return leaf.shape.rank >= 2 and leaf.dtype.is_integer


def _pairs(size: int) -> np.ndarray:
    """`[2, pairs]`: nearer coordinates first, since they more often belong together."""
    if size == 1:
        return np.zeros((2, 1), int)
    pairs = ((i, i + gap) for gap in range(1, size) for i in range(size - gap))
    chosen = list(itertools.islice(pairs, max(size - 1, _LEAST_PAIRS)))
    return np.array(chosen, int).reshape(-1, 2).T
