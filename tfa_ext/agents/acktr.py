"""ACKTR (Wu et al. 2017): A2C's loss, optimised by K-FAC in a trust region."""

from typing import Any

import gin
import tensorflow as tf
import tf_keras
from tf_agents.trajectories import trajectory

from tfa_ext import errors
from tfa_ext.agents.on_policy import OnPolicyAgent, means, weighted_sums
from tfa_ext.agents.targets import Metrics, Targets
from tfa_ext.bonuses.rnd import RndBonus
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import dim
from tfa_ext.compute.first_order import FirstOrder
from tfa_ext.compute.random_stream import substream
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.supervision import phases

_KL_SAMPLES = 64  # rows on which each update's KL is measured


@gin.configurable(denylist=["time_step_spec", "action_spec", "train_step_counter"])
class AcktrAgent(OnPolicyAgent):
    """ACKTR, or A2C. `train` makes one step on a `[B, T + 1]` trajectory of `collect_policy`.

    Args:
        time_step_spec: Of the environment.
        action_spec: One bounded integer spec, or one float spec.
        network: A feed-forward network with the outputs of `ActorCriticNetwork`, or a callable
            that makes one from `(observation_spec, action_spec, num_values)`.
        optimizer: None is `Kfac(network)`. Also a `Kfac` built on `network`, a callable that makes
            one from the network, or a Keras 2 optimiser, which makes this agent A2C.
        bonus: An `RndBonus`, or None for no exploration bonus.
        gamma: The discount of the extrinsic return.
        gae_lambda: 1 gives n-step returns.
        entropy_coefficient: The weight of the entropy bonus.
        value_coefficient: The weight of each head's mean squared error.
        value_fisher_scale: The critic's share of the trust region: its error counts as a Gaussian
            with standard deviation 1 / `value_fisher_scale`.
        fisher_samples: About how many rows of each rollout enter the factors. None takes all.
        target_kl: With K-FAC, lowers the learning rate while the policy's measured KL is over twice
            this, and restores it while under half. None leaves steps to the predicted KL alone.
        normalize_observations: Whether to standardise the policy's inputs. Images never are.
        normalize_advantages: Whether to standardise advantages over the rollout.
        reward_transform: 'none', 'sign', or 'scale' to divide by the return's running deviation.
        anneal_learning_rate: Whether `train_eval` lowers the rate linearly to zero at its budget.
        chunk_size: Samples that become floats at once. It changes memory and speed, not results.
        train_step_counter: Counts calls of `train`. None makes one.
    """

    def __init__(
        self,
        time_step_spec: Any,
        action_spec: Any,
        *,
        network: Any = None,
        optimizer: Any = None,
        bonus: RndBonus | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        entropy_coefficient: float = 0.01,
        value_coefficient: float = 0.5,
        value_fisher_scale: float = 2.0,
        fisher_samples: int | None = None,
        target_kl: float | None = None,
        normalize_observations: bool = True,
        normalize_advantages: bool = False,
        reward_transform: str = "none",
        anneal_learning_rate: bool = False,
        chunk_size: int | None = None,
        train_step_counter: tf.Variable | None = None,
    ) -> None:
        self._value_fisher_scale = errors.check_float(
            "AcktrAgent.value_fisher_scale", value_fisher_scale, low_open=True
        )
        if fisher_samples is not None:
            fisher_samples = errors.check_int("AcktrAgent.fisher_samples", fisher_samples)
        if target_kl is not None:
            errors.check_float("AcktrAgent.target_kl", target_kl, low_open=True)
        self.fisher_samples, self._target_kl = fisher_samples, target_kl
        super().__init__(
            "AcktrAgent",
            time_step_spec,
            action_spec,
            network=network,
            bonus=bonus,
            gamma=gamma,
            gae_lambda=gae_lambda,
            entropy_coefficient=entropy_coefficient,
            value_coefficient=value_coefficient,
            normalize_observations=normalize_observations,
            normalize_advantages=normalize_advantages,
            reward_transform=reward_transform,
            anneal_learning_rate=anneal_learning_rate,
            chunk_size=chunk_size,
            train_step_counter=train_step_counter,
        )
        if self.network.state_spec:
            raise errors.ConfigError(
                "ACKTR has no recurrent blocks. Use a feed-forward network, or RND-PPO.",
                "AcktrAgent.network",
                "ActorCriticNetwork.recurrent",
            )
        self.optimizer = _make_optimizer(optimizer, self.network)
        self._kl_brake = tf.Variable(1.0, trainable=False, name="kl_brake")

    def state_variables(self) -> dict[str, tf.Variable]:
        return super().state_variables() | {"kl_brake": self._kl_brake}

    def _learning_rate_scale(self) -> tf.Tensor:
        return super()._learning_rate_scale() * (self._kl_brake if self._target_kl else 1.0)

    def _policy_terms(
        self, log_prob: tf.Tensor, old_log_prob: tf.Tensor, advantage: tf.Tensor
    ) -> Metrics:
        return {"policy_loss": -advantage * log_prob}

    def _update(self, experience: trajectory.Trajectory, weights: tf.Tensor | None) -> Metrics:
        executor = self.executor
        targets, novelty, gradients, weight, metrics = self._fused(
            self._gradients, experience, weights
        )
        if isinstance(self.optimizer, Kfac):
            fisher_rows, kl_rows, noise = executor.call(self._draw, experience.step_type)
            sums = executor.sum(self._factor_sums, fisher_rows, experience, targets, noise)
            executor.call(self.optimizer.update_factors, sums)
            with phases.phase("invert"):
                executor.call(self.optimizer.refresh_inverses)
            metrics |= executor.call(self._apply, gradients, weight)
            metrics |= self._fused(self._measure_kl, experience, kl_rows, targets)
            if self._target_kl is not None:
                executor.call(self._adapt_rate, metrics["kl"], self._target_kl)
        else:
            use_xla = self.optimizer.suits_xla
            metrics |= executor.call(self._apply, gradients, weight, use_xla=use_xla)
        return metrics | self._fused(self._finish, experience, novelty)

    def _gradients(self, experience: trajectory.Trajectory, weights: tf.Tensor | None) -> Any:
        targets, novelty, metrics = self._make_targets(experience, weights)
        rows = self.executor.call(minibatches.flat_rows, experience.step_type)
        gradients, sums = self.executor.sum(self._gradient_sums, rows, experience, targets)
        metrics |= self.executor.call(means, sums)
        del metrics["kl"]  # zero before the step; with K-FAC it is measured after
        return targets, novelty, gradients, sums["weight"], metrics

    def _draw(self, step_type: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """Rows for the factors, rows for the KL, and each row's value noise and patch seed."""
        replicas, seed = self.executor.replicas, self._random.next_seed()
        shape = [dim(step_type, 0) * replicas.num_workers, dim(step_type, 1)]
        total = shape[0] * (shape[1] - 1)

        def sample(stream: int, count: Any) -> tf.Tensor:
            own = substream(seed, stream)
            return minibatches.shuffled_samples(step_type, own, replicas, 1, count / total)[0]

        fisher_rows, kl_rows = sample(0, self.fisher_samples or total), sample(1, _KL_SAMPLES)
        noise = (
            tf.random.stateless_normal([*shape, self._num_values], substream(seed, 2)),
            tf.random.stateless_uniform(shape, substream(seed, 3), 0, 2**31 - 1, tf.int32),
        )
        return fisher_rows, kl_rows, tuple(map(replicas.own_share, noise))

    def _factor_sums(
        self, rows: tf.Tensor, experience: trajectory.Trajectory, targets: Targets, noise: Any
    ) -> Any:
        action, (value_noise, seeds) = minibatches.pick((experience.action, noise), rows)

        def sampled_log_likelihood() -> tf.Tensor:
            # On-policy actions are samples of the policy. For a Gaussian around the value, the
            # log-likelihood of a sample has the gradient of scale × noise × value.
            parameters, values = self._forward(rows, experience, training=True)
            critic = self._value_fisher_scale * tf.reduce_sum(value_noise * values, -1)
            return self._actions.log_prob(parameters, action) + critic

        weights = minibatches.pick_weights(targets.weights, rows)
        return self.optimizer.factor_sums(sampled_log_likelihood, weights, seeds)

    def _measure_kl(
        self, experience: trajectory.Trajectory, rows: tf.Tensor, targets: Targets
    ) -> Metrics:
        return self.executor.call(
            means, self.executor.sum(self._kl_sums, rows, experience, targets)
        )

    def _adapt_rate(self, kl: tf.Tensor, target: float) -> None:
        """The rule of Wu et al. for continuous control, where K-FAC predicts the KL worst."""
        factor = tf.where(kl > 2 * target, 1 / 1.5, tf.where(kl < target / 2, 1.5, 1.0))
        self._kl_brake.assign(tf.clip_by_value(self._kl_brake * factor, 1e-4, 1.0))

    def _kl_sums(
        self, rows: tf.Tensor, experience: trajectory.Trajectory, targets: Targets
    ) -> Metrics:
        """How far the step moved the policy, and the critic. The trust region bounds their sum."""
        parameters, values = self._forward(rows, experience, training=False)
        old = minibatches.pick(experience.policy_info, rows)
        moved = self._value_fisher_scale * (values - old["values"])
        terms = {
            "kl": self._actions.kl(old["parameters"], parameters),
            "value_kl": 0.5 * tf.reduce_sum(tf.square(moved), -1),
        }
        return weighted_sums(terms, minibatches.pick_weights(targets.weights, rows))


def _make_optimizer(optimizer: Any, network: Any) -> Kfac | FirstOrder:
    if isinstance(optimizer, tf_keras.optimizers.Optimizer):
        return FirstOrder(optimizer, network.trainable_weights, "AcktrAgent.optimizer")
    if optimizer is None or callable(optimizer):
        optimizer = (optimizer or Kfac)(network)
    if not isinstance(optimizer, Kfac):
        wanted = "None for K-FAC, or a Keras 2 optimiser such as @RMSprop() for A2C"
        raise errors.refuse("AcktrAgent.optimizer", optimizer, wanted)
    return optimizer
