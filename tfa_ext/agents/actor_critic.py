"""What RND-PPO and ACKTR share: the network, the policies, and the passes over one chunk."""

import abc
from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.agents import data_converter, tf_agent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec

from tfa_ext import compat, console, errors, specs
from tfa_ext.agents import losses
from tfa_ext.agents.actor_critic_policy import ActorCriticPolicy
from tfa_ext.agents.schedule import Points, Schedule
from tfa_ext.agents.targets import TargetMaker, Targets
from tfa_ext.bonuses.base import Bonus
from tfa_ext.bonuses.runner import BonusRunner
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor, Metrics
from tfa_ext.compute.first_order import FirstOrder
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.compute.replicas import Replicas
from tfa_ext.configuration import successors
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.networks import distributions
from tfa_ext.networks.factory import NetworkLike, make_network
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.moments import MomentSums
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.state import State, nest_state, numbered, own_state

_CHUNK_BYTES = 192 * 2**20  # gives the Nature CNN its fastest chunk, 256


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


class ActorCriticAgent(tf_agent.TFAgent):
    """An actor-critic that learns from `[B, T + 1]` trajectories of its own collect policy.

    The last row of a trajectory is only bootstrapped from. Subclasses give the loss and the
    update, and set `optimizer`. The names of attributes that hold variables are the keys of users'
    stock `Checkpointer` files.
    """

    optimizer: FirstOrder | Kfac
    passes_per_update = 1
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
        _check_pixels(f"{name}.pixels", pixels, seen)
        self.network = make_network(
            f"{name}.network", network, seen, action_spec, self._num_values, pixels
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
        footprints = [
            measure_footprint(
                lambda inputs: sampling.forward(*inputs),
                (time_step_spec.observation, time_step_spec.step_type, self.network.state_spec),
            )
        ]
        runner = self.bonus_runner
        footprints += [runner.footprint] if runner and runner.footprint else []
        predictor = runner.learned_variables if runner else []
        self.learned_variables = [*self.network.trainable_weights, *predictor]
        self.num_weights = sum(variable.shape.num_elements() for variable in self.learned_variables)
        self.bytes_per_sample = max(footprint.bytes_per_sample for footprint in footprints)
        is_dense = all(footprint.is_dense for footprint in footprints)
        self.executor.suits_xla = is_dense and not replicas.is_distributed
        self.executor.work_per_sample = self.num_weights * self.passes_per_update
        for policy in (greedy, sampling, self.eval_policy, self.warm_up_policy):
            policy.suits_xla = self.executor.suits_xla
        if chunk_size is None:
            fitting = max(16, min(_CHUNK_BYTES // self.bytes_per_sample, 4096))
            chunk_size = 2 ** (fitting.bit_length() - 1)
        self.executor.chunk_size = errors.check_int(f"{name}.chunk_size", chunk_size)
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
        own = self.bonus_runner.conclude() if self.bonus_runner else {}
        if taken := sorted(own.keys() & metrics.keys()):
            raise errors.TrainingError(f"The agent logs {taken} itself. Rename the bonus's.")
        return metrics | own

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
        assert self.eval_policy.random and self.warm_up_policy.random
        return nest_state(
            network=numbered(self.network.weights),
            normalizer=self.normalizer,
            reward_scaler=self._make_targets.reward_scaler,
            bonus=self.bonus,
            optimizer=self.optimizer,
            train_step=self.train_step_counter,
            update_random=self._random.state,
            action_random=self.collect_policy.random.state,
            eval_random=self.eval_policy.random.state,
            warm_up_random=self.warm_up_policy.random.state,
        )

    # The TFAgent interface.

    @compat.not_rewritten
    def _train(self, experience: Trajectory, weights: tf.Tensor | None) -> tf_agent.LossInfo:
        experience = self._as_trajectory(experience)
        context = tf.distribute.get_replica_context()
        if context is not None and self.executor.replicas.is_distributed:
            metrics = context.merge_call(self._learn_across_replicas, (experience, weights))
            # Learner adds up what the replicas return.
            metrics = {name: x / context.num_replicas_in_sync for name, x in metrics.items()}
        else:
            metrics = self._learn(experience, weights)
        return tf_agent.LossInfo(metrics["loss"], metrics)

    @compat.not_rewritten
    def _loss(
        self, experience: Trajectory, weights: tf.Tensor | None, training: bool
    ) -> tf_agent.LossInfo:
        experience = self._as_trajectory(experience)
        novelty = self.bonus_runner.score(experience, learn=False) if self.bonus_runner else None
        targets, metrics = self._make_targets(experience, weights, novelty, learn=False)
        rows = minibatches.all_rows(experience.step_type)
        rows = rows if self.network.state_spec else tf.reshape(rows, [-1])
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

    def _learn_across_replicas(
        self, strategy: tf.distribute.Strategy, experience: Trajectory, weights: tf.Tensor | None
    ) -> Metrics:
        """Joins the local replicas' environments. The executor then shares out each chunk."""

        def join(value: Any) -> Any:
            parts = strategy.experimental_local_results(value)
            return parts[0] if value is None or parts[0].shape.rank == 0 else tf.concat(parts, 0)

        return self._learn(*tf.nest.map_structure(join, (experience, weights)))

    def _count_update(self) -> None:
        self.train_step_counter.assign_add(1)

    def _merge_observations(self, experience: Trajectory) -> None:
        """Comes after the optimisation, which must see the moments that collection used."""
        if self.normalizer is not None:
            rows = self.executor.call(minibatches.flat_rows, experience.step_type)
            sums = self.executor.sum(self._observation_sums, rows, experience)
            self.executor.call(self.normalizer.merge, sums)

    def _observation_sums(self, rows: tf.Tensor, experience: Trajectory) -> dict[str, MomentSums]:
        assert self.normalizer is not None
        return self.normalizer.sums(minibatches.pick(experience.observation, rows), rows >= 0)

    # Passes over one chunk.

    def _forward(
        self, rows: tf.Tensor, experience: Trajectory, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Parameters `[N, P]` and values `[N, heads]`, for rows `[N]` or sequences `[n, T]`."""
        inputs, state = minibatches.pick((experience.observation, experience.step_type), rows), ()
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
        variables = self.network.trainable_weights
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients], sums

    def _apply(self, gradient_sums: list[tf.Tensor], weight: tf.Tensor) -> Metrics:
        scale = tf.math.reciprocal_no_nan(weight)
        gradients = [gradient * scale for gradient in gradient_sums]
        pairs = list(zip(gradients, self.network.trainable_weights, strict=True))
        self.optimizer.learning_rate_scale.assign(self._learning_rate_scale())
        return self.optimizer.apply_gradients(pairs)

    def _learning_rate_scale(self) -> tf.Tensor:
        return tf.identity(self._annealing)


def _schedule(setting: str, points: Points, part: str, coefficient: float) -> Schedule | None:
    if points is None:
        return None
    schedule = Schedule(setting, points)
    if not coefficient:
        console.warn(f"Notice: {setting} has no effect, since the {part} has no weight to scale.")
    return schedule


def _check_pixels(setting: str, pixels: object, observation_spec: NestedSpec) -> None:
    if not isinstance(pixels, StandardizedPixels | None):
        raise errors.refuse(setting, pixels, "None, or @StandardizedPixels()")
    if pixels and not any(map(specs.is_image, tf.nest.flatten(observation_spec))):
        raise errors.ConfigError(
            f"{setting} is set, but the observations hold no image. Set it to None.", setting
        )
