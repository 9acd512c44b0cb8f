"""DQN's network."""

import math
from collections.abc import Callable, Sequence

import gin
import tensorflow as tf
import tf_keras
from tf_agents.networks import network
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import errors
from tfa_ext.networks import encoder, layers

_NOISE = 0.5  # each weight's first deviation, times √inputs; Fortunato et al. 2018


@gin.configurable(module="tfa_ext", denylist=["input_tensor_spec", "num_actions", "num_atoms"])
class DqnNetwork(network.Network):
    """Maps a batch of observations to `[N, actions, atoms]`.

    Args:
        input_tensor_spec: The observation spec.
        num_actions: The choices of action.
        num_atoms: The numbers that describe one action's return.
        hidden_sizes: Units in each dense layer above the encoder.
        conv_layers: `(filters, kernel, stride)` of each convolution on images.
        dueling: Whether the outputs are a value plus each action's advantage over the mean.
        noisy: Whether the dense layers have learnt noise on their weights, which explores.
        layer_norm: Whether the first dense layer is normalised before its activation.
        encoder_fn: Makes a Keras layer from observations to `[N, F]`, in place of our encoder.
    """

    def __init__(
        self,
        input_tensor_spec: NestedSpec,
        num_actions: int,
        num_atoms: int,
        *,
        hidden_sizes: Sequence[int] = (128, 128),
        conv_layers: encoder.ConvLayers = encoder.NATURE_CONVOLUTIONS,
        dueling: bool = True,
        noisy: bool = False,
        layer_norm: bool = False,
        encoder_fn: Callable[[], tf_keras.layers.Layer] | None = None,
    ) -> None:
        sizes = layers.check_sizes("DqnNetwork.hidden_sizes", hidden_sizes)
        convolutions = layers.check_convolutions("DqnNetwork.conv_layers", conv_layers)
        super().__init__(input_tensor_spec, (), name="dqn_network")
        self._autocast = False  # under mixed precision, the layers inside cast for themselves
        self._dueling = errors.check_bool("DqnNetwork.dueling", dueling)
        self._layer_norm = errors.check_bool("DqnNetwork.layer_norm", layer_norm)
        self._num_actions, self._num_atoms = num_actions, num_atoms
        seen = encoder.without_mask(input_tensor_spec)
        self._encoder = (
            encoder_fn() if encoder_fn else encoder.Encoder(seen, convolutions, tf.nn.relu, True)
        )
        head = encoder.dense((num_actions + dueling) * num_atoms, gain=0.01, dtype="float32")
        self._dense = [*map(encoder.dense, sizes), head]
        is_noisy = errors.check_bool("DqnNetwork.noisy", noisy)
        self._noise = [_WeightNoise(layer.units) for layer in self._dense if is_noisy]
        self.create_variables(input_tensor_spec)

    @property
    def noise_size(self) -> int:
        """The standard normal numbers that one draw of the weights takes."""
        return sum(sum(layer.deviations.shape) for layer in self._noise)

    def call(
        self,
        observation: NestedTensor,
        step_type: tf.Tensor | None = None,
        network_state: NestedTensor = (),
        training: bool = False,
        noise: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, NestedTensor]:
        """`noise` is `[1, noise_size]` or `[N, noise_size]`. None takes the weights' means."""
        x, used = self._encoder(encoder.without_mask(observation)), 0
        for index, layer in enumerate(self._dense):
            y = layer(x)
            if self._noise:
                size = x.shape[-1] + layer.units
                own = None if noise is None else noise[:, used : used + size]
                y, used = y + tf.cast(self._noise[index](x, own), y.dtype), used + size
            if layer is not self._dense[-1]:
                x = layers.relu(layers.normalize(y) if self._layer_norm and not index else y)
        outputs = tf.reshape(y, [-1, self._num_actions + self._dueling, self._num_atoms])
        if self._dueling:
            value, advantages = outputs[:, :1], outputs[:, 1:]
            outputs = value + advantages - tf.reduce_mean(advantages, 1, keepdims=True)
        return outputs, network_state


class _WeightNoise(tf_keras.layers.Layer):
    """What factorised Gaussian noise on a dense layer's kernel and bias adds to its result."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self._units = units

    def build(self, shape: tf.TensorShape) -> None:
        start = tf_keras.initializers.Constant(_NOISE / math.sqrt(shape[-1]))
        self.deviations = self.add_weight("kernel", [shape[-1], self._units], initializer=start)
        self._bias = self.add_weight("bias", [self._units], initializer=start)

    def call(self, x: tf.Tensor, noise: tf.Tensor | None) -> tf.Tensor:
        if noise is None:
            return tf.zeros([], x.dtype)
        noise = tf.cast(tf.sign(noise) * tf.sqrt(tf.abs(noise)), x.dtype)
        before, after = tf.split(noise, [x.shape[-1], self._units], 1)
        return (tf.matmul(x * before, self.deviations) + self._bias) * after
