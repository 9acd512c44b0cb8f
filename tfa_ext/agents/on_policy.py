"""What RND-PPO and ACKTR share: the policy, the returns, and the frame of an update."""

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.agents import data_converter, tf_agent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import trajectory

from tfa_ext import errors
from tfa_ext.agents.policy import ActorCriticPolicy
from tfa_ext.agents.targets import Metrics, TargetMaker, Targets
from tfa_ext.bonuses.rnd import Novelty, RndBonus
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.compute.replicas import Replicas
from tfa_ext.networks import distributions
from tfa_ext.networks.factory import make_network
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.state import nest_state, numbered

_CHUNK_BYTES = 192 * 2**20  # gives the Nature CNN its fastest chunk, 256
_FUSED_WORK = 5e9  # weights × samples that one graph call gets through in about a second


class OnPolicyAgent(tf_agent.TFAgent):
    """An actor-critic that learns from `[B, T + 1]` trajectories of its own collect policy.

    The last row of a trajectory is only bootstrapped from. Subclasses give the policy loss and the
    optimisation, and set `optimizer`.
    """

    optimizer: Any
    passes_per_update = 1
    fisher_samples: int | None = None

    def __init__(
        self,
        name: str,
        time_step_spec: Any,
        action_spec: Any,
        *,
        network: Any,
        bonus: RndBonus | None,
        gamma: float,
        gae_lambda: float,
        entropy_coefficient: float,
        value_coefficient: float,
        normalize_observations: bool,
        normalize_advantages: bool,
        reward_transform: str,
        anneal_learning_rate: bool,
        chunk_size: int | None,
        train_step_counter: tf.Variable | None,
    ) -> None:
        tf.Module.__init__(self, name=name)
        errors.check_float(f"{name}.gamma", gamma, 0, 1)
        errors.check_float(f"{name}.gae_lambda", gae_lambda, 0, 1)
        self._entropy_weight = errors.check_float(
            f"{name}.entropy_coefficient", entropy_coefficient
        )
        self._value_weight = errors.check_float(f"{name}.value_coefficient", value_coefficient)
        errors.check_bool(f"{name}.normalize_advantages", normalize_advantages)
        self._anneal = errors.check_bool(f"{name}.anneal_learning_rate", anneal_learning_rate)
        errors.check_bool(f"{name}.normalize_observations", normalize_observations)
        errors.check_choice(f"{name}.reward_transform", reward_transform, ("none", "sign", "scale"))
        if bonus is not None and not isinstance(bonus, RndBonus):
            raise errors.refuse(f"{name}.bonus", bonus, "None or an RndBonus: @RndBonus() in gin")

        time_step_spec, action_spec = tensor_spec.from_spec((time_step_spec, action_spec))
        self._actions = distributions.distribution_for(action_spec)
        self._num_values = 1 if bonus is None else 2
        self.network = make_network(
            f"{name}.network", network, time_step_spec.observation, action_spec, self._num_values
        )
        self.normalizer = None
        if normalize_observations:
            normalizer = ObservationNormalizer(self.network.input_tensor_spec, limit=10.0)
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
        self.bonus = bonus
        self._make_targets = TargetMaker(
            self.executor, bonus, gamma, gae_lambda, reward_transform, normalize_advantages
        )
        footprints = [
            measure_footprint(
                lambda inputs: sampling.forward(*inputs),
                (time_step_spec.observation, time_step_spec.step_type, self.network.state_spec),
            )
        ]
        if bonus is not None:
            bonus.build(time_step_spec.observation, self.executor)
            footprints.append(bonus.footprint)
        predictor = bonus.predictor.trainable_weights if bonus is not None else []
        self.learned_variables = [*self.network.trainable_weights, *predictor]
        self.num_weights = sum(variable.shape.num_elements() for variable in self.learned_variables)
        self.bytes_per_sample = max(footprint.bytes_per_sample for footprint in footprints)
        self.suits_xla = all(f.is_dense for f in footprints) and not replicas.is_distributed
        if chunk_size is None:
            fitting = max(16, min(_CHUNK_BYTES // self.bytes_per_sample, 4096))
            chunk_size = 2 ** (fitting.bit_length() - 1)
        self.executor.chunk_size = errors.check_int(f"{name}.chunk_size", chunk_size)
        self._random = RandomStream()

    # What a subclass provides.

    @abc.abstractmethod
    def _policy_terms(
        self, log_prob: tf.Tensor, old_log_prob: tf.Tensor, advantage: tf.Tensor
    ) -> Metrics:
        """Per-sample `policy_loss`, and any diagnostics of it."""

    @abc.abstractmethod
    def _update(self, experience: trajectory.Trajectory, weights: tf.Tensor | None) -> Metrics:
        """`_make_targets`, the optimisation, then `_finish`."""

    # What the training loop uses.

    def update(self, experience: trajectory.Trajectory, progress: float = 0.0) -> dict[str, float]:
        """`train`, driven from Python so that it can be interrupted. `progress` is in [0, 1]."""
        if self._anneal:
            self._annealing.assign(1.0 - progress)
        metrics = {name: float(value) for name, value in self._learn(experience, None).items()}
        self.optimizer.raise_if_failing()
        if self.bonus is not None:
            self.bonus.optimizer.raise_if_failing()
        return metrics

    def warm_up(self, experience: trajectory.Trajectory) -> None:
        """Takes a rollout of `warm_up_policy` into the observation moments."""
        self._merge_observations(experience)
        if self.bonus is not None:
            self.bonus.warm_up(experience)

    def check_rollout_shape(self, num_envs: int, length: int) -> None:
        """Raises `ConfigError` if rollouts of this shape cannot be trained on."""

    def state_variables(self) -> dict[str, tf.Variable]:
        """Everything needed to go on. The names are part of the checkpoint format."""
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

    def _train(self, experience: Any, weights: tf.Tensor | None) -> tf_agent.LossInfo:
        experience = self._as_trajectory(experience)
        context = tf.distribute.get_replica_context()
        if context is not None and self.executor.replicas.is_distributed:
            metrics = context.merge_call(self._learn_across_replicas, (experience, weights))
            # Learner adds up what the replicas return.
            metrics = {name: x / context.num_replicas_in_sync for name, x in metrics.items()}
        else:
            metrics = self._learn(experience, weights)
        return tf_agent.LossInfo(metrics["loss"], metrics)

    def _loss(
        self, experience: Any, weights: tf.Tensor | None, training: bool
    ) -> tf_agent.LossInfo:
        experience = self._as_trajectory(experience)
        targets, _, metrics = self._make_targets(experience, weights, learn=False)
        rows = minibatches.all_rows(experience.step_type)
        rows = rows if self.network.state_spec else tf.reshape(rows, [-1])
        metrics |= means(self.executor.sum(self._loss_sums, rows, experience, targets, training))
        return tf_agent.LossInfo(metrics["loss"], metrics)

    # The frame of an update.

    def _learn(self, experience: trajectory.Trajectory, weights: tf.Tensor | None) -> Metrics:
        self._make_targets.make_ready(experience)
        return self._update(experience, weights)

    def _learn_across_replicas(self, strategy: Any, experience: Any, weights: Any) -> Metrics:
        """Joins the local replicas' environments. The executor then shares out each chunk."""

        def join(value: Any) -> Any:
            parts = strategy.experimental_local_results(value)
            return parts[0] if value is None or parts[0].shape.rank == 0 else tf.concat(parts, 0)

        return self._learn(*tf.nest.map_structure(join, (experience, weights)))

    def _fused(
        self, stage: Callable[..., Any], experience: trajectory.Trajectory, *args: Any
    ) -> Any:
        """Runs a stage as one XLA call if it is small enough, and else piece by piece."""
        if tf.executing_eagerly() and self.suits_xla:
            samples = experience.step_type.shape.num_elements() * self.passes_per_update
            if samples * self.num_weights < _FUSED_WORK:
                return self.executor.call(stage, experience, *args, use_xla=True)
        return stage(experience, *args)

    def _finish(
        self, experience: trajectory.Trajectory, novelty: Novelty | None, *schedule: int
    ) -> Metrics:
        """Trains the predictor, and only now moves the moments that collection used."""
        self._merge_observations(experience)
        self.executor.call(self._count_update)
        if self.bonus is None or novelty is None:
            return {}
        return {"predictor_loss": self.bonus.train(experience, novelty, *schedule)}

    def _count_update(self) -> None:
        self.train_step_counter.assign_add(1)

    def _merge_observations(self, experience: trajectory.Trajectory) -> None:
        if self.normalizer is not None:
            rows = self.executor.call(minibatches.flat_rows, experience.step_type)
            sums = self.executor.sum(self._observation_sums, rows, experience)
            self.executor.call(self.normalizer.merge, sums)

    def _observation_sums(self, rows: tf.Tensor, experience: trajectory.Trajectory) -> Any:
        assert self.normalizer is not None
        return self.normalizer.sums(minibatches.pick(experience.observation, rows), rows >= 0)

    # Passes over one chunk.

    def _forward(
        self, rows: tf.Tensor, experience: trajectory.Trajectory, training: bool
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
        self, rows: tf.Tensor, experience: trajectory.Trajectory, targets: Targets, training: bool
    ) -> Metrics:
        """Weighted sums of the loss and its diagnostics, and the `weight` to divide them by."""
        parameters, values = self._forward(rows, experience, training)
        action, old_parameters, advantage, returns = minibatches.pick(
            (experience.action, experience.policy_info["parameters"], *targets[1:]), rows
        )
        new, old = (self._actions.log_prob(p, action) for p in (parameters, old_parameters))
        terms = self._policy_terms(new, old, advantage)
        terms["entropy"] = self._actions.entropy(parameters)
        terms["kl"] = self._actions.kl(old_parameters, parameters)
        terms["value_loss"] = tf.reduce_sum(tf.square(values - returns), -1)
        terms["loss"] = (
            terms["policy_loss"]
            + self._value_weight * terms["value_loss"]
            - self._entropy_weight * terms["entropy"]
        )
        return weighted_sums(terms, minibatches.pick_weights(targets.weights, rows))

    def _gradient_sums(
        self, rows: tf.Tensor, experience: trajectory.Trajectory, targets: Targets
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


def weighted_sums(terms: Metrics, weights: tf.Tensor) -> Metrics:
    sums = {name: tf.reduce_sum(weights * term) for name, term in terms.items()}
    return sums | {"weight": tf.reduce_sum(weights)}


def means(sums: Metrics) -> Metrics:
    """Undoes `weighted_sums`."""
    return {k: tf.math.divide_no_nan(v, sums["weight"]) for k, v in sums.items() if k != "weight"}
