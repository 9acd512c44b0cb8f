"""The K-FAC optimiser, as users make it and as Keras stores it."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gin
import tensorflow as tf
import tf_keras

from tfa_ext.compute.executor import Metrics
from tfa_ext.configuration import successors
from tfa_ext.errors import ConfigError, check_int
from tfa_ext.kfac.core import Core
from tfa_ext.kfac.keras_hooks import hook_model
from tfa_ext.kfac.keras_optimizer import OPTIONS, KerasOptimizer, Options
from tfa_ext.kfac.plan import make_plan
from tfa_ext.kfac.tuning import ADAM, Tuning

_IN_GIN = [*Tuning().keywords, "max_factor_width", "input_spec"]
_OF_KERAS = (*OPTIONS, "exclude_from_weight_decay", "finalize_variable_values", "iterations")


@gin.configurable(allowlist=_IN_GIN)
class Kfac(Core):
    """Steps with Kronecker-factored curvature: natural ones in a trust region, or Adam's.

    It is an optimiser for the `compile` of the Keras model that it was made from, for an agent, or
    for a loop around `minimize`. docs/kfac.md says what None stands for in each of these uses.

    Args:
      model: A built Keras 2 model or layer, a TF-Agents network, or a list of these and of
        variables. The variables that are trainable now are the ones trained.
      scaling: "natural" divides by the factors' eigenvalues, and "adam" by the gradient's running
        size along their eigenvectors.
      learning_rate: A number, or a schedule or function of the update count.
      damping: Added to every eigenvalue of the Fisher matrix.
      kl_clip: Twice the largest KL divergence that a step is predicted to cause.
      momentum: Decay of the running average of steps, or of gradients under "adam".
      factor_decay: Decay of the running average of factors.
      inverse_period: Updates between two decompositions of a factor.
      max_factor_width: A layer's inputs or outputs get a cheaper structure if they are wider.
      input_spec: `tf.TensorSpec`s of one sample, for a model that has not recorded its input.
      variables: Those of the model's that are trained, if not all.
      **options: Weight decay, clipping and the moving average, as any Keras optimiser takes them.
    """

    def __init__(
        self,
        model: Any,
        *,
        scaling: Any = None,
        learning_rate: float | Callable[[tf.Tensor], Any] | None = None,
        damping: float | None = None,
        kl_clip: float | None = None,
        momentum: float | None = None,
        factor_decay: float | None = None,
        inverse_period: int | None = None,
        max_factor_width: int = 1024,
        input_spec: Any = None,
        variables: Sequence[tf.Variable] | None = None,
        **options: Any,
    ) -> None:
        for name in options.keys() - OPTIONS:
            fix = successors.advice("Kfac", name) or "docs/kfac.md lists its settings."
            raise ConfigError(f"Kfac takes no {name}. {fix}")
        given = Tuning(
            scaling=scaling,
            learning_rate=learning_rate,
            damping=damping,
            kl_clip=kl_clip,
            momentum=momentum,
            factor_decay=factor_decay,
            inverse_period=inverse_period,
        )
        width = check_int("Kfac.max_factor_width", max_factor_width)
        super().__init__(make_plan(model, input_spec, width, variables), given)
        self._keras = CompiledKfac(self, Options(**options)) if options else None
        for member in tf.nest.flatten(model):
            if isinstance(member, tf_keras.Model):
                hook_model(member, _for_compile)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_KERAS:
            raise AttributeError(f"Kfac has no attribute {name!r}.")
        return getattr(self.as_keras(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_KERAS or (name == "learning_rate" and self._is_compiled):
            setattr(self.as_keras(), name, value)
        else:
            super().__setattr__(name, value)

    @property
    def learning_rate(self) -> tf.Tensor:
        """That of the next step."""
        return self.as_keras().learning_rate if self._is_compiled else self._rule.rate()

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        now = self._rule.tuning.learning_rate
        if self._is_settled and now and not (callable(now) or callable(rate)):
            self.learning_rate_scale.assign(rate / now)  # which a traced function follows too
        else:
            self.replace_learning_rate(rate)

    @property
    def has_keras_options(self) -> bool:
        return self._keras is not None and self._keras.options != Options()

    def as_keras(self) -> "CompiledKfac":
        """Made on first need, so that agents and their checkpoints carry none of its variables."""
        if self._keras is None:
            self._keras = CompiledKfac(self, Options())
        return self._keras

    @property
    def _is_compiled(self) -> bool:
        return self._keras is not None and self._keras.is_compiled

    def _apply(self, gradients: list[tf.Tensor]) -> Metrics:
        if self._keras is None:
            return self._rule.apply(gradients)
        return self._keras.step_with(self._rule, gradients)


@tf_keras.saving.register_keras_serializable("tfa_ext")
class CompiledKfac(KerasOptimizer):
    """What `model.optimizer` is. Saved models name this class."""

    def get_config(self) -> dict[str, Any]:
        variables = enumerate(self.kfac.trained_variables)
        own = {
            "learning_rate": self._serialize_hyperparameter(self._learning_rate),
            "not_decayed": [i for i, variable in variables if not self._use_weight_decay(variable)],
        }
        return self.kfac.settings | dataclasses.asdict(self.options) | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "CompiledKfac":
        model, rate = _model_being_loaded(), config["learning_rate"]
        if isinstance(rate, dict):
            rate = tf_keras.optimizers.schedules.deserialize(rate, custom_objects)
        # Earlier releases stored more settings.
        kept = {name: x for name, x in config.items() if name in (*_IN_GIN, *OPTIONS)}
        # A callback may have lowered the rate to zero, of which no later rate is a multiple.
        kept["learning_rate"] = rate or 1.0
        kfac = Kfac(model, **kept)
        kfac.settle(ADAM)
        optimizer = kfac.as_keras()
        optimizer.compile_for(model, rate)
        kept_whole = [kfac.trained_variables[i] for i in config.get("not_decayed", ())]
        optimizer.exclude_from_weight_decay(kept_whole)
        return optimizer


def _for_compile(optimizer: Any) -> Any:
    if not isinstance(optimizer, Kfac):
        return optimizer
    optimizer.settle(ADAM)
    return optimizer.as_keras()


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
