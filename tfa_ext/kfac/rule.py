"""What the two scalings share: the running factors, the learning rate, and counting failures."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfa_ext.compute.executor import Metrics
from tfa_ext.errors import TrainingError
from tfa_ext.kfac.blocks import State
from tfa_ext.kfac.plan import Plan

_MAX_FAILURES_IN_A_ROW = 10

Gradients = Sequence[Sequence[tf.Tensor]]  # for each block, of each of its variables


class Rule(abc.ABC):
    """Turns gradients into steps. `state` has its variables under the names that blocks know."""

    stat_names: tuple[str, ...]

    def __init__(self, plan: Plan, state: State, tuning: Any) -> None:
        self.plan, self.state, self.tuning = plan, state, tuning

    @abc.abstractmethod
    def refresh(self) -> None:
        """Runs the decompositions that are due."""

    @abc.abstractmethod
    def apply(self, flat: Sequence[tf.Tensor]) -> Metrics:
        """Steps, given the gradient of each of the plan's variables."""

    @abc.abstractmethod
    def stats_of_no_step(self) -> Metrics:
        """Like those of `apply`, for a step of length zero. Writes nothing."""

    def rate(self) -> tf.Tensor:
        given = self.tuning.learning_rate
        rate = given(tf.convert_to_tensor(self.state["step"])) if callable(given) else given
        return tf.cast(rate, tf.float32) * self.state["learning_rate_scale"]

    def update_factors(self, sums: Mapping[str, tf.Tensor]) -> None:
        state, count = self.state, sums["count"]
        totals = dict(sums)
        for diagonal in self.plan.diagonal_blocks:
            if diagonal.fallback_reason:
                totals[diagonal.factor_name] = tf.square(sums[diagonal.factor_name])
        checksums = [
            tf.add_n([0.0, *(tf.reduce_sum(totals[name]) for name in block.factor_shapes)])
            for block in self.plan.blocks
        ]
        is_finite = tf.math.is_finite(tf.stack(checksums))

        def blend() -> None:
            updates = tf.cast(state["factor_updates"].assign_add(1), tf.float32)
            rate = tf.maximum(1.0 / updates, 1.0 - self.tuning.factor_decay)
            keep, add = 1.0 - rate, rate / count
            for name in self.plan.factor_shapes:
                state[name].assign(keep * state[name] + add * totals[name])
            state["factor_streak"].assign(0)

        def skip() -> None:
            failed = tf.cast(count != 0, tf.int64)
            state["skipped_factor_updates"].assign_add(failed)
            state["factor_streak"].assign_add(failed)
            culprit = tf.where(count != 0, _first_false(is_finite), state["factor_culprit"])
            state["factor_culprit"].assign(culprit)

        tf.cond(tf.reduce_all(is_finite) & (count > 0), blend, skip)

    def skip(self, gradients: Gradients, rate: tf.Tensor, sizes: tf.Tensor) -> None:
        """Counts a step that is not finite. `sizes` are the blocks' squared lengths."""
        self.state["skipped_steps"].assign_add(1)
        self.state["step_streak"].assign_add(1)
        totals = tf.stack([tf.add_n([tf.reduce_sum(g) for g in own]) for own in gradients])
        suspects = tf.concat([totals, [rate], sizes, [tf.reduce_sum(tf.abs(sizes))]], 0)
        self.state["step_culprit"].assign(_first_false(tf.math.is_finite(suspects)))  # see _cause

    def raise_if_failing(self) -> None:
        state = self.state
        streaks = [[state["step_streak"], state["factor_streak"]], state["decomposition_streaks"]]
        is_failing = tf.concat(streaks, 0) >= _MAX_FAILURES_IN_A_ROW
        if tf.executing_eagerly():
            if is_failing.numpy().any():
                raise TrainingError(self._cause(is_failing).numpy().decode())
        else:
            tf.cond(
                tf.reduce_any(is_failing),
                lambda: tf.debugging.Assert(False, [self._cause(is_failing)]),
                tf.no_op,
            )

    def _cause(self, is_failing: tf.Tensor) -> tf.Tensor:
        names = [block.name for block in self.plan.blocks]
        steps = [f"the gradient of {name} is not finite" for name in names]
        steps.append("the learning rate is not finite")
        steps += [f"the step of {name} overflows" for name in [*names, "the whole model"]]
        factors = [f"the Fisher factor of {name} is not finite" for name in names]
        causes = [
            tf.gather(steps, self.state["step_culprit"]),
            tf.gather(factors, self.state["factor_culprit"]),
            *(f"the Fisher factor of {x.block.name} cannot be decomposed" for x in self.plan.jobs),
        ]
        is_natural = self.tuning.scaling == "natural"
        fix = "Kfac.kl_clip or raise Kfac.damping" if is_natural else "the learning rate"
        return tf.strings.join(
            [
                f"K-FAC failed {_MAX_FAILURES_IN_A_ROW} times in a row: ",
                tf.gather(tf.stack(causes), _first_false(~is_failing)),
                ". Nothing that was not finite reached the weights. Look for NaN or huge values "
                f"in the inputs and the loss, or lower {fix}.",
            ]
        )


def descend(variable: tf.Variable, direction: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Moves by −size·direction. Returns what the variable's constraint leaves of the direction."""
    step = tf.cast(size * direction, variable.dtype)
    if getattr(variable, "constraint", None) is None:
        variable.assign_sub(step)
        return direction
    before = tf.convert_to_tensor(variable)
    after = variable.assign(variable.constraint(before - step))
    return tf.math.divide_no_nan(tf.cast(before - after, tf.float32), size)


def _first_false(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.math.cumprod(tf.cast(flags, tf.int64))) % tf.size(flags, tf.int64)
