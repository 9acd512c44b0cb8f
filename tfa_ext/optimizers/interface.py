"""What a learner hands to an optimiser, and what it gets back from `Kfac` or `FirstOrder`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfa_ext.compute.executor import Executor, Metrics
from tfa_ext.state import State


class Batch(NamedTuple):
    """Rows for the executor to cut into chunks, and the tensors that they point into."""

    rows: tf.Tensor
    data: tuple[Any, ...]


class Sampled(NamedTuple):
    """One chunk's part in the Fisher matrix. Each field is `[N]`."""

    log_likelihood: tf.Tensor  # of labels that the model itself drew
    weights: tf.Tensor | None = None  # a sample enters if this is not zero
    seeds: tf.Tensor | None = None  # int32, which choose a sample's patches


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """What to minimise. Make it once, since its graphs are kept under its identity.

    `loss`, `log_likelihood` and `kl` are each called as `f(chunk of rows, *batch.data)`.

    Attributes:
        loss: Returns sums that add across chunks: `loss`, the `weight` to divide it by, and any
            diagnostics.
        penalties: Returns the regularisers of the pass that `loss` has just made.
        is_wanted: Decides from `(sums, *batch.data)` whether the step is made. None always does.
        log_likelihood: For an optimiser that estimates curvature.
        kl: For a trust region. Returns the `weight`, and sums of how far the model is from the one
            before the step. The region bounds their total. With None, it relies on its prediction.
        target_kl: Returns the size of that region. None is the optimiser's own.
        subsample: From `*batch.data`, draws the batch for the curvature and three more, which
            correct, size and report the step. With None, the step's own batch serves for all, and
            `log_likelihood` follows `loss` on each chunk, so it may use the pass just made.
    """

    loss: Callable[..., Metrics]
    penalties: Callable[[], Sequence[tf.Tensor]] = tuple
    is_wanted: Callable[..., tf.Tensor] | None = None
    log_likelihood: Callable[..., Sampled] | None = None
    kl: Callable[..., Metrics] | None = None
    target_kl: Callable[[], tf.Tensor | float] | None = None
    subsample: Callable[..., tuple[Batch, Sequence[Batch]]] | None = None

    def penalized_loss(self, rows: tf.Tensor, *data: Any) -> tuple[tf.Tensor, Metrics]:
        """What one chunk's gradients are taken of, and its sums."""
        sums = self.loss(rows, *data)
        loss = sums["loss"]
        if penalties := self.penalties():
            loss += sums["weight"] * tf.add_n(penalties)
        return loss, sums

    def gradient_sums(
        self, variables: Sequence[tf.Variable], rows: tf.Tensor, *data: Any
    ) -> tuple[list[tf.Tensor], Metrics]:
        """One chunk's gradients and sums."""
        with tf.GradientTape() as tape:
            loss, sums = self.penalized_loss(rows, *data)
        return gradients_of(tape, loss, variables), sums


class Step(NamedTuple):
    sums: Metrics  # those of the loss, before the step
    stats: Metrics  # the optimiser's own, to be logged


class Optimizer(Protocol):
    @property
    def learning_rate_scale(self) -> tf.Variable: ...

    @property
    def suits_xla(self) -> bool:
        """Whether a whole step may be part of one XLA program."""

    @property
    def stat_names(self) -> tuple[str, ...]: ...

    @property
    def state_bytes(self) -> int: ...

    @property
    def trained_variables(self) -> list[tf.Variable]: ...

    def prepare(self, executor: Executor) -> None:
        """Call it before each run of steps, for the work that XLA must not compile."""

    def step(self, executor: Executor, objective: Objective, batch: Batch) -> Step:
        """Takes one step on the mean loss: whole, or not at all if it fails or is interrupted."""

    def raise_if_failing(self) -> None:
        """Stops the run if step after step was not finite."""

    def state_variables(self) -> State:
        """Everything needed to go on."""


def gradients_of(
    tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence[tf.Variable]
) -> list[tf.Tensor]:
    """Dense, and zero where the loss does not depend on a variable, so that they can be added."""
    gradients = tape.gradient(loss, list(variables), unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def mean_gradients(sums: Sequence[tf.Tensor], weight: tf.Tensor) -> list[tf.Tensor]:
    scale = tf.math.reciprocal_no_nan(weight)
    return [gradient * scale for gradient in sums]
