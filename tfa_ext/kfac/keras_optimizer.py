"""K-FAC's step inside Keras's base class, which clips, decays and averages as for any optimiser."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext import compat
from tfa_ext.compute.executor import Metrics
from tfa_ext.errors import ConfigError, refuse
from tfa_ext.keywords import Count, Keywords, Positive, Share, Switch, Weight
from tfa_ext.kfac import state
from tfa_ext.kfac.core import Core
from tfa_ext.kfac.keras_step import KerasStep
from tfa_ext.kfac.rule import Rule

_Schedule = tf_keras.optimizers.schedules.LearningRateSchedule


@dataclasses.dataclass(kw_only=True)
class Options(Keywords):
    """Those of every Keras optimiser. Keras itself passes over bad values in silence."""

    owner = "Kfac"
    weight_decay: Weight | None = None
    clipnorm: Positive | None = None
    clipvalue: Positive | None = None
    global_clipnorm: Positive | None = None
    use_ema: Switch = False
    ema_momentum: Share = 0.99
    ema_overwrite_frequency: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        clips = [name for name, value in vars(self).items() if "clip" in name and value]
        if len(clips) > 1:
            raise ConfigError(f"Keras clips in one way only. Set {' or '.join(clips)} to None.")


OPTIONS = tuple(vars(Options()))


class KerasOptimizer(tf_keras.optimizers.Optimizer):
    """Its `variables` are the step count, all of `kfac`'s state, and then any moving averages."""

    _fit: KerasStep | None = None
    _built = False

    def __init__(self, kfac: Core, options: Options) -> None:
        if tf.distribute.has_strategy() and options != Options():
            raise ConfigError("Kfac decays, clips and averages on one device only.")
        super().__init__("Kfac", jit_compile=False, **vars(options))
        self.kfac = kfac
        self._learning_rate = self._build_learning_rate(0.0)  # `kfac` sets it until it is compiled
        self._collect_variables()

    def __setattr__(self, name: str, value: Any) -> None:
        """Keras fixes options and schedules when it traces, so a change traces the step anew."""
        if name == "learning_rate" and isinstance(value, _Schedule):
            before = tf.cast(self.learning_rate, tf.float32)
            self.kfac.replace_learning_rate(value)
            self._replace_rate(value)
            self.kfac.shorten_momentum(before / tf.cast(self.learning_rate, tf.float32))
        elif self._built and name in OPTIONS and value != getattr(self, name):
            checked = dataclasses.replace(self.options, **{name: value})
            super().__setattr__(name, getattr(checked, name))
            if name == "use_ema":
                self._collect_variables()
        else:
            super().__setattr__(name, value)
            return
        self._trace_anew()

    @property
    def options(self) -> Options:
        return Options(**{name: getattr(self, name) for name in OPTIONS})

    @property
    def is_compiled(self) -> bool:
        return self._fit is not None

    def compile_for(self, model: tf_keras.Model, rate: Any) -> None:
        """From the first call on, Keras's learning rate drives that of `kfac`."""
        if callable(rate) and not isinstance(rate, _Schedule):
            raise refuse("Kfac.learning_rate", rate, "a number or a Keras schedule, for model.fit")
        if not self.kfac.settings["learning_rate"]:
            raise refuse("Kfac.learning_rate", rate, "a number above 0, for model.fit")
        if not self.is_compiled:
            self._replace_rate(rate)
            self._collect_variables()
        self._fit = KerasStep(self.kfac, model, self.learning_rate)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Unlike Keras's own, it may be called at any time."""
        self._built = False
        super().exclude_from_weight_decay(var_list, var_names)
        self._built = True
        self._trace_anew()

    def build(self, var_list: Any) -> None:
        """Every variable has been made."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        """K-FAC has moved all the variables together."""

    def minimize(self, *_: Any, **__: Any) -> None:
        self.apply_gradients()

    def apply_gradients(self, *_: Any, **__: Any) -> None:
        raise ConfigError(
            "Gradients alone are not enough for Kfac. Compile with a Kfac that is made from this "
            "model. In your own train_step, call self.optimizer.train_step(data) in the place of "
            "super().train_step(data), or call self.optimizer.kfac.minimize."
        )

    @compat.not_rewritten
    def train_step(self, data: Any) -> Metrics:
        """What `Model.train_step` does, with K-FAC."""
        assert self._fit is not None
        return self._fit(data)

    @compat.not_rewritten
    def follow_learning_rate(self) -> None:
        assert self._fit is not None
        self._fit.follow(self.learning_rate)

    def step_with(self, rule: Rule, gradients: list[tf.Tensor]) -> Metrics:
        """Keras's `apply_gradients` around the rule's step, which applies any constraints."""
        variables = self.kfac.trained_variables
        if self._fit is None:
            self.learning_rate.assign(tf.cast(rule.rate(), self.learning_rate.dtype))
        if self.use_ema:  # weights may have been loaded since the averages were made
            tf.cond(self.iterations == 0, self._start_averages, lambda: None)
        if self.clipnorm or self.clipvalue or self.global_clipnorm:
            divisor = self._fit.loss_divisor if self._fit else 1.0
            clipped = self._clip_gradients([gradient * divisor for gradient in gradients])
            gradients = [tf.math.divide_no_nan(gradient, divisor) for gradient in clipped]
        if self.weight_decay:  # but not in a step that the rule will skip
            is_finite = tf.math.is_finite(tf.linalg.global_norm(gradients) + rule.rate())
            tf.cond(is_finite, lambda: self._apply_weight_decay(variables), lambda: None)
        stats = rule.apply(gradients)
        self._internal_apply_gradients(list(zip(gradients, variables, strict=True)))
        return stats

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        if not self._took_block_diagonal([store[str(i)] for i in range(len(store.keys()))]):
            super().load_own_variables(store)

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not self._took_block_diagonal(weights):
            super().set_weights(weights)

    def _took_block_diagonal(self, stored: Sequence[Any]) -> bool:
        if has_taken := state.took_block_diagonal(self.kfac.state_variables(), stored[1:]):
            self.iterations.assign(stored[0])
        return has_taken

    def _replace_rate(self, rate: Any) -> None:
        self.__dict__.pop("_coalesced_children", None)
        del self._learning_rate  # or checkpoints would go on holding its variable
        self._learning_rate = self._build_learning_rate(rate)

    def _collect_variables(self) -> None:
        self.__dict__.pop("_coalesced_children", None)  # Keras's cache of what a checkpoint holds
        self._variables = [self.iterations, *self.kfac.state_variables().values()]
        self._built = False
        with tf.init_scope():
            super().build(self.kfac.trained_variables)
        self._built = True

    def _start_averages(self) -> None:
        pairs = zip(self._model_variables_moving_average, self.kfac.trained_variables, strict=True)
        for average, variable in pairs:
            average.assign(variable)

    def _trace_anew(self) -> None:
        if self._fit is not None and self._fit.model.train_function is not None:
            self._fit.model.make_train_function(force=True)
