"""EfficientZero's networks: from an observation to a latent state, and on from there by actions."""

import math
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf
import tf_keras
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import errors
from tfa_ext.configuration import unused
from tfa_ext.networks import encoder, layers, residual
from tfa_ext.networks.layers import Chain, normed_dense

Memory = tuple[tf.Tensor, tf.Tensor]  # the LSTM's


@gin.configurable(module="tfa_ext", denylist=["input_tensor_spec", "num_actions"])
class WorldModel(tf_keras.layers.Layer):
    """Every norm is over one sample, so that no result depends on how a batch is cut.

    Args:
        input_tensor_spec: The observation spec.
        num_actions: The choices of action.
        latent_size: Of the latent state, if it is a vector.
        hidden_size: Units in the hidden layers around it.
        lstm_size: Of the LSTM that predicts the value prefix.
        projection_size: Of the vectors that the consistency loss compares.
        support: Values and prefixes have bins from minus this to this, on a square-root scale.
        conv_layers: `(filters, kernel, stride)` of each convolution on images.
        residual_channels: A number takes the paper's residual networks for one image, with a latent
            map of so many channels. `latent_size` and `conv_layers` then have no part.
        encoder_fn: Makes a Keras layer from observations to `[N, F]`, in place of our encoder.
    """

    def __init__(
        self,
        input_tensor_spec: NestedSpec,
        num_actions: int,
        *,
        latent_size: int = 64,
        hidden_size: int = 128,
        lstm_size: int = 32,
        projection_size: int = 64,
        support: int = 30,
        conv_layers: encoder.ConvLayers = encoder.NATURE_CONVOLUTIONS,
        residual_channels: int | None = None,
        encoder_fn: Callable[[], tf_keras.layers.Layer] | None = None,
    ) -> None:
        super().__init__(name="world_model", autocast=False)
        latent = errors.check_int("WorldModel.latent_size", latent_size, 2)
        hidden = errors.check_int("WorldModel.hidden_size", hidden_size, 2)
        projection = errors.check_int("WorldModel.projection_size", projection_size, 4)
        self._lstm_size = errors.check_int("WorldModel.lstm_size", lstm_size)
        self.support = errors.check_int("WorldModel.support", support)
        convolutions = layers.check_convolutions("WorldModel.conv_layers", conv_layers)
        self._spec = lambda: input_tensor_spec  # hidden from Keras, which would try to track it
        self._num_actions, seen = num_actions, encoder.without_mask(input_tensor_spec)

        necks: list[list[Any]]  # before the policy, the value, the LSTM and the prefix
        if residual_channels is None:
            first = (
                encoder_fn()
                if encoder_fn
                else encoder.Encoder(seen, convolutions, tf.nn.relu, True)
            )
            self._encode = Chain(
                first, *normed_dense(hidden), encoder.dense(latent), layers.LayerNorm()
            )
            self._dynamics = _VectorDynamics(hidden, latent)
            self._trunk, necks = Chain(*normed_dense(hidden)), [[], [], [], []]
        else:
            channels = errors.check_int("WorldModel.residual_channels", residual_channels, 2)
            _check_one_image(seen, encoder_fn)
            unused.declare("it is residual", "WorldModel.latent_size", "WorldModel.conv_layers")
            self._encode, self._dynamics = (
                residual.encoder(seen, channels),
                residual.Dynamics(channels),
            )
            self._trunk = residual.Block(channels)
            necks = [[*residual.squeeze(), *normed_dense(hidden)] for _ in range(2)]
            necks += [residual.squeeze(), normed_dense(hidden)]
        self._policy = Chain(*necks[0], _zero_head(num_actions))
        self._value = Chain(*necks[1], _zero_head(2 * self.support + 1))
        self._before_lstm, self._gates = (
            Chain(*necks[2]),
            encoder.dense(4 * self._lstm_size, gain=1),
        )
        self._prefix = Chain(*necks[3], _zero_head(2 * self.support + 1))
        self._projector = Chain(
            tf_keras.layers.Flatten(),
            *normed_dense(projection),
            encoder.dense(projection),
            layers.LayerNorm(),
        )
        self._predictor = Chain(*normed_dense(projection // 2), encoder.dense(projection))
        self(tf.nest.map_structure(lambda s: tf.zeros([1, *s.shape], s.dtype), input_tensor_spec))

    @property
    def input_tensor_spec(self) -> NestedSpec:
        return self._spec()

    def call(self, observation: NestedTensor) -> Any:
        """One use of every part, which builds them."""
        latent = self.represent(observation)
        action = tf.zeros(tf.shape(latent)[:1], tf.int32)
        following = self.advance(latent, action)
        prefix = self.prefix(following, self.blank_memory(latent))
        return latent, prefix, self.predict(following), self.guess(following)

    def represent(self, observation: NestedTensor, training: bool = False) -> tf.Tensor:
        return self._encode(encoder.without_mask(observation), training=training)

    def advance(self, latent: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return self._dynamics(latent, tf.one_hot(action, self._num_actions, dtype=latent.dtype))

    def predict(self, latent: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits of the policy and of the value."""
        features = self._trunk(latent)
        return self._policy(features), self._value(features)

    def blank_memory(self, latent: tf.Tensor) -> Memory:
        zeros = tf.zeros([tf.shape(latent)[0], self._lstm_size], latent.dtype)
        return zeros, zeros

    def prefix(self, latent: tf.Tensor, memory: Memory) -> tuple[tf.Tensor, Memory]:
        """The logits of the sum of rewards since `memory` was blank, and the next memory."""
        gates = self._gates(tf.concat([self._before_lstm(latent), memory[0]], 1))
        write, keep, show, content = tf.split(gates, 4, 1)
        cell = tf.sigmoid(keep + 1.0) * memory[1] + tf.sigmoid(write) * tf.tanh(content)
        output = tf.sigmoid(show) * tf.tanh(cell)
        return self._prefix(layers.normalize(output)), (output, cell)

    def project(self, latent: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._projector(latent), tf.float32)

    def guess(self, latent: tf.Tensor) -> tf.Tensor:
        """What an unrolled latent state expects the real one's projection to be."""
        return tf.cast(self._predictor(self._projector(latent)), tf.float32)


class _VectorDynamics(tf_keras.layers.Layer):
    def __init__(self, hidden: int, latent: int) -> None:
        super().__init__()
        self._change = Chain(*normed_dense(hidden), encoder.dense(latent, gain=0.5))

    def call(self, latent: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        action *= math.sqrt(latent.shape[1]) / 2  # or its single 1 would drown beside the state
        return layers.normalize(latent + self._change(tf.concat([latent, action], 1)))


def _zero_head(units: int) -> tf_keras.layers.Dense:
    return tf_keras.layers.Dense(units, kernel_initializer="zeros", dtype="float32")


def _check_one_image(spec: NestedSpec, encoder_fn: object) -> None:
    leaves = tf.nest.flatten(spec)
    if encoder_fn or len(leaves) != 1 or not encoder.is_picture(leaves[0]):
        raise errors.ConfigError(
            "WorldModel.residual_channels needs an observation that is one image, and no "
            "encoder_fn. Set it to None.",
            "WorldModel.residual_channels",
        )
