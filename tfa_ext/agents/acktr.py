"""ACKTR (Wu et al. 2017): A2C's loss, optimised by K-FAC in a trust region."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import gin
import tensorflow as tf
import tf_keras
from tf_agents.networks.network import Network
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec

from tfa_ext import errors
from tfa_ext.agents import losses
from tfa_ext.agents.actor_critic import ActorCriticAgent, Samples
from tfa_ext.agents.schedule import Points
from tfa_ext.agents.targets import Targets
from tfa_ext.bonuses.base import Bonus, Novelty
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, dim
from tfa_ext.compute.first_order import FirstOrder, gradients_of
from tfa_ext.compute.random_stream import substream
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.networks.factory import NetworkLike
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.state import State
from tfa_ext.supervision import phases

OptimizerLike: TypeAlias = Kfac | Callable[[Network], Kfac] | tf_keras.optimizers.Optimizer | None
_Noise = tuple[tf.Tensor, tf.Tensor]  # each row's noise on the values, and its seed for patches


class _Rows(NamedTuple):
    """Some of a rollout. A recurrent network runs on all sequences, and `weights` pick the rows."""

    rows: tf.Tensor
    weights: tf.Tensor  # [B, T + 1]


@gin.configurable(denylist=["time_step_spec", "action_spec", "train_step_counter"])
class AcktrAgent(ActorCriticAgent):
    """ACKTR, or A2C. `train` makes one step on a `[B, T + 1]` trajectory of `collect_policy`.

    Args:
        time_step_spec: Of the environment.
        action_spec: One bounded integer spec, or one float spec.
        use_rnns: Whether the default network has a GRU.
        network: A network with the outputs of `ActorCriticNetwork`, or a callable that makes one
            from `(observation_spec, action_spec, num_values)`.
        optimizer: None is `Kfac(network)`. Also a `Kfac` built on `network`, a callable that makes
            one from the network, or a Keras 2 optimiser, which makes this agent A2C.
        bonus: Any `Bonus`, or None for no exploration bonus.
        gamma: The discount of the extrinsic return.
        gae_lambda: 1 gives n-step returns.
        entropy_coefficient: The weight of the entropy bonus.
        value_coefficient: The weight of each head's mean squared error.
        value_fisher_scale: The critic's share of the trust region: its error counts as a Gaussian
            with standard deviation 1 / `value_fisher_scale`.
        fisher_samples: About how many rows of each rollout enter the factors. Each measurement of
            the KL takes half as many. None takes all, and a third for each measurement.
        target_kl: With K-FAC, the measured KL of the policy plus the critic's that a step is sized
            to. None is half of `Kfac.kl_clip`.
        normalize_observations: Whether to standardise the policy's inputs, other than images.
        pixels: A `StandardizedPixels`. None divides images by 255.
        normalize_advantages: Whether to standardise advantages over the rollout.
        reward_transform: 'none', 'sign', or 'scale' to divide by the return's running deviation.
        anneal_learning_rate: Whether `train_eval` lowers the rate linearly to zero at its budget.
        entropy_schedule: Pairs of (share of the budget, factor on the entropy's weight), between
            which `train_eval` interpolates.
        bonus_schedule: The same for the bonus's `coefficient`.
        chunk_size: Samples that become floats at once. It changes memory and speed, not results.
        train_step_counter: Counts calls of `train`. None makes one.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        *,
        use_rnns: bool = False,
        network: NetworkLike = None,
        optimizer: OptimizerLike = None,
        bonus: Bonus | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        entropy_coefficient: float = 0.01,
        value_coefficient: float = 0.5,
        value_fisher_scale: float = 2.0,
        fisher_samples: int | None = None,
        target_kl: float | None = None,
        normalize_observations: bool = True,
        pixels: StandardizedPixels | None = None,
        normalize_advantages: bool = False,
        reward_transform: str = "none",
        anneal_learning_rate: bool = False,
        entropy_schedule: Points = None,
        bonus_schedule: Points = None,
        chunk_size: int | None = None,
        train_step_counter: tf.Variable | None = None,
    ) -> None:
        self._value_fisher_scale = errors.check_float(
            "AcktrAgent.value_fisher_scale", value_fisher_scale, low_open=True
        )
        if fisher_samples is not None:
            fisher_samples = errors.check_int("AcktrAgent.fisher_samples", fisher_samples)
        if target_kl is not None:
            target_kl = errors.check_float("AcktrAgent.target_kl", target_kl, low_open=True)
        self.fisher_samples, self._target_kl = fisher_samples, target_kl
        super().__init__(
            "AcktrAgent",
            time_step_spec,
            action_spec,
            use_rnns=use_rnns,
            network=network,
            bonus=bonus,
            gamma=gamma,
            gae_lambda=gae_lambda,
            entropy_coefficient=entropy_coefficient,
            value_coefficient=value_coefficient,
            normalize_observations=normalize_observations,
            pixels=pixels,
            normalize_advantages=normalize_advantages,
            reward_transform=reward_transform,
            anneal_learning_rate=anneal_learning_rate,
            entropy_schedule=entropy_schedule,
            bonus_schedule=bonus_schedule,
            chunk_size=chunk_size,
            train_step_counter=train_step_counter,
        )
        self.optimizer = _make_optimizer(optimizer, self.network)
        # Nothing reads it. It stays because every checkpoint of this agent has one.
        self._kl_brake = tf.Variable(1.0, trainable=False, name="kl_brake")

    def _update(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        executor, bonus = self.executor, self.bonus_runner
        novelty = bonus.score(experience) if bonus else None
        targets, gradients, weight, metrics = executor.fused(
            self._gradients, experience, weights, novelty
        )
        if isinstance(self.optimizer, Kfac):
            for_factors, for_kl, noise = executor.call(self._draw, experience.step_type, targets)
            sums = executor.sum(self._factor_sums, *for_factors, experience, noise)
            executor.call(self.optimizer.update_factors, sums)
            with phases.phase("invert"):
                executor.call(self.optimizer.refresh_inverses)
            stats = executor.call(self._apply, gradients, weight)
            metrics |= executor.fused(self._fit_step, experience, for_kl, stats)
        else:
            use_xla = self.optimizer.suits_xla
            metrics |= executor.call(self._apply, gradients, weight, use_xla=use_xla)
        if self.normalizer is not None:
            executor.fused(self._merge_observations, experience)
        if bonus and novelty:
            metrics |= bonus.train(experience, novelty)
        return metrics

    def _gradients(
        self, experience: Trajectory, weights: tf.Tensor | None, novelty: Novelty | None
    ) -> tuple[Targets, list[tf.Tensor], tf.Tensor, Metrics]:
        targets, metrics = self._make_targets(experience, weights, novelty)
        rows = self.executor.call(self._every_row, experience.step_type)
        gradients, sums = self.executor.sum(self._gradient_sums, rows, experience, targets)
        metrics |= self.executor.call(losses.means, sums)
        del metrics["kl"]  # zero before the step; with K-FAC it is measured after
        return targets, gradients, sums["weight"], metrics

    def _loss_terms(self, samples: Samples) -> Metrics:
        policy_loss = losses.policy_gradient(samples.log_prob, samples.advantage)
        value_loss = losses.value_error(samples.values, samples.returns)
        loss = (
            policy_loss + self._value_weight * value_loss - self._entropy_weight() * samples.entropy
        )
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": samples.entropy,
            "kl": samples.kl,
        }

    def _listed_state(self) -> State:
        return super()._listed_state() | {"kl_brake": self._kl_brake}

    def _draw(self, step_type: tf.Tensor, targets: Targets) -> tuple[_Rows, list[_Rows], _Noise]:
        """Rows for the factors, three separate sets for the KL, and each row's random numbers."""
        replicas, seed = self.executor.replicas, self._random.next_seed()
        shape = [dim(step_type, 0) * replicas.num_workers, dim(step_type, 1)]
        share = (self.fisher_samples or shape[0] * (shape[1] - 1)) / (shape[0] * (shape[1] - 1))

        def sample(stream: int, count: int, share: float) -> list[_Rows]:
            own = substream(seed, stream)
            drawn = tf.unstack(minibatches.shuffled_samples(step_type, own, replicas, count, share))
            if not self.network.state_spec:
                return [_Rows(rows, targets.weights) for rows in drawn]
            sequences = minibatches.all_rows(step_type)
            return [_Rows(sequences, minibatches.only(targets.weights, rows)) for rows in drawn]

        noise = (
            tf.random.stateless_normal([*shape, self._num_values], substream(seed, 2)),
            tf.random.stateless_uniform(shape, substream(seed, 3), 0, 2**31 - 1, tf.int32),
        )
        noise = tf.nest.map_structure(replicas.own_share, noise)
        # A step's derivatives come from all later ones, so a GRU's factors need every step.
        for_factors = sample(0, 1, 1.0 if self.network.state_spec else share)[0]
        return for_factors, sample(1, 3, 1.5 * share), noise

    def _factor_sums(
        self, rows: tf.Tensor, weights: tf.Tensor, experience: Trajectory, noise: _Noise
    ) -> dict[str, tf.Tensor]:
        action, (value_noise, seeds) = minibatches.pick((experience.action, noise), rows)

        def sampled_log_likelihood() -> tf.Tensor:
            # On-policy actions are samples of the policy. For a Gaussian around the value, the
            # log-likelihood of a sample has the gradient of scale × noise × value.
            parameters, values = self._forward(rows, experience, training=True)
            critic = self._value_fisher_scale * tf.reduce_sum(value_noise * values, -1)
            return self._actions.log_prob(parameters, action) + critic

        weights = minibatches.pick_weights(weights, rows)
        return self._kfac.factor_sums(sampled_log_likelihood, weights, seeds)

    @property
    def _kfac(self) -> Kfac:
        assert isinstance(self.optimizer, Kfac)
        return self.optimizer

    def _fit_step(self, experience: Trajectory, sets: list[_Rows], stats: Metrics) -> Metrics:
        """One set of rows corrects the step, another sizes it, and the third is only logged."""
        executor = self.executor

        def measure(rows: _Rows) -> Metrics:
            return executor.sum(self._kl_sums, *rows, experience)

        # The correction takes the KL for a quadratic, which it is not far beyond the target.
        stats = executor.call(self._resize, stats, measure(sets[0]))
        gradients, sums = executor.sum(self._kl_gradient_sums, *sets[0], experience)
        executor.call(self._correct, stats, gradients, sums["weight"])
        stats = executor.call(self._resize, stats, measure(sets[1]))
        return stats | executor.call(losses.means, measure(sets[2]))

    def _correct(self, stats: Metrics, gradient_sums: list[tf.Tensor], weight: tf.Tensor) -> None:
        gradients = [gradient * tf.math.reciprocal_no_nan(weight) for gradient in gradient_sums]
        self._kfac.correct_step(stats, zip(gradients, self.network.trainable_weights, strict=True))

    def _resize(self, stats: Metrics, sums: Metrics) -> Metrics:
        target = self._target_kl or self._kfac.target_kl
        kl = (sums["kl"] + sums["value_kl"]) / sums["weight"]
        return self._kfac.resize_step(stats, tf.where(sums["weight"] > 0, kl, target), target)

    def _kl_gradient_sums(
        self, rows: tf.Tensor, weights: tf.Tensor, experience: Trajectory
    ) -> tuple[list[tf.Tensor], Metrics]:
        with tf.GradientTape() as tape:
            sums = self._kl_sums(rows, weights, experience)
            total = sums["kl"] + sums["value_kl"]
        return gradients_of(tape, total, self.network.trainable_weights), sums

    def _kl_sums(self, rows: tf.Tensor, weights: tf.Tensor, experience: Trajectory) -> Metrics:
        """How far the step moved the policy, and the critic. The trust region bounds their sum."""
        parameters, values = self._forward(rows, experience, training=False)
        old = minibatches.pick(experience.policy_info, rows)
        terms = {
            "kl": self._actions.kl(old["parameters"], parameters),
            "value_kl": losses.critic_kl(old["values"], values, self._value_fisher_scale),
        }
        return losses.weighted_sums(terms, minibatches.pick_weights(weights, rows))


def _make_optimizer(optimizer: OptimizerLike, network: Network) -> Kfac | FirstOrder:
    if isinstance(optimizer, tf_keras.optimizers.Optimizer):
        return FirstOrder(optimizer, network.trainable_weights, "AcktrAgent.optimizer")
    if optimizer is None or callable(optimizer):
        optimizer = (optimizer or Kfac)(network)
    if not isinstance(optimizer, Kfac):
        wanted = "None for K-FAC, or a Keras 2 optimiser such as @RMSprop() for A2C"
        raise errors.refuse("AcktrAgent.optimizer", optimizer, wanted)
    return optimizer
