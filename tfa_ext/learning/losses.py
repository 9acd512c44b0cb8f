"""The losses, as pure functions of a minibatch of N samples. Each gives one term per sample."""

import tensorflow as tf


def policy_gradient(log_prob: tf.Tensor, advantage: tf.Tensor) -> tf.Tensor:
    """A2C's policy loss."""
    tf.debugging.assert_shapes([(log_prob, ("N",)), (advantage, ("N",))])
    return -advantage * log_prob


def probability_ratio(log_prob: tf.Tensor, old_log_prob: tf.Tensor) -> tf.Tensor:
    tf.debugging.assert_shapes([(log_prob, ("N",)), (old_log_prob, ("N",))])
    # The cap keeps exp finite, so that a zero weight or a clipped ratio gives zero gradient.
    return tf.exp(tf.minimum(log_prob - old_log_prob, 20.0))


def clipped_surrogate(ratio: tf.Tensor, advantage: tf.Tensor, clip_ratio: float) -> tf.Tensor:
    """PPO's policy loss."""
    tf.debugging.assert_shapes([(ratio, ("N",)), (advantage, ("N",))])
    return -tf.minimum(ratio * advantage, _clip(ratio, clip_ratio) * advantage)


def is_clipped(ratio: tf.Tensor, clip_ratio: float) -> tf.Tensor:
    return tf.cast(ratio != _clip(ratio, clip_ratio), tf.float32)


def value_error(values: tf.Tensor, returns: tf.Tensor) -> tf.Tensor:
    """The squared error, summed over the value heads."""
    tf.debugging.assert_shapes([(values, ("N", "heads")), (returns, ("N", "heads"))])
    return tf.reduce_sum(tf.square(values - returns), -1)


def clipped_value_error(
    values: tf.Tensor, old_values: tf.Tensor, returns: tf.Tensor, limit: float
) -> tf.Tensor:
    """Each head's error is at least that of its value held within `limit` of the old one."""
    tf.debugging.assert_shapes([(x, ("N", "heads")) for x in (values, old_values, returns)])
    held = old_values + tf.clip_by_value(values - old_values, -limit, limit)
    return tf.reduce_sum(tf.maximum(tf.square(values - returns), tf.square(held - returns)), -1)


def critic_kl(old_values: tf.Tensor, values: tf.Tensor, scale: float) -> tf.Tensor:
    """The KL between Gaussians of deviation 1 / `scale` around the old and the new values."""
    tf.debugging.assert_shapes([(old_values, ("N", "heads")), (values, ("N", "heads"))])
    return 0.5 * tf.reduce_sum(tf.square(scale * (values - old_values)), -1)


def cross_entropy(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_sum(target * tf.nn.log_softmax(logits), -1)


def cosine_distance(one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return 1.0 - tf.reduce_sum(tf.math.l2_normalize(one, 1) * tf.math.l2_normalize(other, 1), 1)


def _clip(ratio: tf.Tensor, clip_ratio: float) -> tf.Tensor:
    return tf.clip_by_value(ratio, 1.0 - clip_ratio, 1.0 + clip_ratio)
