"""What RND-PPO and ACKTR share: the network, the policies, and the passes over one chunk."""

import abc
import functools
from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.agents import data_converter, tf_agent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec

from tfa_ext import compat, console, errors
from tfa_ext.agents import losses
from tfa_ext.agents.actor_critic_policy import ActorCriticPolicy
from tfa_ext.agents.chunked import ChunkedAgent, check_pixels
from tfa_ext.agents.schedule import Points, Schedule
from tfa_ext.agents.targets import TargetMaker, Targets
from tfa_ext.bonuses.base import Bonus
from tfa_ext.bonuses.runner import BonusRunner
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor, Metrics
from tfa_ext.compute.first_order import FirstOrder, gradients_of
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.compute.replicas import Replicas
from tfa_ext.configuration import successors
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.networks import distributions
from tfa_ext.networks.actor_critic import ActorCriticNetwork
from tfa_ext.networks.factory import NetworkLike, make_network
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.state import State, nest_state, numbered, own_state


class Samples(NamedTuple):
    """One chunk as the losses see it. Each field is `[N]`, or `[N, heads]` for the last three."""

    log_prob: tf.Tensor
    old_log_prob: tf.Tensor  # under the policy that collected the rollout
    entropy: tf.Tensor
    kl: tf.Tensor  # from that policy to the present one
    advantage: tf.Tensor
    values: tf.Tensor
    old_values: tf.Tensor
    returns: tf.Tensor


class ActorCriticAgent(ChunkedAgent):
    """An actor-critic that learns from `[B, T + 1]` trajectories of its own collect policy.

    The last row of a trajectory is only bootstrapped from. Subclasses give the loss and the
    update, and set `optimizer`.
    """

    optimizer: FirstOrder | Kfac
    fisher_samples: int | None = None

    def __new__(cls, *_: Any, **keywords: Any) -> "ActorCriticAgent":
        successors.refuse_keywords(cls, keywords)
        return super().__new__(cls)

    def __init__(
        self,
        name: str,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        *,
        use_rnns: bool,
        network: NetworkLike,
        bonus: Bonus | None,
        gamma: float,
        gae_lambda: float,
        entropy_coefficient: float,
        value_coefficient: float,
        normalize_observations: bool,
        pixels: StandardizedPixels | None,
        normalize_advantages: bool,
        reward_transform: str,
        anneal_learning_rate: bool,
        entropy_schedule: Points,
        bonus_schedule: Points,
        chunk_size: int | None,
        train_step_counter: tf.Variable | None,
    ) -> None:
        tf.Module.__init__(self, name=name)
        errors.check_float(f"{name}.gamma", gamma, 0, 1)
        errors.check_float(f"{name}.gae_lambda", gae_lambda, 0, 1)
        self._entropy_coefficient = errors.check_float(
            f"{name}.entropy_coefficient", entropy_coefficient
        )
        self._entropy_schedule = _schedule(
            f"{name}.entropy_schedule", entropy_schedule, "entropy", self._entropy_coefficient
        )
        self._value_weight = errors.check_float(f"{name}.value_coefficient", value_coefficient)
        errors.check_bool(f"{name}.normalize_advantages", normalize_advantages)
        self._anneal = errors.check_bool(f"{name}.anneal_learning_rate", anneal_learning_rate)
        errors.check_bool(f"{name}.normalize_observations", normalize_observations)
        errors.check_choice(f"{name}.reward_transform", reward_transform, ("none", "sign", "scale"))

        time_step_spec, action_spec = tensor_spec.from_spec((time_step_spec, action_spec))
        self._actions = distributions.distribution_for(action_spec)
        self._num_values = 1 if bonus is None else 2
        seen = time_step_spec.observation
        check_pixels(f"{name}.pixels", pixels, seen)
        if errors.check_bool(f"{name}.use_rnns", use_rnns) and network is None:
            network = functools.partial(ActorCriticNetwork, recurrent=True)
        self.network = make_network(
            f"{name}.network", network, seen, action_spec, self._num_values, pixels
        )
        if use_rnns and not self.network.state_spec:
            raise errors.ConfigError(
                "use_rnns is on, but the given network has no state. Make it recurrent, or turn "
                "use_rnns off.",
                f"{name}.network",
                "train_eval.use_rnns",
            )
        limit = 10.0 if normalize_observations else None
        normalizer = ObservationNormalizer(self.network.input_tensor_spec, limit, pixels, seen)
        self.normalizer = normalizer if normalizer.state_variables() else None

        replicas = Replicas()
        # Evaluation samples from a stream of its own, so that it changes nothing in training.
        greedy, sampling, self.eval_policy, self.warm_up_policy = (
            ActorCriticPolicy(
                time_step_spec,
                action_spec,
                self.network,
                self.normalizer,
                mode,
                replicas.worker_index,
            )
            for mode in ("greedy", "sample", "sample", "uniform")
        )
        if train_step_counter is None:
            train_step_counter = tf.Variable(0, dtype=tf.int64, trainable=False, name="train_step")
        super().__init__(
            time_step_spec,
            action_spec,
            greedy,
            sampling,
            train_sequence_length=None,
            train_step_counter=train_step_counter,
        )
        self._as_trajectory = data_converter.AsTrajectory(self.data_context, sequence_length=None)

        self._annealing = tf.Variable(1.0, trainable=False, name="learning_rate_annealing")
        self.executor = Executor(1, replicas)
        self.bonus, self.bonus_runner = bonus, None
        if bonus is not None:
            self.bonus_runner = BonusRunner(
                f"{name}.bonus", bonus, time_step_spec.observation, self.executor
            )
        self.warm_up_steps = max(part.warm_up_steps if part else 0 for part in (bonus, pixels))
        self._bonus_schedule = _schedule(
            f"{name}.bonus_schedule", bonus_schedule, "bonus", bonus.coefficient if bonus else 0.0
        )
        self._make_targets = TargetMaker(
            self.executor,
            bonus,
            self._bonus_schedule,
            gamma,
            gae_lambda,
            reward_transform,
            normalize_advantages,
        )
        footprint = measure_footprint(
            lambda inputs: sampling.forward(*inputs),
            (time_step_spec.observation, time_step_spec.step_type, self.network.state_spec),
        )
        self._size_passes(footprint, chunk_size)
        self._random = RandomStream()

    # What a subclass provides.

    @abc.abstractmethod
    def _update(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        """One whole update."""

    @abc.abstractmethod
    def _loss_terms(self, samples: Samples) -> Metrics:
        """Each sample's `loss`, and the diagnostics to log."""

    # What the training loop uses.

    def update(self, experience: Trajectory, progress: float = 0.0) -> dict[str, float]:
        """`train`, driven from Python so that it can be interrupted. `progress` is in [0, 1]."""
        if self._anneal:
            self._annealing.assign(1.0 - progress)
        metrics = self._follow_schedules(progress)
        metrics |= {name: float(value) for name, value in self._learn(experience, None).items()}
        self.optimizer.raise_if_failing()
        return self._with_bonus_metrics(metrics)

    def warm_up(self, experience: Trajectory) -> None:
        """Takes a rollout of `warm_up_policy` into the observation moments."""
        self._merge_observations(experience)
        if self.bonus is not None:
            self.bonus.warm_up(experience)

    def check_rollout_shape(self, num_envs: int, length: int) -> None:
        """Raises `ConfigError` if rollouts of this shape cannot be trained on."""

    def state_variables(self) -> State:
        """Everything needed to go on. The names are part of the checkpoint format."""
        listed = self._listed_state()
        known = [*listed.values(), self._annealing, *self.optimizer.variables]
        known += self.bonus.variables if self.bonus else ()
        known += [each.factor for each in (self._entropy_schedule, self._bonus_schedule) if each]
        return listed | own_state(self, known)

    def _listed_state(self) -> State:
        return (
            nest_state(
                network=numbered(self.network.weights),
                normalizer=self.normalizer,
                reward_scaler=self._make_targets.reward_scaler,
                bonus=self.bonus,
                optimizer=self.optimizer,
                train_step=self.train_step_counter,
                update_random=self._random.state,
            )
            | self._policy_streams()
        )

    # The TFAgent interface.

    @compat.not_rewritten
    def _loss(
        self, experience: Trajectory, weights: tf.Tensor | None, training: bool
    ) -> tf_agent.LossInfo:
        experience = self._checked(experience)
        novelty = self.bonus_runner.score(experience, learn=False) if self.bonus_runner else None
        targets, metrics = self._make_targets(experience, weights, novelty, learn=False)
        rows = self._every_row(experience.step_type)
        sums = self.executor.sum(self._loss_sums, rows, experience, targets, training)
        metrics |= losses.means(sums)
        return tf_agent.LossInfo(metrics["loss"], metrics)

    # The frame of an update.

    def _learn(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        self._make_targets.make_ready(experience)
        metrics = self._update(experience, weights)
        self.executor.call(self._count_update)  # outside XLA: a GPU keeps int32 on the host
        return metrics

    def _follow_schedules(self, progress: float) -> dict[str, float]:
        """Returns the scheduled coefficients as they now are."""
        now = {}
        if self._entropy_schedule:
            factor = self._entropy_schedule.move_to(progress)
            now["entropy_coefficient"] = factor * self._entropy_coefficient
        if self._bonus_schedule and self.bonus:
            factor = self._bonus_schedule.move_to(progress)
            now["bonus_coefficient"] = factor * self.bonus.coefficient
        return now

    def _entropy_weight(self) -> float | tf.Tensor:
        schedule = self._entropy_schedule
        return self._entropy_coefficient * (schedule.factor if schedule else 1.0)

    def _count_update(self) -> None:
        self.train_step_counter.assign_add(1)

    # Passes over one chunk.

    def _every_row(self, step_type: tf.Tensor) -> tf.Tensor:
        rows = minibatches.all_rows(step_type)
        return rows if self.network.state_spec else tf.reshape(rows, [-1])

    def _forward(
        self, rows: tf.Tensor, experience: Trajectory, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Parameters `[N, P]` and values `[N, heads]`, for rows `[N]` or sequences `[n, T]`."""
        step_type, state = minibatches.pick(experience.step_type, rows), ()
        inputs = (self._pick_observations(experience, rows), step_type)
        if rows.shape.rank == 2:
            inputs = tf.nest.map_structure(
                lambda x: tf.reshape(x, [tf.shape(rows)[0], tf.shape(rows)[1], *x.shape[1:]]),
                inputs,
            )
            state = minibatches.pick(experience.policy_info["state"], rows[:, 0])
        parameters, values, _ = self.collect_policy.forward(*inputs, state, training)
        parameters = tf.reshape(parameters, [-1, self._actions.num_parameters])
        return parameters, tf.reshape(values, [-1, self._num_values])

    def _loss_sums(
        self, rows: tf.Tensor, experience: Trajectory, targets: Targets, training: bool
    ) -> Metrics:
        """Weighted sums of the loss and its diagnostics, and the `weight` to divide them by."""
        parameters, values = self._forward(rows, experience, training)
        action, old_parameters, advantage, returns = minibatches.pick(
            (experience.action, experience.policy_info["parameters"], *targets[1:]), rows
        )
        samples = Samples(
            log_prob=self._actions.log_prob(parameters, action),
            old_log_prob=self._actions.log_prob(old_parameters, action),
            entropy=self._actions.entropy(parameters),
            kl=self._actions.kl(old_parameters, parameters),
            advantage=advantage,
            values=values,
            old_values=minibatches.pick(experience.policy_info["values"], rows),
            returns=returns,
        )
        weights = minibatches.pick_weights(targets.weights, rows)
        return losses.weighted_sums(self._loss_terms(samples), weights)

    def _gradient_sums(
        self, rows: tf.Tensor, experience: Trajectory, targets: Targets
    ) -> tuple[list[tf.Tensor], Metrics]:
        with tf.GradientTape() as tape:
            sums = self._loss_sums(rows, experience, targets, training=True)
            loss = sums["loss"]
            if self.network.losses:  # regularisers of a user's network
                loss += sums["weight"] * tf.add_n(self.network.losses)
        return gradients_of(tape, loss, self.network.trainable_weights), sums

    def _apply(self, gradient_sums: list[tf.Tensor], weight: tf.Tensor) -> Metrics:
        scale = tf.math.reciprocal_no_nan(weight)
        gradients = [gradient * scale for gradient in gradient_sums]
        pairs = list(zip(gradients, self.network.trainable_weights, strict=True))
        self.optimizer.learning_rate_scale.assign(self._annealing)
        return self.optimizer.apply_gradients(pairs)


def _schedule(setting: str, points: Points, part: str, coefficient: float) -> Schedule | None:
    if points is None:
        return None
    schedule = Schedule(setting, points)
    if not coefficient:
        console.warn(f"Notice: {setting} has no effect, since the {part} has no weight to scale.")
    return schedule
