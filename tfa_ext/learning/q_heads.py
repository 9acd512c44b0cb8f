"""The three ways to describe a return. Each has outputs `[..., atoms]` and a loss for them."""

import abc

import numpy as np
import tensorflow as tf


class Head(abc.ABC):
    def __init__(self, atoms: int) -> None:
        self.atoms = atoms

    def mean(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(outputs, -1)

    def is_beyond_range(
        self, reward: tf.Tensor, weight: tf.Tensor, following: tf.Tensor
    ) -> tf.Tensor:
        """`[N]`: whether the head cannot express the target. The arguments are those of `loss`."""
        return tf.zeros_like(reward[:, 0], tf.bool)

    @abc.abstractmethod
    def loss(
        self, outputs: tf.Tensor, reward: tf.Tensor, weight: tf.Tensor, following: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The loss `[N]` against `reward + weight × following`, and the error for the priority.

        `reward` and `weight` are `[N, 1]`.
        """


class Scalar(Head):
    """The expected return alone. With `huber`, as in Mnih et al. 2015, large errors count less."""

    def __init__(self, huber: bool) -> None:
        super().__init__(1)
        self._huber = huber

    def loss(
        self, outputs: tf.Tensor, reward: tf.Tensor, weight: tf.Tensor, following: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        error = (reward + weight * following - outputs)[:, 0]
        return _huber(error) if self._huber else 0.5 * tf.square(error), tf.abs(error)


class Quantiles(Head):
    """Evenly spaced quantiles (Dabney et al. 2018). They need no range of values."""

    def loss(
        self, outputs: tf.Tensor, reward: tf.Tensor, weight: tf.Tensor, following: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        targets = reward + weight * following
        errors = targets[:, None, :] - outputs[:, :, None]
        levels = ((np.arange(self.atoms) + 0.5) / self.atoms).astype(np.float32)[:, None]
        terms = tf.where(errors < 0, 1.0 - levels, levels) * _huber(errors)
        return tf.reduce_sum(terms, [1, 2]) / self.atoms, tf.abs(self.mean(targets - outputs))


class Categorical(Head):
    """Logits of evenly spaced values (Bellemare et al. 2017)."""

    def __init__(self, atoms: int, low: float, high: float) -> None:
        super().__init__(atoms)
        self._low, self._high = low, high
        self._values = np.linspace(low, high, atoms, dtype=np.float32)
        self._gap = (high - low) / (atoms - 1)

    def mean(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.nn.softmax(outputs) * self._values, -1)

    def is_beyond_range(
        self, reward: tf.Tensor, weight: tf.Tensor, following: tf.Tensor
    ) -> tf.Tensor:
        """By more than a gap, or at all where the value that follows is itself at an end."""
        middle, reach = (self._high + self._low) / 2, (self._high - self._low) / 2
        value = self.mean(following)
        excess = tf.abs(reward[:, 0] + weight[:, 0] * value - middle) - reach
        is_at_end = tf.abs(value - middle) > reach - self._gap
        return excess > tf.where(is_at_end, 0.001, 1.0) * self._gap

    def loss(
        self, outputs: tf.Tensor, reward: tf.Tensor, weight: tf.Tensor, following: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        moved = tf.clip_by_value(reward + weight * self._values, self._low, self._high)
        shares = tf.nn.relu(1.0 - tf.abs(moved[:, None, :] - self._values[:, None]) / self._gap)
        target = tf.reduce_sum(shares * tf.nn.softmax(following)[:, None, :], 2)
        loss = -tf.reduce_sum(target * tf.nn.log_softmax(outputs), 1)
        return loss, loss


def _huber(error: tf.Tensor) -> tf.Tensor:
    near = tf.stop_gradient(tf.clip_by_value(error, -1.0, 1.0))  # it is also the derivative
    return near * (error - 0.5 * near)
