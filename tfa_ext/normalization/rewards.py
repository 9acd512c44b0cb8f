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
        # Whether there has been a rollout, and the next two properties.
        self.state = tf.Variable(tf.zeros([3]), trainable=False, name="reward_centre")

    @property
    def baseline(self) -> tf.Tensor:
        return self.state[1]

    @property
    def is_constant(self) -> tf.Tensor:
        """1 if there have been steps and all their centred rewards were 0, and else 0."""
        return self.state[2]

    def update(self, rewards: tf.Tensor, discounts: tf.Tensor, is_real_step: tf.Tensor) -> None:
        """Takes in `[B, T]` steps."""

        def median() -> tf.Tensor:
            count = tf.math.count_nonzero(is_real_step, dtype=tf.int32)
            ranked = tf.sort(tf.reshape(tf.where(is_real_step, rewards, float("inf")), [-1]))
            goes_on = tf.reduce_all((discounts == 1) | ~is_real_step) & (count > 0)
            middle = tf.gather(ranked, tf.maximum(count - 1, 0) // 2)
            return tf.where(goes_on & (self._gamma < 1), middle, 0.0)

        is_first = self.state[0] == 0
        baseline = tf.cond(is_first, median, lambda: self.baseline)
        varies = tf.reduce_any((self._centred(rewards, discounts, baseline) != 0) & is_real_step)
        is_constant = ~varies & (is_first | (self.is_constant > 0))
        self.state.assign(tf.stack([1.0, baseline, tf.cast(is_constant, tf.float32)]))

    def __call__(self, rewards: tf.Tensor, discounts: tf.Tensor | float = 1.0) -> tf.Tensor:
        return self._centred(rewards, discounts, self.baseline)

    def _centred(self, rewards: tf.Tensor, discounts: tf.Tensor, baseline: tf.Tensor) -> tf.Tensor:
        ahead = self._gamma / (1 - self._gamma) if self._gamma < 1 else 0.0
        return rewards - baseline * (1 + ahead * (1 - discounts))
