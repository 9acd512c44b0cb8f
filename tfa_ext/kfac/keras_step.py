"""One batch of `model.fit`. As under any optimiser, the model is called once."""

import math
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext.compute.executor import Metrics
from tfa_ext.errors import ConfigError
from tfa_ext.kfac.core import Core
from tfa_ext.kfac.keras_losses import Likelihood, likelihood_of

_NO_LABELS = "The model was compiled with a loss, but has no labels. Give them to fit."


class KerasStep:
    """It measures no KL, since that would call the model again.

    Attributes:
        loss_divisor: What the loss of the step that is being made has been divided by.
    """

    def __init__(self, kfac: Core, model: tf_keras.Model, rate: tf.Variable) -> None:
        self._kfac, self.model = kfac, model
        self.loss_divisor: tf.Tensor | float = 1.0
        self._outputs: Any = None
        self._heads: dict[int, Likelihood] = {}
        # The momentum is sized for these.
        self._deviation = tf.Variable(math.nan, trainable=False)
        self._last_rate = tf.Variable(tf.cast(rate, tf.float32), trainable=False)

    def __call__(self, data: Any) -> Metrics:
        """Returns the model's metrics."""
        x, y, sample_weight = tf_keras.utils.unpack_x_y_sample_weight(data)
        self._kfac.minimize(lambda: self._losses(x, y, sample_weight))
        self.loss_divisor = 1.0
        self._follow_deviation()
        return self.model.compute_metrics(x, y, self._outputs, sample_weight)

    def follow(self, keras_rate: tf.Variable) -> None:
        """Before a step, brings K-FAC's rate and the one that callbacks read and set into line."""
        kfac, given = self._kfac, self._kfac.settings["learning_rate"]
        if callable(given):
            step = tf.convert_to_tensor(kfac.state_variables()["step"])
            last = tf.cast(given(tf.maximum(step - 1, 0)), tf.float32)
            rate = tf.cast(keras_rate.assign(given(step)), tf.float32)
        else:
            last, rate = self._last_rate.read_value(), tf.cast(keras_rate, tf.float32)
            self._last_rate.assign(rate)
            kfac.learning_rate_scale.assign(rate / given)
        kfac.shorten_momentum(last / rate)  # a higher rate makes the same momentum go further

    def _follow_deviation(self) -> None:
        """A regression's trust region is as wide as its errors, and so shrinks as it learns."""
        deviations = [head.deviation for head in self._heads.values() if head.deviation is not None]
        if not deviations:
            return
        now, before = tf.exp(tf.reduce_mean(tf.math.log(deviations))), self._deviation.read_value()
        self._kfac.shorten_momentum(now / before)
        # It rises only as fast as the momentum forgets, or the batches' noise would drain that.
        memory = self._kfac.settings["momentum"]
        self._deviation.assign(tf.where(now > before, memory * before + (1 - memory) * now, now))

    def _losses(self, x: Any, y: Any, sample_weight: Any) -> Any:
        """What `minimize` asks for."""
        self._outputs = self.model(x, training=True)
        loss = self.model.compute_loss(x, y, self._outputs, sample_weight)
        if self._kfac.scaling == "adam":
            if y is None and any(tf.nest.flatten(self.model.loss)):
                raise ConfigError(_NO_LABELS)
            return loss
        self._heads = _likelihoods(self.model, y, self._outputs, sample_weight)
        if all(head.deviation is not None for head in self._heads.values()):
            # As the Gaussian's own loss is. Then no setting depends on the labels' units.
            divisor = 2.0 * tf.stop_gradient(tf.abs(loss))
            loss = tf.math.divide_no_nan(loss, divisor)
            self.loss_divisor = tf.cast(divisor, tf.float32)
        flat = tf.nest.flatten(self._outputs)
        return loss, tf.add_n([head.sampled(flat[i]) for i, head in self._heads.items()])


def _likelihoods(model: tf_keras.Model, y: Any, outputs: Any, weight: Any) -> dict[int, Likelihood]:
    """By the position of each output that has a loss."""
    compiled, flat = model.compiled_loss, tf.nest.flatten(outputs)
    if not compiled.built or not any(compiled._losses):
        raise ConfigError("Kfac takes its likelihood from the loss. Give one to model.compile.")

    def per_output(given: Any) -> list[Any]:
        return tf.nest.flatten(compiled._conform_to_outputs(outputs, given)) + [None] * len(flat)

    labels, weights = per_output(y), per_output(weight)
    parts = zip(compiled._losses, compiled._loss_weights, labels, flat, weights, strict=False)
    heads = {i: likelihood_of(*own) for i, own in enumerate(parts) if own[0] and own[2] is not None}
    if not heads:
        raise ConfigError(_NO_LABELS)
    return heads
