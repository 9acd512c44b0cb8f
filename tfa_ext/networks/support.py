"""Scalars as distributions over the integers from −`limit` to `limit`, after a compression."""

import numpy as np
import tensorflow as tf

_EPSILON = 0.001


def compress(x: tf.Tensor) -> tf.Tensor:
    """The transform of Pohlen et al. 2018."""
    return tf.sign(x) * (tf.sqrt(tf.abs(x) + 1.0) - 1.0) + _EPSILON * x


def expand(y: tf.Tensor) -> tf.Tensor:
    """Undoes `compress`, in a form that subtracts no two large numbers."""
    b = tf.abs(y) + 1.0 + _EPSILON
    return tf.sign(y) * (tf.square(2.0 * b / (1.0 + tf.sqrt(1.0 + 4.0 * _EPSILON * b))) - 1.0)


def encode(x: tf.Tensor, limit: int) -> tf.Tensor:
    """`[..., 2 × limit + 1]`: the compressed value, split between its two neighbours."""
    place = tf.clip_by_value(compress(x), -float(limit), float(limit))
    return tf.nn.relu(1.0 - tf.abs(place[..., None] - _bins(limit)))


def decode(logits: tf.Tensor) -> tf.Tensor:
    return expand(tf.reduce_sum(tf.nn.softmax(logits) * _bins(logits.shape[-1] // 2), -1))


def _bins(limit: int) -> np.ndarray:
    return np.arange(-limit, limit + 1, dtype=np.float32)
