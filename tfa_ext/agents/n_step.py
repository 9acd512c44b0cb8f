"""Returns over a few steps of `[N, T]` windows, which may run past an episode's end."""

from typing import NamedTuple

import tensorflow as tf
from tf_agents.trajectories.time_step import StepType


class Returns(NamedTuple):
    """For each of a window's first K columns, as `[N, K]`."""

    rewards: tf.Tensor  # their discounted sum
    weight: tf.Tensor  # of the value that is bootstrapped from
    column: tf.Tensor  # where that value is taken


def real_steps(step_type: tf.Tensor, discount: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """How many of a window's transitions are of its first return, and whether that terminates."""
    is_step = tf.cast(step_type[:, :-1] != StepType.LAST, tf.float32)
    goes_on = tf.cast(discount[:, :-1] > 0, tf.float32)
    is_real = tf.math.cumprod(is_step, 1) * tf.math.cumprod(goes_on, 1, exclusive=True)
    return tf.cast(tf.reduce_sum(is_real, 1), tf.int32), tf.reduce_any(is_real > goes_on, 1)


def n_step_returns(
    step_type: tf.Tensor,
    reward: tf.Tensor,
    discount: tf.Tensor,
    gamma: float,
    starts: int = 1,
    lengths: tf.Tensor | None = None,
) -> Returns:
    """From each of the first `starts` columns, over the T − `starts` steps that all of them have.

    `lengths` `[N]` shortens that. A time limit bootstraps, and past a termination all is zero.
    """
    count, terminates = (x[:, None] for x in real_steps(step_type, discount))
    first = tf.range(starts)[None]
    weight = tf.where(terminates & (first >= count), 0.0, 1.0)
    total, column = tf.zeros_like(weight), tf.minimum(first, count)
    for i in range(step_type.shape[1] - starts):
        is_taken = first + i < count
        if lengths is not None:
            is_taken &= i < lengths[:, None]
        total += tf.where(is_taken, weight * reward[:, i : i + starts], 0.0)
        weight *= tf.where(is_taken, gamma * discount[:, i : i + starts], 1.0)
        column += tf.cast(is_taken, tf.int32)
    return Returns(total, weight, column)
