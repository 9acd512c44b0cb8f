"""Steps on shuffled minibatches, for some epochs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.compute.executor import Executor, Metrics, add, means, repeat
from tfa_ext.optimizers.interface import Batch, Objective, Optimizer, Step


class _Tally(NamedTuple):
    sums: Metrics
    stats: Metrics  # of the last step
    steps: tf.Tensor
    has_stopped: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Epochs:
    """The first step that the objective does not want ends them.

    The objective's functions get `(rows, experience, *data, steps so far)`.
    """

    executor: Executor
    optimizer: Optimizer
    objective: Objective
    terms: Sequence[str]  # of its loss, beside the weight
    shuffle: Callable[[tf.Tensor, int], tf.Tensor]  # step types and a count to `[count, n, ...]`

    def prepare(self) -> None:
        """Call it before `run`, outside any XLA program."""
        self.optimizer.prepare(self.executor)

    def run(self, num_epochs: int, count: int, experience: Trajectory, *data: Any) -> Metrics:
        """Makes `count` steps in each epoch. Returns the terms' means and the last step's stats."""
        executor, objective = self.executor, self.objective
        until = (lambda tally: tally.has_stopped) if objective.is_wanted else None

        def epoch(_: tf.Tensor, tally: _Tally) -> _Tally:
            batches = executor.call(self.shuffle, experience.step_type, count)

            def minibatch(i: tf.Tensor, tally: _Tally) -> _Tally:
                batch = Batch(batches[i], (experience, *data, tally.steps))
                step = self.optimizer.step(executor, objective, batch)
                return executor.call(_count, tally, step, objective, batch.data if until else ())

            return repeat(count, minibatch, tally, until=until)

        zero = tf.zeros([])
        sums = dict.fromkeys((*self.terms, "weight"), zero)
        tally = _Tally(
            sums, dict.fromkeys(self.optimizer.stat_names, zero), zero, tf.constant(False)
        )
        tally = repeat(num_epochs, epoch, tally, until=until)
        metrics = executor.call(means, tally.sums) | tally.stats
        return metrics | ({"gradient_steps": tally.steps} if until else {})


def _count(tally: _Tally, step: Step, objective: Objective, data: tuple[Any, ...]) -> _Tally:
    is_made = objective.is_wanted(step.sums, *data) if objective.is_wanted else tf.constant(True)
    steps = tally.steps + tf.cast(is_made, tf.float32)
    return _Tally(add(tally.sums, step.sums), step.stats, steps, ~is_made)
