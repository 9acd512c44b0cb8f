"""Running mean and variance, merged from sums that add across chunks, devices and machines."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

_PRIOR_COUNT = 1e-4  # the weight of the initial mean 0 and variance 1 (Burda et al. 2018)
_EPSILON = 1e-8


class MomentSums(NamedTuple):
    """Float64 sums of deviations from the running mean, which keeps the squares small."""

    count: tf.Tensor
    deviation: tf.Tensor
    squared_deviation: tf.Tensor


class Moments(tf.Module):
    """The mean and variance, in float64, of every value merged so far."""

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__(name="moments")
        self.count = tf.Variable(_PRIOR_COUNT, dtype=tf.float64, trainable=False, name="count")
        self.mean = tf.Variable(tf.zeros(shape, tf.float64), trainable=False, name="mean")
        self.variance = tf.Variable(tf.ones(shape, tf.float64), trainable=False, name="variance")

    def sums(self, values: tf.Tensor, included: tf.Tensor) -> MomentSums:
        """Sums the rows of `values` `[N, ...]` where `included` `[N]` is true."""
        mask = tf.reshape(included, [-1] + [1] * self.mean.shape.rank)
        deviation = tf.where(mask, tf.cast(values, tf.float64) - self.mean, 0.0)
        return MomentSums(
            tf.reduce_sum(tf.cast(included, tf.float64)),
            tf.reduce_sum(deviation, 0),
            tf.reduce_sum(tf.square(deviation), 0),
        )

    def merge(self, sums: MomentSums) -> None:
        """Takes in `sums`, all of which were made since the last merge."""
        count = self.count + sums.count
        shift = sums.deviation / count
        second_moment = (self.variance * self.count + sums.squared_deviation) / count
        self.variance.assign(tf.maximum(second_moment - tf.square(shift), 0.0))
        self.mean.assign(self.mean + shift)
        self.count.assign(count)

    def standardize(self, values: tf.Tensor, limit: float) -> tf.Tensor:
        """Returns `(values - mean) / deviation` in float32, clipped to ±`limit`."""
        centred = tf.cast(values, tf.float32) - tf.cast(self.mean, tf.float32)
        scale = tf.cast(tf.math.rsqrt(self.variance + _EPSILON), tf.float32)
        return tf.clip_by_value(centred * scale, -limit, limit)

    def state_variables(self) -> dict[str, tf.Variable]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}
