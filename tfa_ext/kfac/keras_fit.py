"""Lets `model.compile` take a `Kfac`, and `model.fit` train with it.

Keras shows an optimiser neither the model nor its predictions, and K-FAC needs both. So a `Kfac`
hooks the one model that it is made from. Keras's classes, and all other models, stay as they are.
Saved models name this module and `CompiledKfac`.
"""

import functools
import traceback
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext import compat
from tfa_ext.errors import ConfigError, refuse
from tfa_ext.kfac.keras_step import KerasStep
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.kfac.tuning import ADAM, LEAST_NATURAL_RATE

_schedules = tf_keras.optimizers.schedules
_RATE_IS_NATURAL = (
    "The learning rate was set to one that suits the natural gradient, and this Kfac has Adam's "
    "scaling. Give it scaling='natural', or scaling='adam' if you mean that."
)


@tf_keras.saving.register_keras_serializable("tfa_ext")
class CompiledKfac(tf_keras.optimizers.Optimizer):
    """What `model.optimizer` is. Callbacks set its learning rate, and it saves `kfac`'s state."""

    def __init__(self, kfac: Kfac, model: tf_keras.Model, rate: Any) -> None:
        super().__init__("Kfac", jit_compile=False)
        if callable(rate) and not isinstance(rate, _schedules.LearningRateSchedule):
            raise refuse("Kfac.learning_rate", rate, "a number or a Keras schedule, for model.fit")
        if not kfac.settings["learning_rate"]:
            raise refuse("Kfac.learning_rate", rate, "a number above 0, for model.fit")
        self.kfac, self._step = kfac, KerasStep(kfac, model)
        self._learning_rate = self._build_learning_rate(rate)
        last_rate = tf.Variable(tf.cast(self.learning_rate, tf.float32), trainable=False)
        self._unsaved = types.SimpleNamespace(last_rate=last_rate)
        self._variables.extend(kfac.state_variables().values())
        self._built = True

    def build(self, var_list: Any) -> None:
        """The `Kfac` has made every variable."""

    def get_config(self) -> dict[str, Any]:
        rate = self._serialize_hyperparameter(self._learning_rate)
        return self.kfac.settings | {"learning_rate": rate}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "CompiledKfac":
        model, rate = _model_being_loaded(), config["learning_rate"]
        rate = _schedules.deserialize(rate, custom_objects) if isinstance(rate, dict) else rate
        # A callback may have lowered the rate to zero, of which no later rate is a multiple.
        settings: dict[str, Any] = config | {"learning_rate": rate or 1.0}
        return cls(Kfac(model, **settings), model, rate)

    def minimize(self, *_: Any, **__: Any) -> None:
        self.apply_gradients()

    def apply_gradients(self, *_: Any, **__: Any) -> None:
        raise ConfigError(
            "Gradients alone are not enough for Kfac. Compile with a Kfac that is made from this "
            "model. In your own train_step, call self.optimizer.train_step(data) in the place of "
            "super().train_step(data), or call self.optimizer.kfac.minimize."
        )

    @compat.not_rewritten
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        """What `Model.train_step` does, with K-FAC."""
        metrics = self._step(data)
        self.iterations.assign_add(1)
        return metrics

    @compat.not_rewritten
    def follow_learning_rate(self) -> None:
        """Before a step, brings `kfac` and the rate that callbacks read and set into line."""
        kfac, given = self.kfac, self.kfac.settings["learning_rate"]
        if callable(given):
            step = tf.convert_to_tensor(kfac.state_variables()["step"])
            last = tf.cast(given(tf.maximum(step - 1, 0)), tf.float32)
            rate = tf.cast(self.learning_rate.assign(given(step)), tf.float32)
        else:
            last, rate = (
                self._unsaved.last_rate.read_value(),
                tf.cast(self.learning_rate, tf.float32),
            )
            self._unsaved.last_rate.assign(rate)
            kfac.learning_rate_scale.assign(rate / given)
        if kfac.scaling == "adam" and not kfac.names_its_scaling:
            tf.debugging.assert_less(rate, LEAST_NATURAL_RATE, _RATE_IS_NATURAL)
        kfac.shorten_momentum(last / rate)  # a higher rate makes the same momentum go further


def hook_model(model: tf_keras.Model) -> None:
    """Makes this model's `compile` and `fit` accept a `Kfac`. Other optimisers pass through.

    In `model.compile(Kfac(model))`, Python has looked `compile` up before the `Kfac` is made. So
    the hook is on the method that `compile` hands its optimiser to.
    """
    if "_get_optimizer" not in vars(model):
        vars(model).update(
            _get_optimizer=functools.partial(_get_optimizer, model, model._get_optimizer),
            train_step=functools.partial(_train_step, model, model.train_step),
        )


def _get_optimizer(model: tf_keras.Model, original: Callable[[Any], Any], optimizer: Any) -> Any:
    if isinstance(optimizer, Kfac):
        optimizer.settle(ADAM)
        optimizer = CompiledKfac(optimizer, model, optimizer.settings["learning_rate"])
    if not isinstance(optimizer, CompiledKfac):
        return original(optimizer)
    arguments = model._compile_config.config  # those of `compile`, which a `.keras` file stores
    _check(optimizer.kfac, model, arguments["jit_compile"])
    arguments["optimizer"] = optimizer
    return optimizer


def _train_step(model: tf_keras.Model, original: Callable[[Any], Any], data: Any) -> Any:
    if not isinstance(model.optimizer, CompiledKfac):
        return original(data)
    model.optimizer.follow_learning_rate()
    is_stock = getattr(original, "__func__", None) is tf_keras.Model.train_step
    return model.optimizer.train_step(data) if is_stock else original(data)


def _check(kfac: Kfac, model: tf_keras.Model, jit_compile: bool | None) -> None:
    if set(map(id, kfac.trained_variables)) != set(map(id, model.trainable_variables)):
        raise ConfigError(
            f"This Kfac was built for other variables than those that {model.name} now trains. "
            "Freeze or thaw layers first, and then compile with a new Kfac(model)."
        )
    if jit_compile or tf.distribute.has_strategy():
        raise ConfigError(
            "Under model.fit, Kfac runs on one device and without jit_compile. Compile it so, "
            "or write a loop with Kfac.factor_sums and apply_gradients."
        )
    if model.dtype_policy.name == "mixed_float16":
        raise ConfigError("Kfac cannot train in mixed_float16. Use mixed_bfloat16 or float32.")


def _model_being_loaded() -> tf_keras.Model:
    """Keras rebuilds an optimiser from its settings alone. Only its own frames hold the model."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "compile_from_config":  # of a `.keras` file
            return frame.f_locals["self"]
        is_keras = frame.f_globals.get("__name__", "").startswith("tf_keras.")
        if is_keras and isinstance(frame.f_locals.get("model"), tf_keras.Model):
            return frame.f_locals["model"]
    raise ConfigError(
        "A Kfac cannot be rebuilt without its model. Use load_model, or make a new Kfac(model)."
    )
