"""Lets `Model.compile` take a `Kfac`, and `Model.fit` train with it.

Keras shows an optimiser neither the model nor its predictions, and K-FAC needs both. So importing
this wraps `Model.compile` and `Model.train_step`. With any other optimiser they are as they were.
"""

import functools
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext.errors import ConfigError, refuse
from tfa_ext.kfac.keras_losses import Likelihood, likelihood_of
from tfa_ext.kfac.optimizer import Kfac

_schedules = tf_keras.optimizers.schedules


@tf_keras.saving.register_keras_serializable("tfa_ext")
class CompiledKfac(tf_keras.optimizers.Optimizer):
    """What `model.optimizer` is. Callbacks set its learning rate, and it saves `kfac`'s state."""

    def __init__(self, kfac: Kfac | None = None, **settings: Any) -> None:
        super().__init__("Kfac", jit_compile=False)
        self.kfac, self._arguments = kfac, lambda: dict(settings)  # hidden from Keras's tracking
        rate = settings["learning_rate"]
        if callable(rate) and not isinstance(rate, _schedules.LearningRateSchedule):
            raise refuse("Kfac.learning_rate", rate, "a number or a Keras schedule, for model.fit")
        if not rate:
            raise refuse("Kfac.learning_rate", rate, "a number above 0, for model.fit")
        self._learning_rate = self._build_learning_rate(rate)

    def attach(self, model: tf_keras.Model) -> None:
        """A loaded model brings only the settings, and gets a new `Kfac` to restore into."""
        if self.kfac is None:
            self.kfac = Kfac(model, **self._arguments())
        if set(map(id, self.kfac._plan.variables)) != set(map(id, model.trainable_variables)):
            raise ConfigError(
                f"This Kfac was built for other variables than those that {model.name} now trains. "
                "Freeze or thaw layers first, and then compile with a new Kfac(model)."
            )
        if model.jit_compile or tf.distribute.has_strategy():
            raise ConfigError(
                "Under model.fit, Kfac runs on one device and without jit_compile. Compile it so, "
                "or write a loop with Kfac.factor_sums and apply_gradients."
            )
        if not getattr(self, "_built", False):
            self._variables.extend(self.kfac.state_variables().values())
            self._built = True

    def build(self, var_list: Any) -> None:
        """`attach` has made every variable."""

    def get_config(self) -> dict[str, Any]:
        rate = self._serialize_hyperparameter(self._learning_rate)
        return self._arguments() | {"learning_rate": rate}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "CompiledKfac":
        rate = config["learning_rate"]
        rate = _schedules.deserialize(rate, custom_objects) if isinstance(rate, dict) else rate
        return cls(**config | {"learning_rate": rate})

    def apply_gradients(self, *_: Any, **__: Any) -> None:
        raise ConfigError(
            "Gradients alone are not enough for Kfac. In your own train_step, call "
            "self.optimizer.kfac.minimize, or leave the step to super().train_step."
        )

    @tf.autograph.experimental.do_not_convert
    def train_step(self, model: tf_keras.Model, data: Any) -> dict[str, tf.Tensor]:
        kfac = self.kfac
        assert kfac is not None
        x, y, sample_weight = tf_keras.utils.unpack_x_y_sample_weight(data)
        outputs, heads, before = None, dict[int, Likelihood](), list[tf.Tensor]()

        def losses() -> tuple[tf.Tensor, tf.Tensor]:
            nonlocal outputs
            outputs = model(x, training=True)
            loss = model.compute_loss(x, y, outputs, sample_weight)
            heads.update(_likelihoods(model, y, outputs, sample_weight))
            if all(head.deviation is not None for head in heads.values()):
                # As the Gaussian's own loss is. Then no setting depends on the labels' units.
                loss = tf.math.divide_no_nan(loss, 2.0 * tf.stop_gradient(tf.abs(loss)))
            # The KL is measured without dropout, and after any batch statistics have moved.
            before.extend(tf.nest.flatten(model(x, training=False)))
            flat = tf.nest.flatten(outputs)
            return loss, tf.add_n([head.sampled(flat[i]) for i, head in heads.items()])

        def kl() -> tf.Tensor:
            now = tf.nest.flatten(model(x, training=False))
            return tf.add_n([head.kl(before[i], now[i]) for i, head in heads.items()])

        if not callable(rate := self._arguments()["learning_rate"]):
            kfac.learning_rate_scale.assign(tf.cast(self.learning_rate, tf.float32) / rate)
        stats = kfac.minimize(losses)
        stats = kfac.resize_step(stats, kl())
        with tf.GradientTape() as tape:
            divergence = kl()
        variables = model.trainable_variables
        gradients = tape.gradient(divergence, variables, unconnected_gradients="zero")
        kfac.correct_step(stats, zip(gradients, variables, strict=True))
        kfac.resize_step(stats, kl())
        self.iterations.assign_add(1)
        if callable(rate):  # what callbacks read
            self.learning_rate.assign(stats["learning_rate"])
        return model.compute_metrics(x, y, outputs, sample_weight)


def _likelihoods(model: tf_keras.Model, y: Any, outputs: Any, weight: Any) -> dict[int, Likelihood]:
    """By the position of each output that has a loss."""
    compiled, flat = model.compiled_loss, tf.nest.flatten(outputs)
    if not compiled.built or not any(compiled._losses):
        raise ConfigError("Kfac takes its likelihood from the loss. Give one to model.compile.")

    def per_output(given: Any) -> list[Any]:
        return tf.nest.flatten(compiled._conform_to_outputs(outputs, given)) + [None] * len(flat)

    labels, weights = per_output(y), per_output(weight)
    parts = zip(compiled._losses, compiled._loss_weights, labels, flat, weights, strict=False)
    return {i: likelihood_of(*own) for i, own in enumerate(parts) if own[0] and own[2] is not None}


_stock_compile, _stock_train_step = tf_keras.Model.compile, tf_keras.Model.train_step


@functools.wraps(_stock_compile)
def _compile(self: tf_keras.Model, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
    if isinstance(optimizer, Kfac):
        optimizer = CompiledKfac(optimizer, **vars(optimizer._settings))
    _stock_compile(self, optimizer, *args, **kwargs)
    if isinstance(optimizer, CompiledKfac):
        if self.optimizer is not optimizer:  # Keras has wrapped it, to scale the loss
            raise ConfigError("Kfac cannot train in mixed_float16. Use mixed_bfloat16 or float32.")
        optimizer.attach(self)


@functools.wraps(_stock_train_step)
def _train_step(self: tf_keras.Model, data: Any) -> dict[str, tf.Tensor]:
    if isinstance(self.optimizer, CompiledKfac):
        return self.optimizer.train_step(self, data)
    return _stock_train_step(self, data)


tf_keras.Model.compile, tf_keras.Model.train_step = _compile, _train_step
