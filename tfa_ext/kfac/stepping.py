"""One whole K-FAC step on an `Objective`, in an executor's chunks."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfa_ext.compute.executor import Executor, Metrics, means
from tfa_ext.compute.placement import Placement
from tfa_ext.kfac.adam import AdamRule
from tfa_ext.kfac.fisher import record
from tfa_ext.kfac.natural import NaturalRule
from tfa_ext.optimizers.interface import Batch, Objective, Step, gradients_of, mean_gradients
from tfa_ext.supervision import phases

Gradients = list[tf.Tensor]


class WholeBatch(Executor):
    """The caller decides what is compiled, and batch statistics need the batch in one piece."""

    def __init__(self) -> None:
        super().__init__(Placement(1))

    def call(self, piece: Callable[..., Any], *args: Any, use_xla: bool = False) -> Any:
        return piece(*args)

    def sum(self, piece: Callable[..., Any], rows: tf.Tensor, *args: Any) -> Any:
        return piece(rows, *args)


@dataclasses.dataclass(eq=False)
class AdamStepper:
    """Its methods are the pieces that the executor compiles, so one serves for every step."""

    _rule: AdamRule
    _descend: Callable[[Gradients], Metrics]  # the rule's `apply`, and whatever surrounds it
    _executor: Executor
    _objective: Objective
    _suits_xla: bool

    def step(self, batch: Batch) -> Step:
        executor, objective = self._executor, self._objective
        gradients, factors, sums = executor.sum(self._sums, batch.rows, *batch.data)
        is_wanted = objective.is_wanted and executor.call(objective.is_wanted, sums, *batch.data)
        arguments = (gradients, factors, sums["weight"], is_wanted)
        return Step(sums, executor.call(self._apply, *arguments, use_xla=self._suits_xla))

    def _sums(self, rows: tf.Tensor, *data: Any) -> tuple[Gradients, Metrics, Metrics]:
        with record(self._rule.plan, self._rule.state["step"]) as recording:
            loss, sums = self._objective.penalized_loss(rows, *data)
        return *recording.gradients_and_factors(loss, self._rule.wants_factors(), rows), sums

    def _apply(
        self, gradients: Gradients, factors: Metrics, weight: tf.Tensor, is_wanted: tf.Tensor | None
    ) -> Metrics:
        def move() -> Metrics:
            self._rule.update_factors(factors)
            return self._descend(mean_gradients(gradients, weight))

        return (
            move() if is_wanted is None else tf.cond(is_wanted, move, self._rule.stats_of_no_step)
        )


@dataclasses.dataclass(eq=False)
class NaturalStepper:
    """Like `AdamStepper`, and it fits each step to the KL that the objective measures."""

    _rule: NaturalRule
    _descend: Callable[[Gradients], Metrics]
    _executor: Executor
    _objective: Objective

    def __post_init__(self) -> None:
        self._variables = self._rule.plan.variables
        self._written = [*self._variables, *self._rule.state.values()]

    def step(self, batch: Batch) -> Step:
        executor, objective = self._executor, self._objective
        if objective.subsample is None:
            gradients, factors, sums = executor.sum(self._joint_sums, batch.rows, *batch.data)
            for_kl: Sequence[Batch] = [batch] * 3
        else:
            gradients, sums = executor.fused(self._gradients, batch.rows, batch.data)
            for_factors, for_kl = executor.call(objective.subsample, *batch.data)
            factors = executor.sum(self._factor_sums, for_factors.rows, *for_factors.data)

        move = functools.partial(self._move, factors, gradients, sums["weight"])
        with self._undone_on_failure():
            if objective.is_wanted is None:
                stats = move()
            else:
                is_wanted = executor.call(objective.is_wanted, sums, *batch.data)
                stats = tf.cond(is_wanted, move, self._rule.stats_of_no_step)
            if objective.kl is not None:
                stats = executor.fused(self._fit, batch.rows, for_kl, stats)
        return Step(sums, stats)

    def _move(self, factors: Metrics, gradients: Gradients, weight: tf.Tensor) -> Metrics:
        executor = self._executor
        executor.call(self._rule.update_factors, factors)
        with phases.phase("invert"):
            executor.call(self._rule.refresh)
        return executor.call(self._apply, gradients, weight)

    def _fit(self, rows: tf.Tensor, batches: Sequence[Batch], stats: Metrics) -> Metrics:
        """One batch corrects the step, another sizes it, and the third is only reported.

        The step's own `rows` only tell `fused` how large the work is.
        """
        executor, (first, second, third) = self._executor, batches

        def measure(batch: Batch) -> Metrics:
            return executor.sum(self._kl_sums, batch.rows, *batch.data)

        # The correction takes the KL for a quadratic, which it is not far beyond the target.
        stats = executor.call(self._resize, stats, measure(first))
        gradients, sums = executor.sum(self._kl_gradient_sums, first.rows, *first.data)
        executor.call(self._correct, stats, gradients, sums["weight"])
        stats = executor.call(self._resize, stats, measure(second))
        return stats | executor.call(means, measure(third))

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """A step that has not been fitted may lie far outside its region, so none may remain."""
        if not tf.executing_eagerly():  # no stop reaches into a running graph
            yield
            return
        before = self._executor.call(self._read)  # shares memory until a variable is written
        try:
            yield
        except BaseException:
            for variable, value in zip(self._written, before, strict=True):
                variable.assign(value)
            raise

    def _read(self) -> list[tf.Tensor]:
        return [variable.read_value() for variable in self._written]

    # Passes over one chunk.

    def _joint_sums(self, rows: tf.Tensor, *data: Any) -> tuple[Gradients, Metrics, Metrics]:
        """Under one recording, so that the likelihood can use the pass that the loss has made."""
        assert self._objective.log_likelihood is not None
        with record(self._rule.plan, self._rule.state["step"]) as recording:
            loss, sums = self._objective.penalized_loss(rows, *data)
            sampled = self._objective.log_likelihood(rows, *data)
        return recording.gradients(loss), recording.factor_sums(*sampled), sums

    def _gradients(self, rows: tf.Tensor, data: tuple[Any, ...]) -> tuple[Gradients, Metrics]:
        return self._executor.sum(self._gradient_sums, rows, *data)

    def _gradient_sums(self, rows: tf.Tensor, *data: Any) -> tuple[Gradients, Metrics]:
        return self._objective.gradient_sums(self._variables, rows, *data)

    def _factor_sums(self, rows: tf.Tensor, *data: Any) -> Metrics:
        assert self._objective.log_likelihood is not None
        with record(self._rule.plan, self._rule.state["step"]) as recording:
            sampled = self._objective.log_likelihood(rows, *data)
        return recording.factor_sums(*sampled)

    def _kl_sums(self, rows: tf.Tensor, *data: Any) -> Metrics:
        assert self._objective.kl is not None
        return self._objective.kl(rows, *data)

    def _kl_gradient_sums(self, rows: tf.Tensor, *data: Any) -> tuple[Gradients, Metrics]:
        with tf.GradientTape() as tape:
            sums = self._kl_sums(rows, *data)
            total = _total(sums)
        return gradients_of(tape, total, self._variables), sums

    # What is done with their sums.

    def _apply(self, gradients: Gradients, weight: tf.Tensor) -> Metrics:
        return self._descend(mean_gradients(gradients, weight))

    def _correct(self, stats: Metrics, gradients: Gradients, weight: tf.Tensor) -> None:
        self._rule.correct(stats, mean_gradients(gradients, weight))

    def _resize(self, stats: Metrics, sums: Metrics) -> Metrics:
        given = self._objective.target_kl
        target = given() if given else self._rule.target_kl
        kl = _total(sums) / sums["weight"]
        return self._rule.resize(stats, tf.where(sums["weight"] > 0, kl, target), target)


def _total(sums: Metrics) -> tf.Tensor:
    return functools.reduce(operator.add, [sums[name] for name in sorted(sums.keys() - {"weight"})])
