"""The frozen target and the trained predictor of Random Network Distillation."""

import tensorflow as tf
import tf_keras
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext.networks import encoder


class Embedding(tf_keras.layers.Layer):
    """Leaky-ReLU features, `extra_layers` of ReLU, then a linear map to `[N, size]`."""

    def __init__(
        self,
        spec: NestedTensorSpec,
        convolutions: encoder.ConvLayers,
        size: int,
        extra_layers: int,
        name: str,
    ) -> None:
        super().__init__(name=name, autocast=False)
        self._stack = [encoder.Encoder(spec, convolutions, tf.nn.leaky_relu)]
        if not (convolutions and encoder.has_picture(spec)):  # or the target would be linear
            self._stack.append(encoder.dense(size, tf.nn.leaky_relu))
        self._stack += [encoder.dense(size, "relu") for _ in range(extra_layers)]
        self._stack.append(encoder.dense(size))
        self(tf.nest.map_structure(lambda leaf: tf.zeros([1, *leaf.shape], leaf.dtype), spec))

    def call(self, x: NestedTensor) -> tf.Tensor:
        for layer in self._stack:
            x = layer(x)
        return tf.cast(x, tf.float32)


def novelty(predicted: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """The mean squared error over features: `[N, D]` to `[N]`."""
    return tf.reduce_mean(tf.square(predicted - tf.stop_gradient(target)), -1)
