"""Observations in a rollout, where a stacked leaf may hold each frame only once."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ext import specs

_NUMBERS_AT_ONCE = 2**19


class StackedFrames(tf.experimental.ExtensionType):
    """Stands for a leaf `[B, T, ..., depth × C]` whose stacks are rebuilt on demand."""

    frames: tf.Tensor  # [F, ..., C]
    index: tf.Tensor  # [B, T, depth]: the frames of each stack, oldest first


def beside_rollout() -> contextlib.AbstractContextManager[None]:
    """Among several devices a rollout stays on the host, and only chunks of it cross to them."""
    return tf.device("CPU:0") if tf.distribute.has_strategy() else contextlib.nullcontext()


def gather_rows(nest: Any, rows: tf.Tensor) -> Any:
    """Picks `rows` `[N]` from a nest of `[B, T, ...]` leaves, where row = b × T + t.

    It keeps dtypes, so that only a chunk is ever cast.
    """

    def gather(leaf: Any) -> tf.Tensor:
        if isinstance(leaf, StackedFrames):
            return stacked(
                [tf.gather(leaf.frames, x) for x in tf.unstack(gather(leaf.index), axis=1)]
            )
        return tf.gather(tf.reshape(leaf, [-1, *leaf.shape[2:]]), rows)

    with beside_rollout():
        return tf.nest.map_structure(gather, nest)


def gather_newest(leaf: Any, rows: tf.Tensor, depth: int) -> tf.Tensor:
    """Like `gather_rows` for one leaf, but only the newest of its `depth` frames."""
    if isinstance(leaf, StackedFrames):
        with beside_rollout():
            return tf.gather(leaf.frames, gather_rows(leaf.index, rows)[:, -1])
    stacks = gather_rows(leaf, rows)
    return stacks if depth == 1 else newest_frame(stacks, stacks.shape[-1] // depth)


def newest_frames(leaf: Any, spec: tf.TensorSpec | None, times: slice) -> np.ndarray:
    """`[n, B, ...]`: the newest frames in some columns of an eager leaf. Without a spec, all."""
    if isinstance(leaf, StackedFrames):
        frames, index = np.asarray(leaf.frames), np.asarray(leaf.index)[:, times].T
        return frames[index[-1]] if spec else np.concatenate(frames[index], -1)
    stacks, depth = np.asarray(leaf)[:, times].swapaxes(0, 1), spec and specs.stack_depth(spec)
    return newest_frame(stacks, stacks.shape[-1] // depth) if depth and depth > 1 else stacks


def column_of(leaf: Any, t: int, channels: int | None = None) -> np.ndarray:
    """A copy of column t of an eager leaf, or of its last `channels`."""
    column = newest_frames(leaf, None, slice(t, t + 1 or None))[0]
    return (newest_frame(column, channels) if channels else column).copy()


def pieces(count: int, size: int) -> list[slice]:
    """Cuts `count` items of `size` numbers each into runs whose temporaries are small."""
    step = max(1, _NUMBERS_AT_ONCE // size)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def observations_at(experience: Any, t: int) -> Any:
    """Column t's observations `[B, ...]`. A rollout stores each frame once, not in stacks."""
    return tf.nest.map_structure(lambda leaf: column_of(leaf, t), experience.observation)


def drop_older(leaf: Any, count: int | None) -> Any:
    """Leaves the newest `count` frames of each stack to be gathered, where that saves work."""
    if count and isinstance(leaf, StackedFrames):
        return StackedFrames(leaf.frames, leaf.index[..., -count:])
    return leaf


def newest_frame(stack: Any, channels: int) -> Any:
    return stack[..., -channels:]


def stacked(frames: Sequence[tf.Tensor]) -> tf.Tensor:
    """Joins frames in their last axis."""
    if len(frames) == 1:
        return frames[0]
    if len(frames) in (2, 4) and (frames[0].dtype, frames[0].shape[-1]) == (tf.uint8, 1):
        return tf.bitcast(_as_words(frames), tf.uint8)
    return tf.concat(frames, -1)


@tf.function(jit_compile=True, autograph=False)
def _as_words(frames: Sequence[tf.Tensor]) -> tf.Tensor:
    """Interleaves grey frames as little-endian words, much faster than concatenating them."""
    words = sum(tf.cast(frame[..., 0], tf.int32) * 256**age for age, frame in enumerate(frames))
    return tf.cast(words, tf.uint16 if len(frames) == 2 else tf.int32)
