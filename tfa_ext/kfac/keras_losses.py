"""The likelihood that a Keras loss stands for."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
import tf_keras

from tfa_ext.errors import ConfigError
from tfa_ext.kfac import likelihoods

_CATEGORICAL = ("categorical_crossentropy", "sparse_categorical_crossentropy")
_BINARY = "binary_crossentropy"
_REGRESSION = ("mean_squared_error", "mean_absolute_error", "huber", "log_cosh")


class Likelihood(NamedTuple):
    """Of one output on one batch. A row is one prediction, such as a sample or a step of it."""

    rows: Callable[[tf.Tensor], tf.Tensor]  # from the output to logits or means, [M, K]
    deviation: tf.Tensor | None  # of a Gaussian; None is a categorical distribution
    weights: tf.Tensor  # [N, M / N]. Their mean over the samples adds up to the loss's weight

    def sampled(self, output: tf.Tensor) -> tf.Tensor:
        """Each sample's log-likelihood `[N]` of labels drawn from `output`."""
        if self.deviation is None:
            terms = likelihoods.sampled_categorical_log_likelihood(self.rows(output))
        else:
            terms = likelihoods.sampled_gaussian_log_likelihood(self.rows(output), self.deviation)
        return tf.reduce_sum(tf.sqrt(self.weights) * tf.reshape(terms, tf.shape(self.weights)), 1)


def likelihood_of(
    loss: tf_keras.losses.Loss,
    loss_weight: float | None,
    label: tf.Tensor,
    output: tf.Tensor,
    sample_weight: tf.Tensor | None,
) -> Likelihood:
    """A regression counts as a Gaussian as wide as its errors, so its units do not matter."""
    name = getattr(getattr(loss, "fn", None), "__name__", type(loss).__name__)
    if name not in (*_CATEGORICAL, _BINARY, *_REGRESSION):
        raise ConfigError(
            f"Kfac does not know the likelihood behind the loss {name}. Compile with one of "
            f"{', '.join((*_CATEGORICAL, _BINARY, *_REGRESSION))}, or set scaling='adam'."
        )
    options = loss.get_config()
    has_logits, axis = options.get("from_logits", False), options.get("axis", -1)
    if axis not in (-1, output.shape.rank - 1):
        raise ConfigError(f"Kfac needs the classes in the last axis, and {name} has axis={axis}.")

    def rows(x: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(tf.cast(x, tf.float32), [-1, x.shape[-1] if name in _CATEGORICAL else 1])
        if name == _BINARY:
            x = tf.concat([x, tf.zeros_like(x) if has_logits else 1.0 - x], 1)
        return x if has_logits or name in _REGRESSION else tf.math.log(tf.maximum(x, 1e-12))

    weights = tf.ones_like(output[..., 0] if name in _CATEGORICAL else output, tf.float32)
    for factor in (sample_weight, getattr(output, "_keras_mask", None)):
        if factor is not None:  # it may lack the later axes, or have a further one of size 1
            factor = tf.cast(factor, tf.float32)
            factor = factor[..., 0] if factor.shape.rank > weights.shape.rank else factor
            weights *= factor[(..., *[None] * (weights.shape.rank - factor.shape.rank))]
    weights = tf.reshape(weights, [tf.shape(output)[0], -1])
    shares = tf.math.divide_no_nan(weights, tf.reduce_sum(weights))
    deviation = None
    if name in _REGRESSION:
        dtype = tf.float64 if output.dtype == tf.float64 else tf.float32
        means, labels = (tf.reshape(tf.cast(x, dtype), tf.shape(weights)) for x in (output, label))
        errors = tf.cast(tf.stop_gradient(means) - labels, tf.float32)
        deviation = tf.sqrt(tf.reduce_sum(shares * tf.square(errors)) + 1e-24)
    count = tf.cast(tf.shape(output)[0], tf.float32)
    return Likelihood(
        rows, deviation, shares * count * (1.0 if loss_weight is None else loss_weight)
    )
