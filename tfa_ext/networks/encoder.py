"""Turns any supported observation into one feature vector."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.specs import tensor_spec
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import specs
from tfa_ext.errors import ConfigError
from tfa_ext.networks.convolution import Conv2D
from tfa_ext.supervision.memory.usage import require_memory

ConvLayers = Sequence[tuple[int, int, int]]
NATURE_CONVOLUTIONS: ConvLayers = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_COPIES_OF_A_KERNEL = 5  # at the least: itself, its gradients and the optimiser's state
_FLAT_GRID_SIDE = 12  # grids under this size are flattened; larger ones are halved until they are
# An error may blame any network's setting, since a run points only to those that were bound.
_SIZE_SETTINGS = (
    "ActorCriticNetwork.hidden_sizes",
    "DqnNetwork.hidden_sizes",
    "WorldModel.hidden_size",
    "WorldModel.latent_size",
)
_CONVOLUTION_SETTINGS = (
    "ActorCriticNetwork.conv_layers",
    "DqnNetwork.conv_layers",
    "WorldModel.conv_layers",
)


class _CheckedOrthogonal(tf_keras.initializers.Orthogonal):
    """Refuses a kernel too large to train, which happens before any memory plan can be made."""

    def __call__(self, shape: Any, dtype: Any = None, **kwargs: Any) -> tf.Tensor:
        size = 4 * math.prod(shape)
        if size > 2**24:
            require_memory(
                _COPIES_OF_A_KERNEL * size,
                f"Training a layer of {' x '.join(map(str, shape))} weights",
                "Lower the network's hidden sizes, or set a smaller Preprocessing.size.",
                *_SIZE_SETTINGS,
                "Preprocessing.size",
            )
        return super().__call__(shape, dtype, **kwargs)


def orthogonal(gain: float = math.sqrt(2)) -> tf_keras.initializers.Initializer:
    """An orthogonal initialiser with its own seed, drawn from TensorFlow's global stream."""
    with tf.init_scope():
        seed = int(tf.random.uniform([], 1, 2**31 - 1, tf.int32))
    return _CheckedOrthogonal(gain, seed)


def dense(units: int, activation: Any = None, gain: float = math.sqrt(2), **kwargs: Any) -> Any:
    return tf_keras.layers.Dense(units, activation, kernel_initializer=orthogonal(gain), **kwargs)


def is_picture(leaf: tf.TensorSpec) -> bool:
    """Whether a leaf of any dtype is large enough for the Nature CNN."""
    return leaf.shape.rank == 3 and min(leaf.shape[:2]) >= specs.MIN_IMAGE_SIDE


def has_picture(spec: Any) -> bool:
    return any(map(is_picture, tf.nest.flatten(spec)))


def is_categorical(leaf: tf.TensorSpec) -> bool:
    """Whether a leaf holds categories, which networks see one-hot."""
    is_bounded_int = leaf.dtype == tf.int64 and tensor_spec.is_bounded(leaf)
    return is_bounded_int and (leaf.shape.rank <= 1 or specs.has_one_hot_name(leaf))


def without_mask(observation: Any) -> Any:
    """Drops the action mask from an observation or its spec."""
    if isinstance(observation, dict) and specs.ACTION_MASK in observation:
        return {key: value for key, value in observation.items() if key != specs.ACTION_MASK}
    return observation


def float_spec(leaf: tf.TensorSpec) -> tf.TensorSpec:
    """The spec of a leaf once it is standardised. `Discrete` leaves never are."""
    return leaf if is_categorical(leaf) else tf.TensorSpec(leaf.shape, tf.float32, leaf.name)


class Encoder(tf_keras.layers.Layer):
    """Convolves pictures and large grids, flattens the rest, and joins the results: `[N, F]`.

    With `balance`, larger fields are scaled down to weigh as much as the smallest.
    """

    def __init__(
        self,
        spec: NestedTensorSpec,
        conv_layers: ConvLayers,
        activation: Callable[[tf.Tensor], tf.Tensor],
        balance: bool = False,
    ) -> None:
        super().__init__(name="encoder", autocast=False)
        self._balance = balance
        leaves = tf.nest.flatten(spec)
        self._spec_of = leaves.__getitem__  # hidden from Keras, which would try to track specs
        self._stacks = [_convolutions(leaf, conv_layers, activation) for leaf in leaves]

    def call(self, observation: NestedTensor) -> tf.Tensor:
        features, sizes = [], []
        for index, x in enumerate(tf.nest.flatten(observation)):
            leaf = self._spec_of(index)
            if is_categorical(leaf):
                x = tf.cast(_one_hot(x, leaf), self.compute_dtype)
            elif leaf.dtype == tf.uint8:
                top = tensor_spec.BoundedTensorSpec.from_spec(leaf).maximum
                x = tf.cast(x, self.compute_dtype) * (1.0 / max(1, int(np.max(top))))
            else:
                x = tf.cast(x, self.compute_dtype)
            if len(self._stacks[index]) > 1 and x.shape.rank == 3:
                x = x[..., None]
            for layer in self._stacks[index]:
                x = layer(x)
            features.append(x)
            is_plain = len(self._stacks[index]) == 1  # then a one-hot code counts its ones
            sizes.append(leaf.shape.num_elements() if is_plain else x.shape[-1])
        if len(features) == 1:
            return features[0]
        if self._balance:
            scales = [math.sqrt(min(sizes) / size) for size in sizes]
            features = [x * scale for x, scale in zip(features, scales, strict=True)]
        return tf.concat(features, -1)


def _one_hot(x: tf.Tensor, leaf: tensor_spec.BoundedTensorSpec) -> tf.Tensor:
    """Joins the codes of the last axis's elements. A grid `[N, H, W]` gets an axis for them."""
    low, high = leaf.minimum, leaf.maximum
    span = int(high.max()) - int(low.min()) + 1
    if low.ndim == high.ndim == 1 and span * low.size <= specs.MAX_CATEGORIES:
        low, high = low.min(), high.max()  # stored networks give such elements one shared range
    x, counts = tf.cast(x - low, tf.int32), np.broadcast_to(high - low + 1, leaf.shape)
    if leaf.shape.rank in (0, 2):
        x, counts = x[..., None], counts[..., None]
    counts = counts.reshape(-1, counts.shape[-1]).max(0)
    elements = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    values = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    return tf.gather(x, elements, axis=x.shape.rank - 1) == values


def _convolutions(leaf: tf.TensorSpec, conv_layers: ConvLayers, activation: Any) -> list[Any]:
    """The layers for one leaf, ending in `Flatten`."""
    plan: list[tuple[int, int, int, str]] = []
    if is_picture(leaf):
        side = min(leaf.shape[:2])
        for filters, kernel, stride in conv_layers:
            if side < kernel:
                raise ConfigError(
                    f"The convolutions {tuple(conv_layers)} do not fit an image of {leaf.shape}. "
                    "Use smaller kernels or strides, or a larger Preprocessing.size.",
                    *_CONVOLUTION_SETTINGS,
                    "Preprocessing.size",
                )
            side = (side - kernel) // stride + 1
            plan.append((filters, kernel, stride, "valid"))
    elif leaf.shape.rank in (2, 3) and conv_layers:
        side = min(leaf.shape[:2])
        while side >= _FLAT_GRID_SIDE:
            side = -(-side // 2)
            plan.append((32, 3, 2, "same"))
    layers = [
        Conv2D(*layer, activation=activation, kernel_initializer=orthogonal()) for layer in plan
    ]
    return [*layers, tf_keras.layers.Flatten()]
