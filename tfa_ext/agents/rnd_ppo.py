"""PPO (Schulman et al. 2017) with the RND bonus (Burda et al. 2018)."""

from typing import NamedTuple

import gin
import tensorflow as tf
import tf_keras
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec

from tfa_ext import console, errors
from tfa_ext.agents import losses
from tfa_ext.agents.actor_critic import ActorCriticAgent, Samples
from tfa_ext.agents.imitation import Imitator, SelfImitation
from tfa_ext.agents.schedule import Points
from tfa_ext.bonuses.base import Bonus, Novelty
from tfa_ext.bonuses.rnd import RndBonus
from tfa_ext.compute import first_order, minibatches
from tfa_ext.compute.executor import Metrics, add, repeat
from tfa_ext.networks.factory import NetworkLike
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.state import State, nest_state

_SUMMED = ("loss", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "weight")


class _Tally(NamedTuple):
    """How an update stands after some of its minibatches."""

    sums: Metrics
    last_step: Metrics
    steps: tf.Tensor
    has_stopped: tf.Tensor  # at the target KL


@gin.configurable(denylist=["time_step_spec", "action_spec", "train_step_counter"])
class RndPpoAgent(ActorCriticAgent):
    """RND-PPO. `train` takes a `[B, T + 1]` trajectory of `collect_policy` and runs every epoch.

    Row b of successive trajectories must be the same environment.

    Args:
        time_step_spec: Of the environment.
        action_spec: One bounded integer spec, or one float spec.
        use_rnd: False is plain PPO, without any bonus.
        use_rnns: Whether the default network has a GRU.
        network: A network with the outputs of `ActorCriticNetwork`, or a callable that makes one
            from `(observation_spec, action_spec, num_values)`, such as a `NetworkPair`.
        optimizer: A Keras 2 optimiser. None is Adam, set by the gin name `Adam`.
        bonus: Any `Bonus`. None makes an `RndBonus`.
        imitation: A `SelfImitation`, to replay the way to rare rewards. None does not.
        num_epochs: Passes over each rollout.
        num_minibatches: Gradient steps per pass.
        clip_ratio: How far the probability ratio may leave 1.
        target_kl: Ends an update at the first minibatch whose KL from the collecting policy is
            above this, without its step. None runs every epoch.
        value_clipping: How far a value may move from the collected one and still gain by it.
        gamma: The discount of the extrinsic return.
        gae_lambda: Of both returns.
        entropy_coefficient: The weight of the entropy bonus.
        value_coefficient: The weight of each head's mean squared error.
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

    optimizer: first_order.FirstOrder

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        *,
        use_rnd: bool = True,
        use_rnns: bool = False,
        network: NetworkLike = None,
        optimizer: tf_keras.optimizers.Optimizer | None = None,
        bonus: Bonus | None = None,
        imitation: SelfImitation | None = None,
        num_epochs: int = 4,
        num_minibatches: int = 4,
        clip_ratio: float = 0.2,
        target_kl: float | None = None,
        value_clipping: float | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        entropy_coefficient: float = 0.001,
        value_coefficient: float = 0.5,
        normalize_observations: bool = True,
        pixels: StandardizedPixels | None = None,
        normalize_advantages: bool = True,
        reward_transform: str = "none",
        anneal_learning_rate: bool = False,
        entropy_schedule: Points = None,
        bonus_schedule: Points = None,
        chunk_size: int | None = None,
        train_step_counter: tf.Variable | None = None,
    ) -> None:
        self._num_epochs = errors.check_int("RndPpoAgent.num_epochs", num_epochs)
        self._num_minibatches = errors.check_int("RndPpoAgent.num_minibatches", num_minibatches)
        self._clip_ratio = errors.check_float("RndPpoAgent.clip_ratio", clip_ratio, low_open=True)
        self._target_kl, self._value_clipping = (
            None if value is None else errors.check_float(setting, value, low_open=True)
            for setting, value in (
                ("RndPpoAgent.target_kl", target_kl),
                ("RndPpoAgent.value_clipping", value_clipping),
            )
        )
        self.passes_per_update = self._num_epochs
        if not errors.check_bool("RndPpoAgent.use_rnd", use_rnd):
            if bonus is not None:
                console.warn(f"Notice: use_rnd is off, so {type(bonus).__name__} is left out.")
            bonus = None
        elif bonus is None:
            bonus = RndBonus()
        super().__init__(
            "RndPpoAgent",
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
        self.optimizer = first_order.FirstOrder(
            first_order.adam() if optimizer is None else optimizer,
            self.network.trainable_weights,
            "RndPpoAgent.optimizer",
        )
        self.imitator = None if imitation is None else Imitator(imitation, self, gamma, pixels)

    def check_rollout_shape(self, num_envs: int, length: int) -> None:
        if self.network.state_spec:
            minibatches.check_sequence_minibatches(num_envs, self._num_minibatches)
        samples = num_envs * length * self.executor.replicas.num_workers
        if samples < self._num_minibatches:
            wanted = f"at most the {samples} samples of a rollout"
            raise errors.refuse("RndPpoAgent.num_minibatches", self._num_minibatches, wanted)

    def policy_loss(
        self, log_prob: tf.Tensor, old_log_prob: tf.Tensor, advantage: tf.Tensor
    ) -> tf.Tensor:
        """Each sample's policy loss `[N]`, from three tensors `[N]`. A subclass may override it."""
        ratio = losses.probability_ratio(log_prob, old_log_prob)
        return losses.clipped_surrogate(ratio, advantage, self._clip_ratio)

    def _listed_state(self) -> State:
        return super()._listed_state() | nest_state(clips=self.imitator and self.imitator.clips)

    def _update(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        bonus = self.bonus_runner
        novelty = bonus.score(experience) if bonus else None
        metrics = self.executor.fused(self._optimize, experience, weights, novelty)
        if self.imitator:
            metrics |= self.imitator.learn(experience, weights)
        if bonus and novelty:
            metrics |= bonus.train(experience, novelty, self._num_epochs, self._num_minibatches)
        return metrics

    def _optimize(
        self, experience: Trajectory, weights: tf.Tensor | None, novelty: Novelty | None
    ) -> Metrics:
        executor = self.executor
        targets, metrics = self._make_targets(experience, weights, novelty)

        until = None if self._target_kl is None else lambda tally: tally.has_stopped

        def epoch(_: tf.Tensor, tally: _Tally) -> _Tally:
            batches = executor.call(self._shuffle, experience.step_type)

            def minibatch(i: tf.Tensor, tally: _Tally) -> _Tally:
                gradients, sums = executor.sum(self._gradient_sums, batches[i], experience, targets)
                tally = executor.call(self._count, tally, sums)

                def step() -> _Tally:
                    use_xla = self.optimizer.suits_xla
                    last = executor.call(self._apply, gradients, sums["weight"], use_xla=use_xla)
                    return tally._replace(last_step=last)

                return tf.cond(tally.has_stopped, lambda: tally, step) if until else step()

            return repeat(self._num_minibatches, minibatch, tally, until=until)

        zero = tf.zeros([])
        last_step = dict.fromkeys(("gradient_norm", "skipped_steps"), zero)
        tally = _Tally(dict.fromkeys(_SUMMED, zero), last_step, zero, tf.constant(False))
        tally = repeat(self._num_epochs, epoch, tally, until=until)
        self._merge_observations(experience)
        metrics |= executor.call(losses.means, tally.sums) | tally.last_step
        return metrics | ({"gradient_steps": tally.steps} if until else {})

    def _count(self, tally: _Tally, sums: Metrics) -> _Tally:
        """Takes in a minibatch, and decides whether its step is made."""
        tally = tally._replace(sums=add(tally.sums, sums))
        if self._target_kl is None:
            return tally
        # The first step is always made, or rounding alone could keep a run from learning.
        is_over = (sums["kl"] > self._target_kl * sums["weight"]) & (tally.steps > 0)
        return tally._replace(
            steps=tally.steps + tf.cast(~is_over, tf.float32), has_stopped=is_over
        )

    def _loss_terms(self, samples: Samples) -> Metrics:
        policy_loss = self.policy_loss(samples.log_prob, samples.old_log_prob, samples.advantage)
        if policy_loss.shape.rank != 1:
            raise errors.ConfigError(
                f"{type(self).__name__}.policy_loss returned shape {policy_loss.shape}. Return one "
                "loss for each sample; the agent takes their mean."
            )
        if self._value_clipping is None:
            value_loss = losses.value_error(samples.values, samples.returns)
        else:
            value_loss = losses.clipped_value_error(
                samples.values, samples.old_values, samples.returns, self._value_clipping
            )
        loss = (
            policy_loss + self._value_weight * value_loss - self._entropy_weight() * samples.entropy
        )
        ratio = losses.probability_ratio(samples.log_prob, samples.old_log_prob)
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": samples.entropy,
            "kl": samples.kl,
            "clip_fraction": losses.is_clipped(ratio, self._clip_ratio),
        }

    def _shuffle(self, step_type: tf.Tensor) -> tf.Tensor:
        recurrent = self.network.state_spec
        shuffle = minibatches.shuffled_sequences if recurrent else minibatches.shuffled_samples
        seed = self._random.next_seed()
        return shuffle(step_type, seed, self.executor.replicas, self._num_minibatches)
