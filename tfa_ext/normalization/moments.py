"""Running mean and variance, merged from sums that add across chunks, devices and machines."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

_LEAST_DEVIATION = 1e-30  # so that its reciprocal is a float32
_ROUNDING = 2.0**-23  # of float32


class MomentSums(NamedTuple):
    """Float64 sums of x = value - running mean, split as x = centre + rest.

    Each chunk's centre is its mean, cut to 16 bits. So the large sums are exact, the rounded ones
    are small, and the variance is right however far from zero the values lie.
    """

    count: tf.Tensor
    centre: tf.Tensor
    centre_squared: tf.Tensor
    rest: tf.Tensor
    rest_squared: tf.Tensor
    product: tf.Tensor


class Moments(tf.Module):
    """The mean and variance, in float64, of every value merged so far: 0 and 1 before the first."""

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__(name="moments")
        self.count = tf.Variable(0.0, dtype=tf.float64, trainable=False, name="count")
        self.mean = tf.Variable(tf.zeros(shape, tf.float64), trainable=False, name="mean")
        self.variance = tf.Variable(tf.ones(shape, tf.float64), trainable=False, name="variance")

    def sums(self, values: tf.Tensor, included: tf.Tensor) -> MomentSums:
        """Sums the rows of `values` `[N, ...]` where `included` `[N]` is true."""
        mask = tf.reshape(included, [-1] + [1] * self.mean.shape.rank)
        count = tf.reduce_sum(tf.cast(included, tf.float64))
        deviation = tf.where(mask, tf.cast(values, tf.float64) - self.mean, 0.0)
        centre = _cut(tf.math.divide_no_nan(tf.reduce_sum(deviation, 0), count))
        rests = tf.where(mask, deviation - centre, 0.0)
        rest, rest_squared = tf.reduce_sum(rests, 0), tf.reduce_sum(tf.square(rests), 0)
        total = count * centre
        return MomentSums(count, total, total * centre, rest, rest_squared, centre * rest)

    def merge(self, sums: MomentSums) -> None:
        """Takes in `sums`, all of which were made since the last merge."""
        count = self.count + sums.count
        near = _cut(tf.math.divide_no_nan(sums.centre + sums.rest, count))  # to the new mean
        off = tf.math.divide_no_nan((sums.centre - count * near) + sums.rest, count)
        exact = sums.centre_squared - 2.0 * near * sums.centre + count * near * near
        small = 2.0 * (sums.product - near * sums.rest) + sums.rest_squared - count * off * off
        squares = tf.maximum(self.variance * self.count + (exact + small), 0.0)
        self.variance.assign(tf.where(count > 0, squares / count, self.variance))
        self.mean.assign(self.mean + (near + off))
        self.count.assign(count)

    def standardize(
        self, values: tf.Tensor, limit: float, floor: float = 0.0, spares_constants: bool = False
    ) -> tf.Tensor:
        """Returns `(values - mean) / (deviation + floor)` in float32, clipped to ±`limit`.

        The least change takes an element that has never varied to the limit. `spares_constants`
        divides such a one by its own size instead, or by 1 if that is more.
        """
        centred = tf.cast(values, tf.float32) - tf.cast(self.mean, tf.float32)
        if floor:  # in float32, which is much faster for the thousands of pixels that have one
            scale = 1.0 / (tf.sqrt(tf.cast(self.variance, tf.float32)) + floor)
        else:
            size, deviation = tf.abs(self.mean), tf.sqrt(self.variance)
            if spares_constants:
                deviation = tf.where(deviation > _ROUNDING * size, deviation, tf.maximum(size, 1.0))
            scale = tf.cast(1.0 / tf.maximum(deviation, _LEAST_DEVIATION), tf.float32)
        return tf.clip_by_value(centred * scale, -limit, limit)

    def state_variables(self) -> dict[str, tf.Variable]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}


def _cut(x: tf.Tensor) -> tf.Tensor:
    """Keeps the 16 leading bits of each float64."""
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int64), -(2**37)), tf.float64)
