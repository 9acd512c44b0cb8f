"""One batch of `model.fit` as an `Objective`. As under any optimiser, the model is called once."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext.compute.executor import Executor, Metrics
from tfa_ext.compute.placement import Placement
from tfa_ext.errors import ConfigError
from tfa_ext.kfac.keras_losses import Likelihood, likelihood_of
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.optimizers.interface import Batch, Objective, Sampled

_NO_LABELS = "The model was compiled with a loss, but has no labels. Give them to fit."


class _WholeBatch(Executor):
    """Keras decides what is compiled, and batch statistics and states need the batch in one."""

    def __init__(self) -> None:
        super().__init__(Placement(1))

    def call(self, piece: Callable[..., Any], *args: Any, use_xla: bool = False) -> Any:
        return piece(*args)

    def sum(self, piece: Callable[..., Any], rows: tf.Tensor, *args: Any) -> Any:
        return piece(rows, *args)


class KerasStep:
    """The objective has no `kl`, since measuring one would call the model again."""

    def __init__(self, kfac: Kfac, model: tf_keras.Model) -> None:
        self._kfac, self._model, self._executor = kfac, model, _WholeBatch()
        self._objective = Objective(self._loss, log_likelihood=self._log_likelihood)
        self._outputs: Any = None
        self._heads: dict[int, Likelihood] = {}
        self._deviation = tf.Variable(math.nan, trainable=False)  # that the momentum is sized for

    def __call__(self, data: Any) -> Metrics:
        """Returns the model's metrics."""
        x, y, sample_weight = tf_keras.utils.unpack_x_y_sample_weight(data)
        self._kfac.prepare(self._executor)
        self._kfac.step(self._executor, self._objective, Batch(tf.range(1), (x, y, sample_weight)))
        self._kfac.raise_if_failing()
        self._follow_deviation()
        return self._model.compute_metrics(x, y, self._outputs, sample_weight)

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

    def _loss(self, _rows: tf.Tensor, x: Any, y: Any, sample_weight: Any) -> Metrics:
        self._outputs = self._model(x, training=True)
        loss = self._model.compute_loss(x, y, self._outputs, sample_weight)
        if self._kfac.scaling == "natural":
            self._heads = _likelihoods(self._model, y, self._outputs, sample_weight)
        elif y is None and any(tf.nest.flatten(self._model.loss)):
            raise ConfigError(_NO_LABELS)
        if self._heads and all(head.deviation is not None for head in self._heads.values()):
            # As the Gaussian's own loss is. Then no setting depends on the labels' units.
            loss = tf.math.divide_no_nan(loss, 2.0 * tf.stop_gradient(tf.abs(loss)))
        return {"loss": loss, "weight": tf.ones([])}

    def _log_likelihood(self, *_: Any) -> Sampled:
        flat = tf.nest.flatten(self._outputs)
        return Sampled(tf.add_n([head.sampled(flat[i]) for i, head in self._heads.items()]))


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
