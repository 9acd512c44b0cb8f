"""Lets `model.compile` take a `Kfac`, and `model.fit` train with it.

Keras shows an optimiser neither the model nor its predictions, and K-FAC needs both. So a `Kfac`
hooks the one model that it is made from. Keras's classes, and all other models, stay as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext.errors import ConfigError
from tfa_ext.kfac.keras_optimizer import KerasOptimizer

_Method = Callable[[Any], Any]


def hook_model(model: tf_keras.Model, convert: _Method) -> None:
    """`convert` turns a `Kfac` into its `KerasOptimizer`. Other optimisers pass through.

    In `model.compile(Kfac(model))`, Python has looked `compile` up before the `Kfac` is made. So
    the hook is on the method that `compile` hands its optimiser to.
    """
    if "_get_optimizer" not in vars(model):
        vars(model).update(
            _get_optimizer=functools.partial(_get_optimizer, model, model._get_optimizer, convert),
            train_step=functools.partial(_train_step, model, model.train_step),
        )


def _get_optimizer(model: tf_keras.Model, original: _Method, convert: _Method, given: Any) -> Any:
    optimizer = convert(given)
    if not isinstance(optimizer, KerasOptimizer):
        return original(optimizer)
    arguments = model._compile_config.config  # those of `compile`, which a `.keras` file stores
    if set(map(id, optimizer.kfac.trained_variables)) != set(map(id, model.trainable_variables)):
        raise ConfigError(
            f"This Kfac was built for other variables than those that {model.name} now trains. "
            "Freeze or thaw layers first, and then compile with a new Kfac(model)."
        )
    if arguments["jit_compile"] or tf.distribute.has_strategy():
        raise ConfigError(
            "Under model.fit, Kfac runs on one device and without jit_compile. Compile it so, "
            "or write a loop with Kfac.factor_sums and apply_gradients."
        )
    if model.dtype_policy.name == "mixed_float16":
        raise ConfigError("Kfac cannot train in mixed_float16. Use mixed_bfloat16 or float32.")
    optimizer.compile_for(model, optimizer.kfac.settings["learning_rate"])
    arguments["optimizer"] = optimizer
    return optimizer


def _train_step(model: tf_keras.Model, original: _Method, data: Any) -> Any:
    if not isinstance(model.optimizer, KerasOptimizer):
        return original(data)
    model.optimizer.follow_learning_rate()
    is_stock = getattr(original, "__func__", None) is tf_keras.Model.train_step
    return model.optimizer.train_step(data) if is_stock else original(data)
