"""Gradient steps on `[N, T]` windows of any policy's steps, from our buffer or a stock one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import errors
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import NO_ROW, Metrics, add, dim, means, repeat, weighted_sums
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.configuration import unused
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.learning.replay_model import ReplayModel
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Batch, Objective, Step


class Batches(NamedTuple):
    """What goes with the N windows of a trajectory, which holds equal batches one after another."""

    weights: tf.Tensor  # [N]
    ages: tf.Tensor  # [N], in steps
    count: tf.Tensor  # how many of the batches to learn from


class Turn(NamedTuple):
    """What one gradient step works on."""

    experience: Trajectory
    batches: Batches
    rows: tf.Tensor
    seed: tf.Tensor
    prepared: Any = ()


class WindowLoss(NamedTuple):
    """An agent's loss."""

    terms: Callable[[tf.Tensor, Turn], Metrics]  # for each of some rows, `names` and its `errors`
    names: Sequence[str]  # with `loss`, and the `clipped_values` that its range cannot hold
    range_setting: str
    prepare: Callable[[Turn], Any] = lambda _: ()  # runs once before a step's chunks


class ReplaySteps:
    def __init__(
        self,
        model: ReplayModel,
        optimizer: FirstOrder,
        explorer: BonusRunner | None,
        random: RandomStream,
        loss: WindowLoss,
    ) -> None:
        self._model, self._settings, self._executor = model, model.settings, model.executor
        self._optimizer, self._explorer, self._random = optimizer, explorer, random
        self._loss, self._objective = loss, Objective(self._loss_sums, model.penalties)
        self.transform: Any = np.sign if model.settings.reward_transform == "sign" else np.asarray
        if explorer:
            unused.declare("the agent has one value for both rewards", *explorer.against_the_task)
        else:
            unused.declare("it has no bonus", model.settings.name_of("bonus_refresh"))

    def run(self, experience: Trajectory, batches: Batches, room: int) -> tuple[tf.Tensor, Metrics]:
        """Makes a step on each batch, of the `room` that `experience` holds.

        Returns each sample's error `[room, batch size]`, and the mean diagnostics.
        """
        executor, size = self._executor, dim(experience.step_type, 0) // room

        def one_step(i: tf.Tensor, tally: Any) -> Any:
            turn = Turn(experience, batches, *executor.call(self._begin_step, i, size))
            batch = Batch(turn.rows, (turn._replace(prepared=self._loss.prepare(turn)),))
            step = self._optimizer.step(executor, self._objective, batch)
            return executor.call(self._count, tally, i, step)

        tally = executor.call(self._begin, room, size)
        sizes, sums, stats = repeat(batches.count if room > 1 else 1, one_step, tally)
        return sizes, executor.call(means, sums) | stats

    def train(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        """One step on a stock buffer's windows."""
        self._model.observe(experience)
        metrics = self.run(*self._from_stock(experience, weights, learn=True), 1)[1]
        self.check_range(metrics)
        return metrics

    def measure(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        rows, seed = tf.range(dim(experience.step_type, 0)), tf.identity(self._random.state)
        turn = Turn(*self._from_stock(experience, weights, learn=False), rows, seed)
        turn = turn._replace(prepared=self._loss.prepare(turn))
        sums = self._executor.sum(self._loss_sums, rows, turn)
        return means(sums) | {"errors": sums["errors"]}

    def numpy_random(self) -> np.random.Generator:
        """A new stream, which is the same on every worker."""
        return np.random.default_rng(self._random.next_seed().numpy())

    def check_range(self, metrics: dict[str, Any]) -> None:
        """Stops a run that would learn other returns than the real ones."""
        if self._settings.clip_returns:
            return
        message = (
            f"Some returns lie beyond {self._loss.range_setting}, so their values would be wrong. "
            "Raise that in a new run, or scale the rewards. If they may count as the end of the "
            f"range, set {self._settings.name_of('clip_returns')} = True."
        )
        if not tf.executing_eagerly():
            tf.debugging.Assert(metrics["clipped_values"] == 0, [message])
        elif metrics["clipped_values"]:
            raise errors.TrainingError(message)

    def _from_stock(
        self, experience: Trajectory, weights: tf.Tensor | None, learn: bool
    ) -> tuple[Trajectory, Batches]:
        """Gives the windows of a stock buffer the rewards that ours would."""
        takes_sign, explorer = self._settings.reward_transform == "sign", self._explorer
        rewards = tf.sign(experience.reward) if takes_sign else experience.reward
        if explorer and explorer.needs_whole_episodes:
            raise errors.ConfigError(
                f"{explorer.name} needs whole episodes, and `train` gets only windows of them. "
                "Train with tfa_ext.train_eval, or take a bonus that remembers no episode."
            )
        if explorer:
            novelty = explorer.score(experience, learn)
            rewards += minibatches.with_bootstrap_column(explorer.reward(novelty))
            if learn:
                explorer.train(experience, novelty)
        ones = tf.ones_like(rewards[:, 0])
        if weights is not None:
            weights = tf.cast(weights, tf.float32)
            ones *= weights[:, 0] if weights.shape.rank == 2 else weights
        return experience._replace(reward=rewards), Batches(ones, 0.0 * ones, tf.constant(1))

    def _begin(self, room: int, size: int) -> Any:
        is_due = self._model.counter % self._settings.target_period == 0
        tf.cond(is_due, self._model.copy_to_target, lambda: None)
        return (
            tf.zeros([room, size * self._executor.replicas.num_workers]),
            dict.fromkeys((*self._loss.names, "weight"), tf.zeros([])),
            dict.fromkeys(self._optimizer.stat_names, tf.zeros([])),
        )

    def _begin_step(self, i: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
        return i * size + tf.range(size), self._random.next_seed()

    def _count(self, tally: Any, i: tf.Tensor, step: Step) -> Any:
        self._model.counter.assign_add(1)  # apart from the step's XLA, which needs it on the device
        sums = dict(step.sums)
        sizes = tf.tensor_scatter_nd_update(tally[0], [[i]], sums.pop("errors")[None])
        return sizes, add(tally[1], sums), step.stats

    def _loss_sums(self, rows: tf.Tensor, turn: Turn) -> Metrics:
        """The `errors` are at their places in the batch, so that they add up too."""
        is_row, rows = rows != NO_ROW, tf.maximum(rows, turn.rows[0])
        counts = tf.cast(is_row & ~tf.gather(turn.experience.is_boundary()[:, 0], rows), tf.float32)
        terms = self._loss.terms(rows, turn)
        terms["loss"] *= tf.gather(turn.batches.weights, rows)
        total = dim(turn.rows, 0) * self._executor.replicas.num_workers
        places = self._model.positions(rows - turn.rows[0])
        sizes = tf.math.unsorted_segment_sum(counts * terms.pop("errors"), places, total)
        return weighted_sums(terms, counts) | {"errors": sizes}
