"""Keras optimisers, behind the interface that they share with `Kfac`."""

import functools
from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf
import tf_keras

from tfa_ext import errors
from tfa_ext.compute.executor import Executor, Metrics
from tfa_ext.optimizers.as_given import AsGiven
from tfa_ext.optimizers.interface import Batch, Objective, Step, mean_gradients
from tfa_ext.state import nest_state, numbered, size_in_bytes

_MAX_SKIPS_IN_A_ROW = 10


@gin.configurable("Adam", module="tfa_ext")
def adam(
    learning_rate: float = 3e-4, epsilon: float = 1e-5, max_gradient_norm: float | None = 0.5
) -> tf_keras.optimizers.Optimizer:
    """Adam, PPO's default. `max_gradient_norm` clips the global norm; None does not clip."""
    return tf_keras.optimizers.Adam(**_options("Adam", learning_rate, epsilon, max_gradient_norm))


@gin.configurable("RMSprop", module="tfa_ext")
def rmsprop(
    learning_rate: float = 7e-4, epsilon: float = 1e-10, max_gradient_norm: float | None = 0.5
) -> tf_keras.optimizers.Optimizer:
    """RMSprop with decay 0.99, for A2C. Keras adds `epsilon` under the square root."""
    options = _options("RMSprop", learning_rate, epsilon, max_gradient_norm)
    return tf_keras.optimizers.RMSprop(rho=0.99, **options)


@gin.configurable("MomentumSgd", module="tfa_ext")
def momentum_sgd(
    learning_rate: float = 0.2,
    weight_decay: float = 1e-4,
    max_gradient_norm: float | None = 5.0,
    warm_up_updates: int = 1000,
) -> tf_keras.optimizers.Optimizer:
    """SGD with momentum 0.9, as in EfficientZero's paper. Its rate first rises from zero."""
    options = _options("MomentumSgd", learning_rate, 1.0, max_gradient_norm)
    rise = errors.check_int("MomentumSgd.warm_up_updates", warm_up_updates)
    rate = options["learning_rate"]
    return tf_keras.optimizers.SGD(
        tf_keras.optimizers.schedules.PolynomialDecay(rate / rise, rise, rate),
        momentum=0.9,
        # Keras decays the weights outside the momentum, which would multiply an L2 term by ten.
        weight_decay=10 * errors.check_float("MomentumSgd.weight_decay", weight_decay),
        global_clipnorm=options["global_clipnorm"],
    )


def _options(name: str, rate: float, epsilon: float, norm: float | None) -> dict[str, Any]:
    def positive(setting: str, value: object) -> float:
        return errors.check_float(f"{name}.{setting}", value, low_open=True)

    return {
        "learning_rate": positive("learning_rate", rate),
        "epsilon": positive("epsilon", epsilon),
        "global_clipnorm": None if norm is None else positive("max_gradient_norm", norm),
    }


class FirstOrder(tf.Module):
    """A Keras optimiser, or Adam for None. It skips and counts the steps that are not finite."""

    stat_names = ("gradient_norm", "skipped_steps")

    def __init__(self, optimizer: Any, variables: Sequence[tf.Variable], setting: str) -> None:
        super().__init__(name="first_order")
        optimizer = adam() if optimizer is None else optimizer
        self._trained = list(variables).copy  # hidden from tracking, since they are not its own
        if not isinstance(optimizer, tf_keras.optimizers.Optimizer | AsGiven):
            wanted = "an optimiser from tf_keras.optimizers, such as @tfa_ext.Adam() in gin"
            raise errors.refuse(setting, optimizer, wanted)
        self._optimizer, self._setting = optimizer, setting
        self._strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        optimizer.build(list(variables))
        rate = {} if isinstance(optimizer, AsGiven) else optimizer.get_config()["learning_rate"]
        self._base_rate = None if isinstance(rate, dict) else float(rate)  # a dict is a schedule
        # XLA fuses a step's passes over the weights. A user's own code may not compile with it.
        is_stock = type(optimizer).__module__.startswith("tf_keras.")
        self.suits_xla = is_stock and self._base_rate is not None and self._strategy is None
        self.learning_rate_scale = tf.Variable(1.0, trainable=False, name="learning_rate_scale")
        self._skipped = tf.Variable(0.0, trainable=False, name="skipped")
        self._skipped_in_a_row = tf.Variable(0.0, trainable=False, name="skipped_in_a_row")

    @property
    def trained_variables(self) -> list[tf.Variable]:
        return self._trained()

    def prepare(self, executor: Executor) -> None:
        """There is nothing that XLA cannot compile."""

    def step(self, executor: Executor, objective: Objective, batch: Batch) -> Step:
        gradients, sums = executor.sum(self._gradient_sums, batch.rows, objective, batch.data)
        is_wanted = objective.is_wanted and executor.call(objective.is_wanted, sums, *batch.data)
        arguments = (gradients, sums["weight"], is_wanted)
        return Step(sums, executor.call(self._apply, *arguments, use_xla=self.suits_xla))

    def _gradient_sums(
        self, rows: tf.Tensor, objective: Objective, data: tuple[Any, ...]
    ) -> tuple[list[tf.Tensor], Metrics]:
        return objective.gradient_sums(self.trained_variables, rows, *data)

    def _apply(
        self, gradient_sums: list[tf.Tensor], weight: tf.Tensor, is_wanted: tf.Tensor | None
    ) -> Metrics:
        gradients = mean_gradients(gradient_sums, weight)
        pairs = list(zip(gradients, self.trained_variables, strict=True))
        norm = tf.linalg.global_norm(gradients)

        def step() -> None:
            if self._base_rate is not None:
                self._optimizer.learning_rate.assign(self._base_rate * self.learning_rate_scale)
            apply = functools.partial(
                self._optimizer.apply_gradients, pairs, skip_gradients_aggregation=True
            )
            if self._strategy is None:
                apply()
            else:
                self._strategy.run(lambda: apply())
            self._skipped_in_a_row.assign(0.0)

        def skip() -> None:
            self._skipped.assign_add(1.0)
            self._skipped_in_a_row.assign_add(1.0)

        def attempt() -> None:
            tf.cond(tf.math.is_finite(norm), step, skip)

        if is_wanted is None:
            attempt()
        else:
            tf.cond(is_wanted, attempt, lambda: None)
        return {"gradient_norm": norm, "skipped_steps": tf.identity(self._skipped)}

    def raise_if_failing(self) -> None:
        count = int(self._skipped_in_a_row.numpy())
        if count >= _MAX_SKIPS_IN_A_ROW:
            raise errors.TrainingError(
                f"The gradient for {self._setting} was not finite {count} times in a row; those "
                "steps were skipped. Lower the learning rate, or set the agent's "
                "reward_transform = 'scale'."
            )

    @property
    def state_bytes(self) -> int:
        return size_in_bytes(self._optimizer.variables)

    def state_variables(self) -> dict[str, tf.Variable]:
        return nest_state(
            slots=numbered(self._optimizer.variables),
            skipped=self._skipped,
            skipped_in_a_row=self._skipped_in_a_row,
        )
