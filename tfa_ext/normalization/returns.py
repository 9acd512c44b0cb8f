"""Scales rewards by the running spread of their discounted sum."""

import tensorflow as tf

from tfa_ext.normalization.moments import Moments
from tfa_ext.state import nest_state

_LEAST_SPREAD = 0.01  # of the mean, since a return that never varies has no deviation to divide by


class ReturnScaler(tf.Module):
    """Follows `u ← γ·u + reward` forward in time, per environment, and keeps the moments of `u`.

    Row b of successive calls must be the same environment. The batch size is not known up front,
    so `u` has no fixed shape; environments that are new to it start at zero. With a `memory`,
    the moments are of about that many recent steps. If it `is_bounded`, the divisor is at least
    the largest reward so far.
    """

    def __init__(self, gamma: float, memory: int | None = None, is_bounded: bool = False) -> None:
        super().__init__(name="return_scaler")
        self._gamma, self._memory = gamma, memory
        self.peak = (
            tf.Variable(0.0, dtype=tf.float64, trainable=False, name="peak") if is_bounded else None
        )
        self.running = tf.Variable(
            tf.zeros([0], tf.float64), shape=[None], trainable=False, name="running"
        )
        self.moments = Moments()

    def resize(self, batch_size: int | tf.Tensor) -> None:
        """Makes room for the batch. It is apart from `update` because XLA cannot resize."""
        if tf.executing_eagerly() and self.running.value().shape[0] == batch_size:
            return
        self.running.assign(
            tf.concat([self.running, tf.zeros([batch_size], tf.float64)], 0)[:batch_size]
        )

    def update(self, rewards: tf.Tensor, is_real_step: tf.Tensor, episodic: bool) -> None:
        """Takes in `[B, T]` rewards. Other rows reset `u` if `episodic`, and else leave it be."""

        def advance(running: tf.Tensor, step: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            reward, is_real = step
            skipped = tf.zeros_like(running) if episodic else running
            return tf.where(is_real, self._gamma * running + reward, skipped)

        steps = (tf.transpose(tf.cast(rewards, tf.float64)), tf.transpose(is_real_step))
        returns = tf.scan(advance, steps, tf.ensure_shape(self.running, rewards.shape[:1]))
        self.running.assign(returns[-1])
        if self._memory:
            self.moments.count.assign(tf.minimum(self.moments.count, self._memory))
        if self.peak is not None:
            self.peak.assign(tf.maximum(self.peak, tf.reduce_max(tf.abs(steps[0]))))
        self.moments.merge(self.moments.sums(tf.reshape(returns, [-1]), tf.reshape(steps[1], [-1])))

    def scale(self, rewards: tf.Tensor) -> tf.Tensor:
        """Divides by the standard deviation of `u`. No centring and no clipping."""
        least = tf.square(_LEAST_SPREAD * self.moments.mean)
        deviation = tf.sqrt(tf.maximum(self.moments.variance, least))
        if self.peak is not None:
            deviation = tf.maximum(deviation, self.peak)
        return tf.cast(tf.math.divide_no_nan(tf.cast(rewards, tf.float64), deviation), tf.float32)

    def state_variables(self) -> dict[str, tf.Variable]:
        return nest_state(running=self.running, moments=self.moments, peak=self.peak)
