"""PPO (Schulman et al. 2017) with the RND bonus (Burda et al. 2018)."""

import dataclasses
from typing import Any

import tensorflow as tf
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec

from tfa_ext import errors
from tfa_ext.agents.agent import Agent
from tfa_ext.agents.ppo_learner import SuitsPpoLearner
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, means
from tfa_ext.exploration.bonus import Novelty
from tfa_ext.exploration.rnd_bonus import RndBonus
from tfa_ext.keywords import Count, Positive, Switch, configurable
from tfa_ext.kfac.choice import kfac_from, names_kfac
from tfa_ext.kfac.tuning import FOR_PPO
from tfa_ext.learning import losses
from tfa_ext.learning.imitation import Imitator, SelfImitation
from tfa_ext.learning.on_policy_model import ActorCritic
from tfa_ext.learning.schedule import coefficient_schedule, scheduled
from tfa_ext.learning.settings import ActorCriticSettings
from tfa_ext.learning.targets import TargetMaker, Targets
from tfa_ext.optimizers.epochs import Epochs
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Objective, Optimizer
from tfa_ext.state import TrackedArrays

_TERMS = ("loss", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction")


@dataclasses.dataclass(kw_only=True)
class PpoSettings(ActorCriticSettings):
    owner = "RndPpoAgent"
    use_rnd: Switch = True
    imitation: SelfImitation | None = None
    num_epochs: Count = 4
    num_minibatches: Count = 4
    clip_ratio: Positive = 0.2
    target_kl: Positive | None = None
    value_clipping: Positive | None = None


@configurable(PpoSettings)
class RndPpoAgent(SuitsPpoLearner, Agent):
    """RND-PPO. `train` takes a `[B, T + 1]` trajectory of `collect_policy` and runs every epoch.

    Row b of successive trajectories must be the same environment. docs/configuration.md explains
    the keywords.
    """

    model: ActorCritic

    def __init__(self, time_step_spec: TimeStep, action_spec: NestedSpec, **keywords: Any) -> None:
        self._settings = settings = PpoSettings(**keywords)
        if settings.bonus is None and settings.use_rnd:
            settings.bonus = RndBonus()
        elif settings.bonus is not None and not settings.use_rnd:
            wanted = "True, or else leave the bonus out"
            raise errors.refuse("RndPpoAgent.use_rnd", settings.use_rnd, wanted)
        model = ActorCritic(settings, time_step_spec, action_spec)
        network, setting = model.network, "RndPpoAgent.optimizer"
        optimizer: Optimizer
        if names_kfac(settings.optimizer):
            optimizer = kfac_from(settings.optimizer, network, setting, FOR_PPO)
        else:
            optimizer = FirstOrder(settings.optimizer, network.trainable_weights, setting)
        super().__init__(model, optimizer, model.cost, settings.bonus, settings.num_epochs)
        self._targets = TargetMaker(settings, self.executor)
        self._entropy_schedule = coefficient_schedule(
            self.name, "entropy", settings.entropy_coefficient, settings.entropy_schedule
        )
        self.schedules += [self._entropy_schedule, self._targets.schedule]
        is_wanted = self._is_near if settings.target_kl else None
        objective = Objective(self._loss_sums, model.penalties, is_wanted)
        self._epochs = Epochs(self.executor, optimizer, objective, _TERMS, self._shuffle)
        if settings.imitation is not None:
            self.imitator = Imitator(settings.imitation, model, optimizer, self._random)
            self.saved.clips = self.imitator.clips
            self._tracked_clips = TrackedArrays(self.imitator.clips.state_variables())
        vars(self.saved).update(self._targets.state())

    def update(self, experience: Trajectory, weights: tf.Tensor | None = None) -> Metrics:
        settings, explorer = self._settings, self.explorer
        self._targets.make_ready(experience)
        novelty = explorer.score(experience) if explorer else None
        self._epochs.prepare()
        metrics = self.executor.fused(
            self._optimize, self.executor.put(experience), weights, novelty
        )
        if self.imitator:
            metrics |= self.imitator.learn(experience, weights, self._targets.rewards(experience))
        if explorer and novelty:
            passes = (settings.num_epochs, settings.num_minibatches)
            metrics |= explorer.train(experience, novelty, *passes)
        self.executor.call(self.count_update)
        return metrics

    def _optimize(
        self, experience: Trajectory, weights: tf.Tensor | None, novelty: Novelty | None
    ) -> Metrics:
        """The part of an update that is one XLA call, if the network is small."""
        passes = (self._settings.num_epochs, self._settings.num_minibatches)
        targets, metrics = self._targets(experience, weights, novelty)
        metrics |= self._epochs.run(*passes, experience, targets)
        self._observe(experience)  # last, since the epochs must see what collection saw
        return metrics

    def _observe(self, experience: Trajectory) -> None:
        self.model.observe(experience)

    def _loss_sums(
        self,
        rows: tf.Tensor,
        experience: Trajectory,
        targets: Targets,
        _: Any,
        training: bool = True,
    ) -> Metrics:
        settings, samples = self._settings, self.model.samples(rows, experience, targets, training)
        policy_loss = self.policy_loss(samples.log_prob, samples.old_log_prob, samples.advantage)
        if policy_loss.shape.rank != 1:
            raise errors.ConfigError(
                f"{type(self).__name__}.policy_loss returned shape {policy_loss.shape}. Return one "
                "loss for each sample; the agent takes their mean."
            )
        if settings.value_clipping is None:
            value_loss = losses.value_error(samples.values, samples.returns)
        else:
            value_loss = losses.clipped_value_error(
                samples.values, samples.old_values, samples.returns, settings.value_clipping
            )
        entropy = scheduled(settings.entropy_coefficient, self._entropy_schedule) * samples.entropy
        ratio = losses.probability_ratio(samples.log_prob, samples.old_log_prob)
        return samples.sums(
            loss=policy_loss
            + settings.value_coefficient * value_loss
            - entropy
            + samples.narrowness,
            policy_loss=policy_loss,
            value_loss=value_loss,
            clip_fraction=losses.is_clipped(ratio, settings.clip_ratio),
        )

    def policy_loss(
        self, log_prob: tf.Tensor, old_log_prob: tf.Tensor, advantage: tf.Tensor
    ) -> tf.Tensor:
        """Each sample's policy loss `[N]`, from three tensors `[N]`. A subclass may override it."""
        ratio = losses.probability_ratio(log_prob, old_log_prob)
        return losses.clipped_surrogate(ratio, advantage, self._settings.clip_ratio)

    def _is_near(self, sums: Metrics, *data: Any) -> tf.Tensor:
        """The first step is always made, or rounding alone could keep a run from learning."""
        return ~(sums["kl"] > self._settings.target_kl * sums["weight"]) | (data[-1] == 0)

    def _shuffle(self, step_type: tf.Tensor, count: int) -> tf.Tensor:
        return self.model.shuffled(step_type, self._random.next_seed(), count)

    def measure(self, experience: Trajectory, weights: tf.Tensor | None, training: bool) -> Metrics:
        novelty = self.explorer.score(experience, learn=False) if self.explorer else None
        targets, metrics = self._targets(experience, weights, novelty, learn=False)
        return metrics | self._mean_losses(experience, targets, training)

    def _mean_losses(self, experience: Trajectory, targets: Targets, training: bool) -> Metrics:
        rows, data = self.model.every_row(experience.step_type), (experience, targets, 0, training)
        return means(self.executor.sum(self._loss_sums, rows, *data))

    def check_rollout_shape(self, num_envs: int, length: int) -> None:
        count = self._settings.num_minibatches
        if self.model.is_recurrent:
            minibatches.check_sequence_minibatches(num_envs, count)
        samples = num_envs * length * self.executor.replicas.num_workers
        if samples < count:
            wanted = f"at most the {samples} samples of a rollout"
            raise errors.refuse("RndPpoAgent.num_minibatches", count, wanted)
