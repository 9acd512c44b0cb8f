"""GAE on `[B, T + 1]` rollouts, and n-step returns on `[N, T]` windows of replayed steps."""

from typing import NamedTuple

import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.replay.discounting import discounted_sum


def episodic_advantages(
    experience: Trajectory, rewards: tf.Tensor, values: tf.Tensor, gamma: float, gae_lambda: float
) -> tf.Tensor:
    """Advantages `[B, T]` that stop at episode ends. A time limit still bootstraps."""
    discount = gamma * experience.discount[:, :-1]
    is_real_step = ~experience.is_boundary()[:, :-1]
    episode_continues = ~experience.is_last()[:, :-1] & is_real_step
    errors = tf.where(is_real_step, rewards + discount * values[:, 1:] - values[:, :-1], 0.0)
    return _sum_backwards(errors, tf.where(episode_continues, gae_lambda * discount, 0.0))


def continuing_advantages(
    experience: Trajectory, rewards: tf.Tensor, values: tf.Tensor, gamma: float, gae_lambda: float
) -> tf.Tensor:
    """Advantages `[B, T]` that run through episode ends, as if boundary rows were not there."""
    is_real_step = ~experience.is_boundary()[:, :-1]
    # No loss trains the value of a final observation, so the next episode's first stands in.
    values = tf.concat([tf.where(is_real_step, values[:, :-1], values[:, 1:]), values[:, -1:]], 1)
    errors = tf.where(is_real_step, rewards + gamma * values[:, 1:] - values[:, :-1], 0.0)
    return _sum_backwards(errors, tf.where(is_real_step, gamma * gae_lambda, 1.0))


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
    rewards, carries, column = [], [], tf.minimum(first, count)
    for i in range(step_type.shape[1] - starts):
        is_taken = first + i < count
        if lengths is not None:
            is_taken &= i < lengths[:, None]
        rewards.append(tf.where(is_taken, reward[:, i : i + starts], 0.0))
        carries.append(tf.where(is_taken, gamma * discount[:, i : i + starts], 1.0))
        column += tf.cast(is_taken, tf.int32)
    total, weight = discounted_sum(rewards, carries)
    return Returns(total, tf.where(terminates & (first >= count), 0.0, weight), column)


def _sum_backwards(terms: tf.Tensor, carry: tf.Tensor) -> tf.Tensor:
    """`result[t] = terms[t] + carry[t] × result[t + 1]`."""
    sums = tf.scan(
        lambda following, step: step[0] + step[1] * following,
        (tf.transpose(terms), tf.transpose(carry)),
        tf.zeros_like(terms[:, 0]),
        reverse=True,
    )
    return tf.transpose(sums)
