"""From a rollout's rewards and values to what the losses compare the network with."""

from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor, Metrics, dim
from tfa_ext.exploration.bonus import Novelty
from tfa_ext.learning.returns import continuing_advantages, episodic_advantages
from tfa_ext.learning.schedule import coefficient_schedule, scheduled
from tfa_ext.learning.settings import ActorCriticSettings
from tfa_ext.normalization.returns import ReturnScaler
from tfa_ext.normalization.rewards import RewardCentre


class Targets(NamedTuple):
    """One entry per row of the rollout."""

    weights: tf.Tensor  # [B, T + 1]; zero on boundary rows and the bootstrap column
    advantages: tf.Tensor  # [B, T + 1]
    returns: tf.Tensor  # [B, T + 1, heads]
    breadth: tf.Tensor  # [B, T + 1]: the weight of the policy's narrowness in the loss


class TargetMaker(tf.Module):
    """Transforms rewards, adds any bonus, and estimates advantages for each value head."""

    def __init__(self, settings: ActorCriticSettings, executor: Executor) -> None:
        super().__init__(name="target_maker")
        self._settings, self._executor, self._bonus = settings, executor, settings.bonus
        size = self._bonus.coefficient if self._bonus else 0.0
        self.schedule = coefficient_schedule(settings.owner, "bonus", size, settings.bonus_schedule)
        self.critic_lambda = settings.gae_lambda  # of the extrinsic returns
        self._heads = ("extrinsic",) if self._bonus is None else ("extrinsic", "intrinsic")
        is_scaled = settings.reward_transform in ("scale", "bound")
        self.reward_scaler = (
            ReturnScaler(settings.gamma, None, settings.reward_transform == "bound")
            if is_scaled
            else None
        )
        self._centre = RewardCentre(settings.gamma)
        self.centre = self._centre.state
        self.lowest_value = None  # the lowest mean value of a rollout, before any scaling
        if self._bonus and self._bonus.yields_at:
            self.lowest_value = tf.Variable(0.0, trainable=False, name="lowest_value")

    def state(self) -> dict[str, Any]:
        """By the names that a checkpoint has for it."""
        return {name: getattr(self, name) for name in ("reward_scaler", "lowest_value", "centre")}

    def make_ready(self, experience: Trajectory) -> None:
        """What must come before learning from a rollout, and that XLA cannot compile."""
        if self.reward_scaler is not None:
            count = dim(experience.step_type, 0) * self._executor.replicas.num_workers
            self.reward_scaler.resize(count)

    def __call__(
        self,
        experience: Trajectory,
        weights: tf.Tensor | None,
        novelty: Novelty | None,
        learn: bool = True,
        standardize: bool = True,
    ) -> tuple[Targets, Metrics]:
        """With `learn` off, no variable changes."""
        executor = self._executor
        if learn:
            self._hear(experience)
        targets, sums = executor.call(self._estimate, experience, weights, novelty)
        sums = executor.replicas.sum_over_workers(sums)
        standardized, metrics = executor.call(self._conclude, targets, sums, learn)
        return standardized if standardize else targets, metrics

    def standardize(self, targets: Targets, experience: Trajectory) -> Targets:
        """For targets that were made with `standardize` off, perhaps from several rollouts."""
        weight = self._task_weight(None) * self._extrinsic_coefficient
        watched = {
            "advantage": targets.advantages[:, :-1],
            "step": weight * self._step_rewards(experience),
        }
        return self._standardized(targets, *_moments(_sums(watched, targets.weights[:, :-1])))

    def rewards(self, experience: Trajectory) -> tf.Tensor:
        """`[B, T]`: the extrinsic rewards, as the critic learns them."""
        centred = self._centre(self._signed(experience.reward), experience.discount)
        return self._scaled(tf.where(experience.is_boundary(), 0.0, centred)[:, :-1])

    def _hear(self, experience: Trajectory) -> None:
        steps = (self._signed(experience.reward), experience.discount, ~experience.is_boundary())
        join = self._executor.replicas.join_workers
        self._executor.call(self._update, *(join(x[:, :-1]) for x in steps))

    def _update(self, rewards: tf.Tensor, discounts: tf.Tensor, is_real_step: tf.Tensor) -> None:
        self._centre.update(rewards, discounts, is_real_step)
        if self.reward_scaler is not None:
            centred = tf.where(is_real_step, self._centre(rewards, discounts), 0.0)
            self.reward_scaler.update(centred, is_real_step, True)

    def _signed(self, rewards: tf.Tensor) -> tf.Tensor:
        return tf.sign(rewards) if self._settings.reward_transform == "sign" else rewards

    def _scaled(self, rewards: tf.Tensor) -> tf.Tensor:
        return rewards if self.reward_scaler is None else self.reward_scaler.scale(rewards)

    def _step_rewards(self, experience: Trajectory) -> tf.Tensor:
        """Like `rewards`, without what a termination gives up."""
        return self._scaled(self._centre(self._signed(experience.reward[:, :-1])))

    @property
    def _extrinsic_coefficient(self) -> float:
        return self._bonus.extrinsic_coefficient if self._bonus else 1.0

    def _estimate(
        self,
        experience: Trajectory,
        weights: tf.Tensor | None,
        novelty: Novelty | None,
    ) -> tuple[Targets, dict[str, tf.Tensor]]:
        """Returns the targets, and `[count, sum, sum of squares]` of some quantities."""
        values, rewards = experience.policy_info["values"], self.rewards(experience)
        gamma, gae_lambda = self._settings.gamma, self._settings.gae_lambda
        extrinsic = episodic_advantages(experience, rewards, values[..., 0], gamma, gae_lambda)
        task_weight = self._task_weight(novelty)
        weight = task_weight * self._extrinsic_coefficient
        watched = dict.fromkeys(("advantage", "task_part"), weight * extrinsic)
        per_head = [extrinsic]
        if (own := self.critic_lambda) != gae_lambda:
            per_head = [episodic_advantages(experience, rewards, values[..., 0], gamma, own)]
        watched["reward"], watched["step"] = rewards, weight * self._step_rewards(experience)
        breadth = tf.zeros_like(rewards)
        if self._bonus is not None and novelty is not None:
            watched["bonus_raw"], watched["bonus_scaled"] = novelty.raw, novelty.scaled
            estimate = episodic_advantages if self._bonus.episodic else continuing_advantages
            intrinsic = estimate(
                experience, novelty.scaled, values[..., 1], self._bonus.gamma, gae_lambda
            )
            per_head.append(intrinsic)
            watched["value"] = values[:, :-1, 0]
            watched["bonus_weight"] = share = self._gate(watched["value"], task_weight)
            weight = share * scheduled(self._bonus.coefficient, self.schedule)
            watched["bonus_part"] = weight * intrinsic
            watched["advantage"] = watched["advantage"] + watched["bonus_part"]
            breadth = weight * self._bonus.breadth
        returns = tf.stack(per_head, -1) + values[:, :-1]
        for head, name in enumerate(self._heads):
            watched[f"{name}_error"], watched[f"{name}_return"] = per_head[head], returns[..., head]

        row_weights = minibatches.transition_weights(experience, weights)
        targets = (row_weights, watched["advantage"], returns, breadth)
        sums = _sums(watched, row_weights)
        return Targets(*map(minibatches.with_bootstrap_column, targets)), sums

    def _task_weight(self, novelty: Novelty | None) -> tf.Tensor:
        """While every centred reward has been 0, the advantage is only the critic's error."""
        factor = 1.0 if novelty is None or novelty.task_weight is None else novelty.task_weight
        return (1 - self._centre.is_constant) * factor

    def _gate(self, values: tf.Tensor, task_weight: tf.Tensor) -> tf.Tensor:
        """A gain is what the critic expects beyond nothing, or beyond the costs that once were."""
        bonus = self._bonus
        if not (bonus and bonus.yields_at and bonus.extrinsic_coefficient):
            return tf.ones_like(values)
        gain = task_weight * tf.nn.relu(values - self._scaled(self.lowest_value))
        return 1 / (1 + tf.square(gain / bonus.yields_at))

    def _conclude(
        self, targets: Targets, sums: dict[str, tf.Tensor], learn: bool
    ) -> tuple[Targets, Metrics]:
        """Uses all workers' sums to standardise the advantages, and for the metrics."""
        mean, variance = _moments(sums)
        metrics: Metrics = {}
        if "bonus_part" in mean:
            metrics = {name: mean[name] for name in ("bonus_raw", "bonus_scaled", "bonus_weight")}
            part = variance["bonus_part"]
            metrics["bonus_share"] = tf.math.divide_no_nan(part, part + variance["task_part"])
        if learn and self.lowest_value is not None:
            # Rewards of zero leave only the critic's noise, which must not count as a cost.
            value = tf.math.divide_no_nan(tf.cast(mean["value"], tf.float32), self._scaled(1.0))
            lowest = tf.where(mean["reward"] < 0, value, 0.0)
            self.lowest_value.assign(tf.minimum(self.lowest_value, lowest))
        for name in self._heads:
            total = variance[f"{name}_return"]
            explained = tf.math.divide_no_nan(total - variance[f"{name}_error"], total)
            metrics[f"explained_variance_{name}"] = explained
        metrics = {name: tf.cast(x, tf.float32) for name, x in metrics.items()}
        return self._standardized(targets, mean, variance), metrics

    def _standardized(self, targets: Targets, mean: Metrics, variance: Metrics) -> Targets:
        if self._settings.normalize_advantages:
            centred = tf.cast(targets.advantages, tf.float64) - mean["advantage"]
            rewards = tf.sqrt(variance["step"] + tf.square(mean["step"]))
            # Once a task is solved its advantages are noise, which must not become a signal.
            floor = self._settings.advantage_floor
            deviation = tf.maximum(tf.sqrt(variance["advantage"]), floor * rewards)
            scaled = tf.math.divide_no_nan(centred, deviation)
            targets = targets._replace(advantages=tf.cast(scaled, tf.float32))
        return targets


def _sums(watched: Metrics, weights: tf.Tensor) -> Metrics:
    """The weighted `[count, sum, sum of squares]` of each `[B, T]` quantity."""
    x = tf.cast(tf.stack(list(watched.values())), tf.float64)
    powers = tf.stack([tf.ones_like(x), x, x * x], 1) * tf.cast(weights, tf.float64)
    return dict(zip(watched, tf.unstack(tf.reduce_sum(powers, [2, 3])), strict=True))


def _moments(sums: Metrics) -> tuple[Metrics, Metrics]:
    mean, variance = {}, {}
    for name, triple in sums.items():
        first, second = tf.unstack(tf.math.divide_no_nan(triple[1:], triple[0]))
        mean[name], variance[name] = first, tf.maximum(second - first * first, 0.0)
    return mean, variance
