"""What DQN and EfficientZero share: gradient steps on replayed windows, and a target network."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.agents import data_converter, tf_agent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import compat, errors, specs
from tfa_ext.agents import inputs, losses
from tfa_ext.agents.algorithm import Mode
from tfa_ext.agents.chunked import ChunkedAgent, check_pixels
from tfa_ext.agents.policy import Policy
from tfa_ext.bonuses.base import Bonus
from tfa_ext.bonuses.runner import BonusRunner
from tfa_ext.compute import first_order, minibatches
from tfa_ext.compute.augmentation import augment
from tfa_ext.compute.executor import NO_ROW, Executor, Metrics, add, dim, repeat
from tfa_ext.compute.random_stream import RandomStream, substream
from tfa_ext.compute.replicas import Replicas
from tfa_ext.networks.factory import input_spec
from tfa_ext.networks.footprint import Footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.state import State, nest_state, numbered, own_state


class Batches(NamedTuple):
    """What goes with the N windows of a trajectory, which holds equal batches one after another."""

    weights: tf.Tensor  # [N]
    ages: tf.Tensor  # [N], in steps
    count: tf.Tensor  # how many of the batches to learn from


class Step(NamedTuple):
    """One gradient step."""

    first_row: tf.Tensor
    size: tf.Tensor
    seed: tf.Tensor
    prepared: Any  # what `_prepare` returned


class ReplayAgent(ChunkedAgent):
    """An agent that learns from `[N, T]` windows of any policy's steps."""

    horizon: int  # the steps that a window spans
    columns: int  # of the trajectory that `read` makes of it
    graph_bytes: int  # an allowance for its graphs, which benchmarks/memory_plan.py checks
    bonus_refresh = 1
    _TERMS: tuple[str, ...]  # the keys of `_loss_terms`

    def __init__(
        self,
        name: str,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        make_network: Callable[[NestedSpec, int], tf_keras.layers.Layer],
        *,
        optimizer: tf_keras.optimizers.Optimizer | None,
        bonus: Bonus | None,
        gamma: float,
        batch_size: int,
        updates_per_step: float,
        target_period: int,
        warm_up_steps: int,
        augment: bool,
        normalize_observations: bool,
        pixels: StandardizedPixels | None,
        reward_transform: str,
        anneal_learning_rate: bool,
        chunk_size: int | None,
        train_step_counter: tf.Variable | None,
    ) -> None:
        tf.Module.__init__(self, name=name)
        self._gamma = errors.check_float(f"{name}.gamma", gamma, 0, 1)
        self.batch_size = errors.check_int(f"{name}.batch_size", batch_size)
        self.updates_per_step = errors.check_float(
            f"{name}.updates_per_step", updates_per_step, low_open=True
        )
        self.target_period = errors.check_int(f"{name}.target_period", target_period)
        warm_up_steps = errors.check_int(f"{name}.warm_up_steps", warm_up_steps, 0)
        self._augments = errors.check_bool(f"{name}.augment", augment)
        self._anneal = errors.check_bool(f"{name}.anneal_learning_rate", anneal_learning_rate)
        errors.check_bool(f"{name}.normalize_observations", normalize_observations)
        errors.check_choice(f"{name}.reward_transform", reward_transform, ("none", "sign"))
        self._takes_sign = reward_transform == "sign"

        time_step_spec, action_spec = tensor_spec.from_spec((time_step_spec, action_spec))
        seen = time_step_spec.observation
        self.actions = inputs.single_choice(name, action_spec)
        inputs.check_mask(seen, self.actions)
        check_pixels(f"{name}.pixels", pixels, seen)
        if augment and not any(map(specs.is_image, tf.nest.flatten(seen))):
            raise errors.refuse(f"{name}.augment", augment, "False, since there is no image")
        given = input_spec(seen, pixels)
        self.network, self._target = (
            make_network(given, self.actions.num_parameters) for _ in range(2)
        )
        self._target.trainable = False
        limit = 10.0 if normalize_observations else None
        normalizer = ObservationNormalizer(given, limit, pixels, seen)
        self.normalizer = normalizer if normalizer.state_variables() else None

        self.executor = Executor(1, Replicas())
        if train_step_counter is None:
            train_step_counter = tf.Variable(0, dtype=tf.int64, trainable=False, name="train_step")
        self._train_step_counter = train_step_counter  # a policy's schedule may follow it
        greedy, collect, self.eval_policy, self.warm_up_policy = (
            self._make_policy(time_step_spec, mode)
            for mode in ("greedy", "collect", "sample", "warm_up")
        )
        super().__init__(
            time_step_spec,
            action_spec,
            greedy,
            collect,
            train_sequence_length=self.horizon + 1,
            train_step_counter=train_step_counter,
        )
        self._as_trajectory = data_converter.AsTrajectory(self.data_context, self.horizon + 1)
        self.bonus, self.bonus_runner = bonus, None
        if bonus is not None:
            self.bonus_runner = BonusRunner(f"{name}.bonus", bonus, seen, self.executor)
        self.warm_up_steps = max(
            warm_up_steps, *(x.warm_up_steps if x else 0 for x in (bonus, pixels))
        )
        self.optimizer = first_order.FirstOrder(
            first_order.adam() if optimizer is None else optimizer,
            self.network.trainable_weights,
            f"{name}.optimizer",
        )
        self._size_passes(self._footprint(), chunk_size)
        self._random = RandomStream()

    # What a subclass provides.

    @abc.abstractmethod
    def read(self, buffer: ReplayBuffer, keys: np.ndarray) -> Trajectory:
        """The `[N, columns]` windows that start at `keys`, with the rewards to learn from."""

    @abc.abstractmethod
    def _make_policy(self, time_step_spec: TimeStep, mode: Mode) -> Policy:
        """One of the four policies."""

    @abc.abstractmethod
    def _footprint(self) -> Footprint:
        """What one window costs."""

    @abc.abstractmethod
    def _loss_terms(
        self, rows: tf.Tensor, experience: Trajectory, batches: Batches, step: Step
    ) -> tuple[Metrics, tf.Tensor]:
        """Each row's `loss` and diagnostics, and the size of its error."""

    def _prepare(self, rows: tf.Tensor, experience: Trajectory, seed: tf.Tensor) -> Any:
        """Whatever a step needs before its pass over the chunks."""
        return ()

    # What the training loop uses.

    def observe(self, rollout: Trajectory) -> None:
        """Takes a new rollout into the observation moments."""
        if self.normalizer is not None:
            self.executor.fused(self._merge_observations, rollout)

    def follow_budget(self, progress: float) -> dict[str, float]:
        """Moves the schedules. Returns those to log."""
        if self._anneal:
            self.optimizer.learning_rate_scale.assign(1.0 - progress)
        return {}

    def numpy_random(self) -> np.random.Generator:
        """A new stream, which is the same on every worker."""
        return np.random.default_rng(self._random.next_seed().numpy())

    def update(
        self, experience: Trajectory, batches: Batches, room: int = 1
    ) -> tuple[tf.Tensor, Metrics]:
        """Makes a step on each batch, of the `room` that `experience` holds.

        Returns each sample's error `[room, batch size]`, and the mean diagnostics.
        """
        return self.executor.fused(self._steps, experience, batches, room)

    def conclude(self, metrics: dict[str, float]) -> dict[str, float]:
        """Call it from Python after a rollout's updates."""
        self.optimizer.raise_if_failing()
        return self._with_bonus_metrics(metrics)

    def state_variables(self) -> State:
        """Everything needed to go on. The names are part of the checkpoint format."""
        listed = self._policy_streams() | nest_state(
            network=numbered(self.network.weights),
            target=numbered(self._target.weights),
            normalizer=self.normalizer,
            bonus=self.bonus,
            optimizer=self.optimizer,
            train_step=self.train_step_counter,
            update_random=self._random.state,
        )
        known = [*listed.values(), *self.optimizer.variables]
        return listed | own_state(self, known + list(self.bonus.variables if self.bonus else ()))

    # The TFAgent interface.

    def _initialize(self) -> None:
        self._copy_to_target()

    def _learn(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        self._merge_observations(experience)
        return self._steps(*self._from_stock(experience, weights, learn=True), 1)[1]

    @compat.not_rewritten
    def _loss(
        self, experience: Trajectory, weights: tf.Tensor | None, training: bool
    ) -> tf_agent.LossInfo:
        experience, batches = self._from_stock(self._checked(experience), weights, learn=False)
        rows, seed = tf.range(dim(experience.step_type, 0)), tf.identity(self._random.state)
        step = Step(rows[0], tf.size(rows), seed, self._prepare(rows, experience, seed))
        sums, sizes = self.executor.sum(self._loss_sums, rows, experience, batches, step)
        metrics = losses.means(sums)
        return tf_agent.LossInfo(metrics["loss"], metrics | {"errors": sizes})

    def _from_stock(
        self, experience: Trajectory, weights: tf.Tensor | None, learn: bool
    ) -> tuple[Trajectory, Batches]:
        """Gives the windows of a stock buffer the rewards that `read` would."""
        rewards = tf.sign(experience.reward) if self._takes_sign else experience.reward
        if self.bonus_runner is not None:
            rewards += self._bonus_of_windows(self.bonus_runner, experience, learn)
        ones = tf.ones_like(rewards[:, 0])
        if weights is not None:
            weights = tf.cast(weights, tf.float32)
            ones *= weights[:, 0] if weights.shape.rank == 2 else weights
        return experience._replace(reward=rewards), Batches(ones, 0.0 * ones, tf.constant(1))

    def _bonus_of_windows(
        self, runner: BonusRunner, experience: Trajectory, learn: bool
    ) -> tf.Tensor:
        if runner.bonus.episodic:
            raise errors.ConfigError(
                f"{runner.name} needs whole episodes, and `train` gets only windows of them. Train "
                "with tfa_ext.train_eval, or take a bonus that remembers no episode."
            )
        novelty = runner.score(experience, learn)
        if learn:
            runner.train(experience, novelty)
        return minibatches.with_bootstrap_column(runner.bonus.coefficient * novelty.scaled)

    # The frame of an update.

    def _steps(
        self, experience: Trajectory, batches: Batches, room: int
    ) -> tuple[tf.Tensor, Metrics]:
        executor, size = self.executor, dim(experience.step_type, 0) // room

        def one_step(i: tf.Tensor, tally: Any) -> Any:
            rows, seed = executor.call(self._begin_step, i, size)
            step = Step(rows[0], size, seed, self._prepare(rows, experience, seed))
            gradients, sums, sizes = executor.sum(
                self._gradient_sums, rows, experience, batches, step
            )
            use_xla = self.optimizer.suits_xla
            last = executor.call(self._apply, gradients, sums["weight"], use_xla=use_xla)
            return executor.call(self._tally, tally, i, sums, sizes, last)

        tally = executor.call(self._begin_steps, room, size)
        sizes, sums, last = repeat(batches.count if room > 1 else 1, one_step, tally)
        return sizes, executor.call(losses.means, sums) | last

    def _begin_steps(self, room: int, size: int) -> Any:
        is_due = self.train_step_counter % self.target_period == 0
        tf.cond(is_due, self._copy_to_target, lambda: None)
        zero = tf.zeros([])
        return (
            tf.zeros([room, size * self.executor.replicas.num_workers]),
            dict.fromkeys((*self._TERMS, "weight"), zero),
            dict.fromkeys(("gradient_norm", "skipped_steps"), zero),
        )

    def _begin_step(self, i: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
        return i * size + tf.range(size), self._random.next_seed()

    def _tally(
        self, tally: Any, i: tf.Tensor, sums: Metrics, sizes: tf.Tensor, last: Metrics
    ) -> Any:
        return tf.tensor_scatter_nd_update(tally[0], [[i]], sizes[None]), add(tally[1], sums), last

    def _copy_to_target(self) -> None:
        for theirs, ours in zip(self._target.weights, self.network.weights, strict=True):
            theirs.assign(ours)

    def _apply(self, gradient_sums: list[tf.Tensor], weight: tf.Tensor) -> Metrics:
        gradients = [gradient * tf.math.reciprocal_no_nan(weight) for gradient in gradient_sums]
        self.train_step_counter.assign_add(1)
        variables = self.network.trainable_weights
        return self.optimizer.apply_gradients(zip(gradients, variables, strict=True))

    # Passes over one chunk.

    def _loss_sums(
        self, rows: tf.Tensor, experience: Trajectory, batches: Batches, step: Step
    ) -> tuple[Metrics, tf.Tensor]:
        """Sums of the loss and its diagnostics, and the errors at their places in the batch."""
        is_row, rows = rows != NO_ROW, tf.maximum(rows, step.first_row)
        counts = tf.cast(is_row & ~tf.gather(experience.is_boundary()[:, 0], rows), tf.float32)
        terms, sizes = self._loss_terms(rows, experience, batches, step)
        terms["loss"] *= tf.gather(batches.weights, rows)
        total = step.size * self.executor.replicas.num_workers
        places = self._positions(rows - step.first_row)
        sizes = tf.math.unsorted_segment_sum(counts * sizes, places, total)
        return losses.weighted_sums(terms, counts), sizes

    def _gradient_sums(
        self, rows: tf.Tensor, experience: Trajectory, batches: Batches, step: Step
    ) -> tuple[list[tf.Tensor], Metrics, tf.Tensor]:
        with tf.GradientTape() as tape:
            sums, sizes = self._loss_sums(rows, experience, batches, step)
            loss = sums["loss"]
            if self.network.losses:  # regularisers of a user's encoder
                loss += sums["weight"] * tf.add_n(self.network.losses)
        return first_order.gradients_of(tape, loss, self.network.trainable_weights), sums, sizes

    def _positions(self, rows: tf.Tensor) -> tf.Tensor:
        """Each row's number among those of all workers, which its random numbers follow from."""
        replicas = self.executor.replicas
        return rows * replicas.num_workers + replicas.worker_index

    def _observations(self, experience: Trajectory, rows: tf.Tensor, columns: Any) -> NestedTensor:
        """Those of `columns` `[k]` or `[n, k]` of each row, as `[n × k, ...]`."""
        width = dim(experience.step_type, 1)
        return minibatches.pick(experience.observation, rows[:, None] * width + columns)

    def _training_inputs(
        self, experience: Trajectory, rows: tf.Tensor, columns: Any, seed: tf.Tensor
    ) -> NestedTensor:
        """The network's inputs for those observations, augmented if the agent does so."""
        given = self._inputs(self._observations(experience, rows, columns))
        if not self._augments:
            return given
        width = dim(experience.step_type, 1)
        places = tf.reshape(self._positions(rows)[:, None] * width + columns, [-1])
        return augment(given, self.time_step_spec.observation, substream(seed, 7), places)

    def _acting_variables(self) -> list[tf.Variable]:
        moments = self.normalizer.state_variables().values() if self.normalizer else ()
        return [*self.network.weights, *moments]

    def _inputs(self, observation: NestedTensor) -> NestedTensor:
        return inputs.network_inputs(observation, self.normalizer, self.network.input_tensor_spec)

    def _choices(self, actions: tf.Tensor) -> tf.Tensor:
        """From `[N, T]` actions of the spec to their numbers, from 0."""
        flat = tf.reshape(tf.cast(actions, tf.int32), tf.shape(actions)[:2])
        return flat - int(self.actions.low[0])
