"""The residual convolutions of EfficientZero (Ye et al. 2021), with a norm over each sample."""

import tensorflow as tf
from tf_agents.typing.types import NestedSpec
from tf_keras import layers

from tfa_ext.networks.convolution import Conv2D
from tfa_ext.networks.encoder import orthogonal
from tfa_ext.networks.layers import Chain


class Block(layers.Layer):
    """Two convolutions beside a skip. With a stride, the skip is a convolution too."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__()
        self._path = Chain(*_normed(channels, 3, stride), layers.ReLU(), *_normed(channels))
        self._skip = _convolution(channels, 3, stride) if stride > 1 else Chain()

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(self._path(x) + self._skip(x))


class Dynamics(layers.Layer):
    """Each action has a plane of its own."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self._change, self._block = Chain(*_normed(channels)), Block(channels)

    def call(self, latent: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        planes = tf.zeros_like(latent[..., :1]) + action[:, None, None, :]
        return self._block(tf.nn.relu(latent + self._change(tf.concat([latent, planes], 3))))


def encoder(spec: NestedSpec, channels: int) -> Chain:
    """Shrinks one image 16 times a side."""
    scale = 1 / 255 if tf.nest.flatten(spec)[0].dtype == tf.uint8 else 1.0
    return Chain(
        layers.Lambda(lambda x: tf.cast(tf.nest.flatten(x)[0], tf.float32) * scale),
        *_normed(channels // 2, 3, 2),
        layers.ReLU(),
        Block(channels // 2),
        Block(channels, 2),
        Block(channels),
        layers.AveragePooling2D(3, 2, "same"),
        Block(channels),
        layers.AveragePooling2D(3, 2, "same"),
        Block(channels),
    )


def squeeze() -> list[layers.Layer]:
    """From a latent map to the vector that a head reads."""
    return [*_normed(16, 1), layers.ReLU(), layers.Flatten()]


def _convolution(channels: int, kernel: int, stride: int) -> Conv2D:
    return Conv2D(channels, kernel, stride, "same", use_bias=False, kernel_initializer=orthogonal())


def _normed(channels: int, kernel: int = 3, stride: int = 1) -> list[layers.Layer]:
    return [_convolution(channels, kernel, stride), layers.GroupNormalization(1, epsilon=1e-5)]
