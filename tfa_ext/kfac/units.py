"""Makes SOAP-style steps independent of the units of a large input.

Adam moves every weight by about the learning rate, so an input of size 10,000 would move the
layer's output by 10,000 times that, for ever. Such an input is therefore multiplied by a unit u < 1
before its factor is decomposed. The stored bases are the eigenvectors with row i multiplied by uᵢ,
so rotating a gradient into them and a step out of them also changes the units, at no cost.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfa_ext.kfac.blocks import LayerBlock, State
from tfa_ext.kfac.inverses import Units
from tfa_ext.kfac.structures import BlockDiagonal

LARGEST_INPUT = 10.0  # as a root mean square; standardised observations are clipped to this


def of_inputs(blocks: Sequence[LayerBlock], state: State) -> Units:
    """A unit is at least the size of the input's weights, which start as if it were of size 1.

    Their steps are then relative ones, by which they can shrink. A wide map's Kronecker product has
    no entry for a single input, and gets no units.
    """
    units = {}
    for block in (each for each in blocks if each.inputs):
        kernel = tf.reshape(tf.cast(block.layer.kernel, tf.float32), [-1, block.output.width])
        weights, start = tf.sqrt(tf.reduce_mean(tf.square(kernel), 1)), 0
        for part, structure in enumerate(block.inputs):
            own, start = weights[start : start + structure.width], start + structure.width
            if isinstance(structure, BlockDiagonal):
                (name,) = block.input_names(part)
                sizes = tf.sqrt(tf.linalg.diag_part(state[name]))
                own = tf.reshape(tf.pad(own, [[0, tf.size(sizes) - tf.size(own)]]), sizes.shape)
                unit = tf.maximum(LARGEST_INPUT / sizes, own)
                units[name] = tf.minimum(unit, 1.0)[..., None]
    return units


def overlap(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Returns old⁻¹·new, whose transpose takes a gradient from the `old` basis into the `new`."""
    squares = tf.reduce_sum(tf.square(old), -1, keepdims=True)  # of the units, up to rounding
    return tf.matmul(tf.where(squares < 0.999, old / squares, old), new, transpose_a=True)
