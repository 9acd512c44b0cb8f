"""Generalised advantage estimation on `[B, T + 1]` rollouts, whose last row is only a bootstrap."""

import tensorflow as tf
from tf_agents.trajectories import trajectory


def episodic_advantages(
    experience: trajectory.Trajectory,
    rewards: tf.Tensor,
    values: tf.Tensor,
    gamma: float,
    gae_lambda: float,
) -> tf.Tensor:
    """Advantages `[B, T]` that stop at episode ends. A time limit still bootstraps."""
    discount = gamma * experience.discount[:, :-1]
    is_real_step = ~experience.is_boundary()[:, :-1]
    episode_continues = ~experience.is_last()[:, :-1] & is_real_step
    errors = tf.where(is_real_step, rewards + discount * values[:, 1:] - values[:, :-1], 0.0)
    return _sum_backwards(errors, tf.where(episode_continues, gae_lambda * discount, 0.0))


def continuing_advantages(
    experience: trajectory.Trajectory,
    rewards: tf.Tensor,
    values: tf.Tensor,
    gamma: float,
    gae_lambda: float,
) -> tf.Tensor:
    """Advantages `[B, T]` that run through episode ends, as if boundary rows were not there."""
    is_real_step = ~experience.is_boundary()[:, :-1]
    # No loss trains the value of a final observation, so the next episode's first stands in.
    values = tf.concat([tf.where(is_real_step, values[:, :-1], values[:, 1:]), values[:, -1:]], 1)
    errors = tf.where(is_real_step, rewards + gamma * values[:, 1:] - values[:, :-1], 0.0)
    return _sum_backwards(errors, tf.where(is_real_step, gamma * gae_lambda, 1.0))


def _sum_backwards(terms: tf.Tensor, carry: tf.Tensor) -> tf.Tensor:
    """`result[t] = terms[t] + carry[t] × result[t + 1]`."""
    sums = tf.scan(
        lambda following, step: step[0] + step[1] * following,
        (tf.transpose(terms), tf.transpose(carry)),
        tf.zeros_like(terms[:, 0]),
        reverse=True,
    )
    return tf.transpose(sums)
