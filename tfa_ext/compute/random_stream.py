"""Random seeds that a checkpoint can resume."""

import numpy as np
import tensorflow as tf

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class RandomStream(tf.Module):
    """Hands out seeds for stateless ops. Its key comes from TensorFlow's global seed."""

    def __init__(self) -> None:
        super().__init__(name="random_stream")
        key = tf.random.uniform([], 0, 2**62, tf.int64)
        self.state = tf.Variable(
            tf.stack([key, 0]),
            trainable=False,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            name="state",
        )

    def next_seed(self) -> tf.Tensor:
        seed = self.state + tf.constant([0, 1], tf.int64)
        self.state.assign(seed)
        return seed

    def state_variables(self) -> tf.Variable:
        return self.state


def substream(seed: tf.Tensor, index: int | tf.Tensor) -> tf.Tensor:
    """An independent seed for each `index`."""
    return seed + tf.stack([tf.cast(index, tf.int64), 0])


def sort_keys(seed: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """A random float32 for each position, by the SplitMix64 hash.

    TensorFlow's own generators give other numbers under XLA, and a shuffle must not.
    """
    key, counter = tf.unstack(tf.cast(seed, tf.uint64))
    stream = _mix(key + counter * _GOLDEN_RATIO)
    hashed = _mix(stream + tf.cast(positions, tf.uint64) * _GOLDEN_RATIO)
    return tf.cast(tf.bitwise.right_shift(hashed, np.uint64(40)), tf.float32)


def uniform(seed: tf.Tensor, positions: tf.Tensor, count: int) -> tf.Tensor:
    """`[N, count]` numbers strictly between 0 and 1. A row depends on its position alone."""
    places = tf.cast(positions, tf.int64)[:, None] * count + tf.range(count, dtype=tf.int64)
    return (tf.floor(sort_keys(seed, places) / 2) + 0.5) * 2.0**-23


def _mix(x: tf.Tensor) -> tf.Tensor:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, np.uint64(shift))) * np.uint64(
            factor
        )
    return x
