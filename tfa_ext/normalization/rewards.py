"""Centres rewards, so that a constant added to them changes nothing (Naik et al. 2024)."""

import tensorflow as tf


class RewardCentre:
    """Subtracts a baseline b from each reward, so that the critic learns V − b / (1 − γ).

    That is exact for any b, since a terminal step also gives up the b that would have followed it.
    b is the median reward of the first rollout. If an episode terminates there, b is 0, which is
    the reward of every step after a termination.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        # The steps so far, and the next three properties.
        self.state = tf.Variable(tf.zeros([4], tf.float64), trainable=False, name="reward_centre")

    @property
    def steps(self) -> tf.Tensor:
        return tf.cast(self.state[0], tf.float32)

    @property
    def baseline(self) -> tf.Tensor:
        return tf.cast(self.state[1], tf.float32)

    @property
    def noise(self) -> tf.Tensor:
        """By how much successive rewards differed in the first rollout, on average."""
        return tf.cast(self.state[2], tf.float32)

    @property
    def is_constant(self) -> tf.Tensor:
        """1 if there have been steps and all their centred rewards were 0, and else 0."""
        return tf.cast(self.state[3], tf.float32)

    def update(self, rewards: tf.Tensor, discounts: tf.Tensor, is_real_step: tf.Tensor) -> None:
        """Takes in `[B, T]` steps."""
        count = tf.math.count_nonzero(is_real_step, dtype=tf.int32)

        def at_first() -> tf.Tensor:
            ranked = tf.sort(tf.reshape(tf.where(is_real_step, rewards, float("inf")), [-1]))
            goes_on = tf.reduce_all((discounts == 1) | ~is_real_step) & (count > 0)
            median = tf.gather(ranked, tf.maximum(count - 1, 0) // 2)
            is_pair = is_real_step[:, 1:] & is_real_step[:, :-1]
            changes = tf.where(is_pair, tf.abs(rewards[:, 1:] - rewards[:, :-1]), 0.0)
            noise = tf.math.divide_no_nan(tf.reduce_sum(changes), tf.cast(count, tf.float32))
            return tf.stack([tf.where(goes_on & (self._gamma < 1), median, 0.0), noise])

        fixed = tf.cond(self.steps > 0, lambda: tf.stack([self.baseline, self.noise]), at_first)
        varies = tf.reduce_any((self._centred(rewards, discounts, fixed[0]) != 0) & is_real_step)
        steps = self.state[0] + tf.cast(count, tf.float64)
        rest = (fixed[0], fixed[1], ~varies & ((self.is_constant > 0) | (self.steps == 0)))
        self.state.assign(tf.stack([steps, *(tf.cast(x, tf.float64) for x in rest)]))

    def __call__(self, rewards: tf.Tensor, discounts: tf.Tensor | float = 1.0) -> tf.Tensor:
        return self._centred(rewards, discounts, self.baseline)

    def _centred(self, rewards: tf.Tensor, discounts: tf.Tensor, baseline: tf.Tensor) -> tf.Tensor:
        ahead = self._gamma / (1 - self._gamma) if self._gamma < 1 else 0.0
        return rewards - baseline * (1 + ahead * (1 - discounts))
