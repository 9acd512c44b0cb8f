"""RND-PPO behind the constructor, the losses and the summaries of TF-Agents' `PPOClipAgent`."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import gin
import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import compat, errors
from tfa_ext.agents.rnd_ppo import PpoSettings, RndPpoAgent
from tfa_ext.agents.stock_keywords import SET_BY, StockKeywords
from tfa_ext.compute.executor import Metrics
from tfa_ext.keywords import configurable
from tfa_ext.learning import prepared
from tfa_ext.learning.model import Model


class PpoLosses(NamedTuple):
    """The `extra` of a `LossInfo`, as stock PPO names it. Each loss includes its coefficient."""

    policy_gradient_loss: tf.Tensor
    value_estimation_loss: tf.Tensor
    l2_regularization_loss: tf.Tensor
    entropy_regularization_loss: tf.Tensor
    kl_penalty_loss: tf.Tensor
    clip_fraction: tf.Tensor


_STOCK = list(inspect.signature(StockKeywords).parameters)
_OURS = [x.name for x in dataclasses.fields(PpoSettings)]


@configurable(StockKeywords)
class RndPpoClipAgent(RndPpoAgent):
    """Takes the place of `PPOClipAgent` or `PPOAgent`. docs/tf_agents.md maps the keywords.

    It also takes those keywords of `RndPpoAgent` that have no stock name, such as `bonus`.
    """

    def __init__(
        self, time_step_spec: TimeStep, action_spec: NestedSpec, *args: Any, **keywords: Any
    ) -> None:
        ours = {k: keywords.pop(k) for k in _OURS if k in keywords and k not in _STOCK}
        for name in SET_BY.keys() & {*ours, *gin.get_bindings(RndPpoAgent, False)}:
            raise errors.ConfigError(
                f"RndPpoClipAgent does not read RndPpoAgent's {name}. Set its own {SET_BY[name]}."
            )
        self._stock = stock = StockKeywords(*args, **keywords)
        super().__init__(time_step_spec, action_spec, **stock.translated(), **ours)
        self._name = stock.name or type(self).__name__
        self.update_normalizers_in_train = stock.update_normalizers_in_train
        self._compute_value_and_advantage_in_train = stock.compute_value_and_advantage_in_train
        if not stock.use_td_lambda_return:
            self._targets.critic_lambda = 1.0
        if stock.policy_l2_reg or stock.value_function_l2_reg or stock.shared_vars_l2_reg:
            self.network.add_loss(self._l2_loss)
        self._rows = None
        if not stock.compute_value_and_advantage_in_train:
            parts = (self.model, self._targets, self.explorer, self._epochs)
            self._rows = prepared.RowLearner(*parts, self._observe)

    @property
    def actor_net(self) -> Any:
        return self.network.members[0]

    def update(self, experience: Trajectory, weights: tf.Tensor | None = None) -> Metrics:
        if self._rows is None:
            return super().update(experience, weights)
        metrics = self._rows.learn(experience, weights)
        self.executor.call(self.count_update)
        return metrics

    def measure(self, experience: Trajectory, weights: tf.Tensor | None, training: bool) -> Metrics:
        if self._rows is None:
            return super().measure(experience, weights, training)
        return self._mean_losses(*self._rows.unpack(experience, weights), training)

    def count_update(self) -> None:
        """Stock programs set their intervals in epochs."""
        self.train_step_counter.assign_add(self._stock.num_epochs)

    def policy_loss(
        self, log_prob: tf.Tensor, old_log_prob: tf.Tensor, advantage: tf.Tensor
    ) -> tf.Tensor:
        if limit := self._stock.log_prob_clipping:
            log_prob = tf.clip_by_value(log_prob, -limit, limit)
        return super().policy_loss(log_prob, old_log_prob, advantage)

    @compat.not_rewritten
    def update_observation_normalizer(self, batched_observations: NestedTensor) -> None:
        """Takes `[B, T]` observations into the moments of the networks' inputs."""
        self.model.observe(prepared.starting_from(batched_observations))

    def _observe(self, experience: Trajectory) -> None:
        if self.update_normalizers_in_train:
            super()._observe(experience)

    @compat.not_rewritten
    def _preprocess_sequence(self, experience: Trajectory) -> Trajectory:
        return experience if self._rows is None else self._rows.prepare(experience)

    def _interface(self, model: Model) -> dict[str, Any]:
        stock = self._stock
        options = {
            "policy": model.policies["greedy" if stock.greedy_eval else "sample"],
            "debug_summaries": stock.debug_summaries,
            "summarize_grads_and_vars": stock.summarize_grads_and_vars,
        }
        if not stock.compute_value_and_advantage_in_train:
            options["training_data_spec"] = prepared.spec(model.policies["collect"].trajectory_spec)
        return options

    def _l2_loss(self) -> tf.Tensor:
        """Over kernels alone. The bonus's critic counts as a value network."""
        stock, total = self._stock, tf.zeros([])
        actors = {id(x) for x in self.actor_net.trainable_weights}
        critics = {id(x) for each in self.network.members[1:] for x in each.trainable_weights}
        for weight in self.network.trainable_weights:
            of_actor = stock.shared_vars_l2_reg if id(weight) in critics else stock.policy_l2_reg
            coefficient = of_actor if id(weight) in actors else stock.value_function_l2_reg
            if coefficient and "kernel" in weight.name:
                total += coefficient * tf.reduce_sum(tf.square(weight))
        return total

    def _losses(self, metrics: Metrics) -> PpoLosses:
        return PpoLosses(
            metrics["policy_loss"],
            self._stock.value_pred_loss_coef * metrics["value_loss"],
            self._l2_loss(),
            -self._stock.entropy_regularization * metrics["entropy"],
            tf.zeros([]),
            metrics["clip_fraction"],
        )

    def _loss_info(self, metrics: Metrics) -> LossInfo:
        extra = self._losses(metrics)
        # Learner adds up what the replicas return, and each has its share of the metrics.
        replicas = self.executor.replicas.strategy.num_replicas_in_sync
        if replicas > 1 and not tf.distribute.in_cross_replica_context():
            extra = extra._replace(l2_regularization_loss=extra.l2_regularization_loss / replicas)
        loss = metrics["loss"] + extra.l2_regularization_loss
        if self._stock.check_numerics:
            loss = tf.debugging.check_numerics(loss, f"The loss of {self.name} is not finite")
        return LossInfo(loss, extra)

    def _summarize(self, experience: Trajectory, metrics: Metrics) -> None:
        super()._summarize(experience, metrics | self._losses(metrics)._asdict())
        shown = {}
        if self.debug_summaries:
            shown["rewards"] = experience.reward
            shown["value_predictions"] = experience.policy_info["values"][..., 0]
            shown |= {f"actions_{i}": x for i, x in enumerate(tf.nest.flatten(experience.action))}
        if self.summarize_grads_and_vars:
            weights = enumerate(self.network.trainable_weights)
            shown |= {f"Variables/{i}/{x.name.partition(':')[0]}": x for i, x in weights}
        for name, values in shown.items():
            tf.summary.histogram(name, values, tf.cast(self.train_step_counter, tf.int64))
