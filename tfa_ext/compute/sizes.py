"""Finds the axes whose size changes between calls, so that one graph can serve every size."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class Sizes:
    """The shapes that each piece of an update was first called with, and which of them vary.

    Attributes:
        vary: Whether rollouts have had two lengths. Until then, each size has its own graph.
    """

    def __init__(self) -> None:
        self.vary = False
        self._length: int | None = None
        self._shapes: dict[Any, dict[Any, tuple[list[tf.TensorShape], ...]]] = {}

    def note_length(self, length: int) -> None:
        self._length = self._length or length
        self.vary |= length != self._length

    def loosen(self, piece: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """`args` with specs for tensors, in which every axis that has varied is unknown.

        None if they have the shapes of the piece's first call.
        """
        if piece in self._shapes and not self.vary:
            return None
        leaves = tf.nest.flatten(args)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)]
        shapes = [leaves[i].shape for i in places]
        ranks = tuple((i, leaves[i].shape.rank) for i in places)  # a piece may take several nests
        first, common = self._shapes.setdefault(piece, {}).setdefault(ranks, (shapes, list(shapes)))
        if shapes == first:
            return None
        for n, i in enumerate(places):
            common[n] = common[n].most_specific_compatible_shape(shapes[n])
            leaves[i] = tf.TensorSpec(common[n], leaves[i].dtype)
        return tf.nest.pack_sequence_as(args, leaves)


def rounded_up(size: tf.Tensor) -> tf.Tensor:
    """To one of four sizes in each octave, since oneDNN keeps buffers for every size it meets."""
    steps = 2 ** tf.range(28)
    step = tf.reduce_max(tf.where(4 * steps <= size, steps, 1))
    return size + -size % step
