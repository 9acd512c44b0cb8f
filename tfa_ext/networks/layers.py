"""Stacks of dense layers, and the checks of the settings that size them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext import errors
from tfa_ext.networks import encoder


class LayerNorm(tf_keras.layers.Layer):
    """Without a gain or a bias, which the next layer has, so that K-FAC covers every weight."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return normalize(x)


def normalize(x: tf.Tensor) -> tf.Tensor:
    """Gives each sample a mean of 0 and a variance of 1."""
    mean, variance = tf.nn.moments(x, list(range(1, x.shape.rank)), keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def relu(x: tf.Tensor) -> tf.Tensor:
    """Passes the gradient at exactly 0, where an input that never varies leaves every unit."""
    return tf.maximum(x, tf.zeros([], x.dtype))


class Chain(tf_keras.layers.Layer):
    """Layers one after another. Unlike `Sequential`, it takes nests and builds no second graph."""

    def __init__(self, *parts: tf_keras.layers.Layer) -> None:
        super().__init__(autocast=False)
        self._parts = list(parts)

    def call(self, x: Any) -> tf.Tensor:
        for part in self._parts:
            x = part(x)
        return x


def normed_dense(size: int) -> list[tf_keras.layers.Layer]:
    return dense_stack([size], "relu", True)


def dense_stack(
    sizes: Sequence[int], activation: str, layer_norm: bool
) -> list[tf_keras.layers.Layer]:
    """With `layer_norm`, the first layer is normalised before its activation."""
    if not layer_norm:
        return [encoder.dense(size, activation) for size in sizes]
    function = relu if activation == "relu" else activation
    first = [encoder.dense(sizes[0]), LayerNorm(), tf_keras.layers.Activation(function)]
    return first + [encoder.dense(size, function) for size in sizes[1:]]


def check_sizes(setting: str, sizes: Any) -> list[int]:
    if not isinstance(sizes, tuple | list) or not sizes:
        raise errors.refuse(setting, sizes, "a tuple of whole numbers, such as (64, 64)")
    return [errors.check_int(setting, size) for size in sizes]


def check_convolutions(setting: str, layers: Any) -> encoder.ConvLayers:
    if not isinstance(layers, tuple | list) or not all(
        isinstance(layer, tuple | list) and len(layer) == 3 for layer in layers
    ):
        raise errors.refuse(setting, layers, "a tuple of (filters, kernel, stride) triples")
    checked = [check_sizes(setting, layer) for layer in layers]
    return [(filters, kernel, stride) for filters, kernel, stride in checked]
