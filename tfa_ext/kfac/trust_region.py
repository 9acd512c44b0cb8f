"""The maths of fitting a step to the KL divergence that it was measured to cause."""

from collections.abc import Sequence

import tensorflow as tf

_MOST_GROWTH = 32.0  # a KL a thousand times under its target may be mostly rounding
# Below this ratio of the real KL to the predicted one, a shortened step learns better than a
# corrected one.
_WORST_PREDICTION = 25.0


def dot(left: Sequence[tf.Tensor], right: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(a * b) for a, b in zip(left, right, strict=True)])


def needs_correction(predicted: tf.Tensor, exact: tf.Tensor) -> tf.Tensor:
    """Whether K-FAC missed nearly all of the curvature. The arguments are `correction`'s."""
    return exact > _WORST_PREDICTION * predicted


def correction(predicted: tf.Tensor, exact: tf.Tensor, solved: tf.Tensor) -> tf.Tensor:
    """The c for which Δ − c·F⁻¹r is the step that F + rrᵀ / (r·Δ) would have given.

    F is K-FAC's matrix and g the gradient of the KL after the step Δ, which is the exact Fisher
    matrix times Δ. So r = g − FΔ is what F missed, and the new matrix is F's symmetric rank-one
    update. With g in the place of r, the directions that F has right would share the blame, and the
    one that it has most wrong would be reversed.

    Args:
      predicted: ΔᵀFΔ, or an estimate of it.
      exact: g·Δ.
      solved: gᵀF⁻¹g.
    """
    # Cauchy and Schwarz give the second bound, which only a wrong estimate can reach.
    weight = tf.clip_by_value((exact - predicted) / (solved - exact), 0.0, predicted / exact)
    return tf.where(tf.math.is_finite(weight), weight, 0.0)


def stretch(kl: tf.Tensor, target: tf.Tensor | float, most: tf.Tensor) -> tf.Tensor:
    """The factor on a step that takes its KL, a quadratic, to `target`. It is at most `most`."""
    ratio = tf.math.divide_no_nan(target, tf.maximum(kl, target / _MOST_GROWTH**2))
    factor = tf.minimum(tf.sqrt(ratio), most)
    return tf.where(tf.math.is_finite(kl), factor, 0.0)
