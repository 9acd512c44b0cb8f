"""What RND-PPO and ACKTR share: the policy, the returns, and the frame of an update."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.agents import data_converter, tf_agent
from tf_agents.networks import network as tfa_network
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import trajectory

from tfa_ext import errors, specs
from tfa_ext.agents import advantages, minibatches
from tfa_ext.agents.executor import Executor, dim
from tfa_ext.agents.policy import ActorCriticPolicy
from tfa_ext.agents.replicas import Replicas
from tfa_ext.agents.rnd_bonus import Novelty, RndBonus
from tfa_ext.networks import distributions, encoder
from tfa_ext.networks.actor_critic import ActorCriticNetwork
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.returns import ReturnScaler
from tfa_ext.state import nest_state, numbered, size_in_bytes

Metrics = dict[str, tf.Tensor]
_HEADS = ("extrinsic", "intrinsic")
_CHUNK_BYTES = 128 * 2**20  # gives the Nature CNN its fastest chunk, 256
_FUSED_WORK = 5e9  # weights × samples that one graph call gets through in about a second


class Targets(NamedTuple):
    """What the losses compare the network with, per row of the rollout."""

    weights: tf.Tensor  # [B, T + 1]; zero on boundary rows and the bootstrap column
    advantages: tf.Tensor  # [B, T + 1]
    returns: tf.Tensor  # [B, T + 1, heads]


class OnPolicyAgent(tf_agent.TFAgent):
    """An actor-critic that learns from `[B, T + 1]` trajectories of its own collect policy.

    The last row of a trajectory is only bootstrapped from. Subclasses give the policy loss and the
    optimisation, and set `optimizer`.
    """

    optimizer: Any
    passes_per_update = 1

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
        self._gamma = errors.check_float(f"{name}.gamma", gamma, 0, 1)
        self._gae_lambda = errors.check_float(f"{name}.gae_lambda", gae_lambda, 0, 1)
        self._entropy_weight = errors.check_float(
            f"{name}.entropy_coefficient", entropy_coefficient
        )
        self._value_weight = errors.check_float(f"{name}.value_coefficient", value_coefficient)
        self._standardize = errors.check_bool(f"{name}.normalize_advantages", normalize_advantages)
        self._anneal = errors.check_bool(f"{name}.anneal_learning_rate", anneal_learning_rate)
        errors.check_bool(f"{name}.normalize_observations", normalize_observations)
        self._reward_transform = errors.check_choice(
            f"{name}.reward_transform", reward_transform, ("none", "sign", "scale")
        )
        if bonus is not None and not isinstance(bonus, RndBonus):
            raise errors.refuse(f"{name}.bonus", bonus, "None or an RndBonus: @RndBonus() in gin")

        time_step_spec, action_spec = tensor_spec.from_spec((time_step_spec, action_spec))
        self._actions = distributions.distribution_for(action_spec)
        self._num_values = 1 if bonus is None else 2
        self.network = self._make_network(network, time_step_spec.observation, action_spec)
        self.normalizer = None
        if normalize_observations:
            normalizer = ObservationNormalizer(self.network.input_tensor_spec, limit=10.0)
            self.normalizer = normalizer if normalizer.state_variables() else None
        self._reward_scaler = ReturnScaler(gamma) if reward_transform == "scale" else None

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
        footprints = [
            measure_footprint(
                lambda inputs: sampling.forward(*inputs),
                (time_step_spec.observation, time_step_spec.step_type, self.network.state_spec),
            )
        ]
        if bonus is not None:
            bonus.build(time_step_spec.observation, self.executor)
            footprints.append(bonus.footprint)
        self.bytes_per_sample = max(footprint.bytes_per_sample for footprint in footprints)
        self.suits_xla = all(f.is_dense for f in footprints) and not replicas.is_distributed
        if chunk_size is None:
            fitting = max(16, min(_CHUNK_BYTES // self.bytes_per_sample, 4096))
            chunk_size = 2 ** (fitting.bit_length() - 1)
        self.executor.chunk_size = errors.check_int(f"{name}.chunk_size", chunk_size)

    # What a subclass provides.

    @abc.abstractmethod
    def _policy_terms(
        self, log_prob: tf.Tensor, old_log_prob: tf.Tensor, advantage: tf.Tensor
    ) -> Metrics:
        """Per-sample `policy_loss`, and any diagnostics of it."""

    @abc.abstractmethod
    def _update(self, experience: trajectory.Trajectory, weights: tf.Tensor | None) -> Metrics:
        """`_prepare`, the optimisation, then `_finish`."""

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
            reward_scaler=self._reward_scaler,
            bonus=self.bonus,
            optimizer=self.optimizer,
            train_step=self.train_step_counter,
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
        targets, _, metrics = self._prepare(experience, weights, learn=False)
        rows = minibatches.all_rows(experience.step_type)
        rows = rows if self.network.state_spec else tf.reshape(rows, [-1])
        metrics |= means(self.executor.sum(self._loss_sums, rows, experience, targets, training))
        return tf_agent.LossInfo(metrics["loss"], metrics)

    # The frame of an update.

    def _learn(self, experience: trajectory.Trajectory, weights: tf.Tensor | None) -> Metrics:
        if self.bonus is not None:
            self.bonus.make_ready(experience)
        if self._reward_scaler is not None:
            workers = self.executor.replicas.num_workers
            self.executor.call(self._reward_scaler.resize, dim(experience.step_type, 0) * workers)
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

    @functools.cached_property
    def num_weights(self) -> int:
        predictor = self.bonus.predictor.weights if self.bonus is not None else []
        return size_in_bytes([*self.network.weights, *predictor]) // 4

    def _prepare(
        self, experience: trajectory.Trajectory, weights: tf.Tensor | None, learn: bool = True
    ) -> tuple[Targets, Novelty | None, Metrics]:
        """Scores the rollout. With `learn` off, no variable changes."""
        executor = self.executor
        novelty = None if self.bonus is None else self.bonus.score_when_ready(experience, learn)
        if self._reward_scaler is not None and learn:
            steps = (experience.reward[:, :-1], ~experience.is_boundary()[:, :-1])
            everyones = map(executor.replicas.join_workers, steps)
            executor.call(self._reward_scaler.update, *everyones, True)
        bonus = None if novelty is None else novelty[:2]
        targets, sums = executor.call(self._targets, experience, weights, bonus)
        sums = executor.replicas.sum_over_workers(sums)
        targets, metrics = executor.call(self._standardized, targets, sums)
        return targets, novelty, metrics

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

    def _targets(
        self, experience: trajectory.Trajectory, weights: tf.Tensor | None, bonus: Any
    ) -> tuple[Targets, dict[str, tf.Tensor]]:
        """Returns the targets, and `[count, sum, sum of squares]` of some quantities."""
        values = experience.policy_info["values"]
        rewards = experience.reward[:, :-1]
        if self._reward_transform == "sign":
            rewards = tf.sign(rewards)
        elif self._reward_scaler is not None:
            rewards = self._reward_scaler.scale(rewards)
        per_head = [
            advantages.episodic_advantages(
                experience, rewards, values[..., 0], self._gamma, self._gae_lambda
            )
        ]
        watched = {"advantage": per_head[0]}
        if self.bonus is not None:
            watched["bonus_raw"], watched["bonus_scaled"] = bonus
            per_head.append(
                advantages.continuing_advantages(
                    experience, bonus[1], values[..., 1], self.bonus.gamma, self._gae_lambda
                )
            )
            watched["advantage"] = (
                self.bonus.extrinsic_coefficient * per_head[0]
                + self.bonus.coefficient * per_head[1]
            )
        returns = tf.stack(per_head, -1) + values[:, :-1]
        for head, name in enumerate(_HEADS[: self._num_values]):
            watched[f"{name}_error"], watched[f"{name}_return"] = per_head[head], returns[..., head]

        row_weights = tf.cast(~experience.is_boundary(), tf.float32)
        if weights is not None:
            weights = tf.cast(weights, tf.float32)
            row_weights *= weights[:, None] if weights.shape.rank == 1 else weights
        row_weights = row_weights[:, :-1]
        wide = tf.cast(row_weights, tf.float64)
        sums = {}
        for name, quantity in watched.items():
            x = tf.cast(quantity, tf.float64)
            sums[name] = tf.reduce_sum(tf.stack([wide, wide * x, wide * x * x]), [1, 2])
        targets = (row_weights, watched["advantage"], returns)
        return Targets(*map(minibatches.with_bootstrap_column, targets)), sums

    def _standardized(
        self, targets: Targets, sums: dict[str, tf.Tensor]
    ) -> tuple[Targets, Metrics]:
        mean, variance = {}, {}
        for name, triple in sums.items():
            first, second = tf.unstack(tf.math.divide_no_nan(triple[1:], triple[0]))
            mean[name], variance[name] = first, tf.maximum(second - first * first, 0.0)
        metrics = {name: mean[name] for name in ("bonus_raw", "bonus_scaled") if name in mean}
        for name in _HEADS[: self._num_values]:
            total = variance[f"{name}_return"]
            explained = tf.math.divide_no_nan(total - variance[f"{name}_error"], total)
            metrics[f"explained_variance_{name}"] = explained
        if self._standardize:
            centred = tf.cast(targets.advantages, tf.float64) - mean["advantage"]
            scaled = centred / (tf.sqrt(variance["advantage"]) + 1e-8)
            targets = targets._replace(advantages=tf.cast(scaled, tf.float32))
        return targets, {name: tf.cast(x, tf.float32) for name, x in metrics.items()}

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
        log_probs = (self._actions.log_prob(p, action) for p in (parameters, old_parameters))
        terms = self._policy_terms(*log_probs, advantage)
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

    def _make_network(self, network: Any, observation_spec: Any, action_spec: Any) -> Any:
        setting = f"{self.name}.network"
        if not isinstance(network, tfa_network.Network):
            if network is not None and not callable(network):
                raise errors.refuse(setting, network, "a network, or a callable that makes one")
            make = ActorCriticNetwork if network is None else network
            network = make(_network_input_spec(observation_spec), action_spec, self._num_values)
        outputs = network.create_variables(observation_spec)
        wanted = [[self._actions.num_parameters], [self._num_values]]
        if [getattr(output, "shape", None) for output in tf.nest.flatten(outputs)] != wanted:
            raise errors.ConfigError(
                f"{setting} must return (distribution parameters {wanted[0]}, values {wanted[1]}) "
                f"per observation, but returns {outputs}. Set its num_values to {wanted[1][0]}, or "
                "wrap a stock actor and value network in NetworkPair.",
                setting,
            )
        return network


def weighted_sums(terms: Metrics, weights: tf.Tensor) -> Metrics:
    sums = {name: tf.reduce_sum(weights * term) for name, term in terms.items()}
    return sums | {"weight": tf.reduce_sum(weights)}


def means(sums: Metrics) -> Metrics:
    """Undoes `weighted_sums`."""
    return {k: tf.math.divide_no_nan(v, sums["weight"]) for k, v in sums.items() if k != "weight"}


def _network_input_spec(observation_spec: Any) -> Any:
    """Images stay uint8, masks and `Discrete` values stay as they are, and the rest is float."""
    spec = tf.nest.map_structure(
        lambda leaf: leaf if specs.is_image(leaf) else encoder.float_spec(leaf), observation_spec
    )
    if isinstance(spec, dict) and specs.ACTION_MASK in spec:
        spec[specs.ACTION_MASK] = observation_spec[specs.ACTION_MASK]
    return spec
