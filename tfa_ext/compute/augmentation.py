"""Random shifts and changes of brightness of images (Kostrikov et al. 2020)."""

import tensorflow as tf
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import specs
from tfa_ext.compute.random_stream import uniform

_MOST_SHIFT = 4  # pixels of the observation
_BRIGHTNESS = 0.05  # the deviation of the factor


def augment(
    inputs: NestedTensor, observed: NestedTensorSpec, seed: tf.Tensor, positions: tf.Tensor
) -> NestedTensor:
    """Changes the images among a network's inputs. A sample's change follows from its position.

    Standardised images are only shifted. Changing them before they are standardised would set each
    pixel against another's moments, and the background would then stand out.
    """
    draws = uniform(seed, positions, 3)
    factor = 1.0 + _BRIGHTNESS * tf.clip_by_value(tf.math.ndtri(draws[:, 2]), -2.0, 2.0)

    def change(leaf: tf.TensorSpec, x: tf.Tensor) -> tf.Tensor:
        if not specs.is_image(leaf):
            return x
        sides = x.shape[1:3]
        most = max(1, _MOST_SHIFT * sides[0] // leaf.shape[0])  # a pooled image has fewer pixels
        shifts = tf.cast(draws[:, :2] * (2 * most + 1), tf.int32) - most
        for axis, size in enumerate(sides):  # the edge's pixels fill what comes into view
            index = tf.clip_by_value(tf.range(size) + shifts[:, axis, None], 0, size - 1)
            x = tf.gather(x, index, axis=axis + 1, batch_dims=1)
        if x.dtype.is_floating:
            return x
        scaled = tf.cast(x, tf.float32) * factor[:, None, None, None]
        return tf.cast(tf.minimum(scaled + 0.5, 255.0), tf.uint8)

    leaves = map(change, tf.nest.flatten(observed), tf.nest.flatten(inputs))
    return tf.nest.pack_sequence_as(inputs, list(leaves))
