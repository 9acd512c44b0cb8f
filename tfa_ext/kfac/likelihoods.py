"""Log-likelihoods of labels drawn from the model's own prediction, as `Kfac.minimize` needs."""

import tensorflow as tf


def sampled_categorical_log_likelihood(logits: tf.Tensor) -> tf.Tensor:
    """For a softmax cross-entropy loss. [N, ..., classes] -> [N]."""
    logits = tf.cast(logits, tf.float32)
    gumbel = -tf.math.log(-tf.math.log(tf.random.uniform(tf.shape(logits), 1e-20, 1.0)))
    labels = tf.one_hot(tf.argmax(logits + gumbel, -1), tf.shape(logits)[-1])
    return _sum_per_sample(labels * tf.maximum(tf.nn.log_softmax(logits), tf.float32.min))


def sampled_gaussian_log_likelihood(mean: tf.Tensor, stddev: tf.Tensor | float = 1.0) -> tf.Tensor:
    """For a squared-error or Gaussian loss, up to a constant. [N, ...] -> [N]."""
    mean, stddev = tf.cast(mean, tf.float32), tf.cast(stddev, tf.float32)
    noise = tf.stop_gradient(stddev) * tf.random.normal(tf.shape(mean))
    # label - mean, written so that a large mean cannot round the noise away
    error = noise + (tf.stop_gradient(mean) - mean)
    return _sum_per_sample(-0.5 * tf.square(error / stddev) - tf.math.log(stddev))


def _sum_per_sample(terms: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(terms, list(range(1, terms.shape.rank)))
