"""ACKTR (Wu et al. 2017): A2C's loss, optimised by K-FAC in a trust region."""

import dataclasses
from typing import Any, Literal

import tensorflow as tf
import tf_keras
from tf_agents.networks.network import Network
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec

from tfa_ext.agents.agent import Agent
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, dim, means, weighted_sums
from tfa_ext.compute.random_stream import substream
from tfa_ext.configuration import unused
from tfa_ext.errors import ConfigError
from tfa_ext.keywords import Count, Positive, Weight, Whole, configurable
from tfa_ext.kfac.choice import kfac_from
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.kfac.tuning import FOR_ACKTR
from tfa_ext.learning import losses
from tfa_ext.learning.critic import Critic
from tfa_ext.learning.on_policy_model import ActorCritic
from tfa_ext.learning.schedule import coefficient_schedule, scheduled
from tfa_ext.learning.settings import ActorCriticSettings
from tfa_ext.learning.targets import TargetMaker, Targets
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Batch, Objective, Sampled

_OF_KFAC = ("value_fisher_scale", "fisher_samples", "critic_epochs", "critic_learning_rate")
_OF_ONE_STEP = {"value_coefficient": 0.1, "value_fisher_scale": 0.3}  # with their defaults


@dataclasses.dataclass(kw_only=True)
class AcktrSettings(ActorCriticSettings):
    owner = "AcktrAgent"
    value_coefficient: Weight | None = None  # type: ignore[assignment]
    reward_transform: Literal["none", "sign", "scale", "bound"] = "scale"
    value_fisher_scale: Positive | None = None
    fisher_samples: Count | None = None
    critic_epochs: Whole | None = None
    critic_learning_rate: Positive = 3e-3


@configurable(AcktrSettings)
class AcktrAgent(Agent):
    """ACKTR, or A2C. `train` makes one update on a `[B, T + 1]` trajectory of `collect_policy`.

    docs/configuration.md explains the keywords.
    """

    model: ActorCritic

    def __init__(self, time_step_spec: TimeStep, action_spec: NestedSpec, **keywords: Any) -> None:
        self._settings = settings = AcktrSettings(**keywords)
        model = ActorCritic(settings, time_step_spec, action_spec)
        optimizer = _make_optimizer(settings.optimizer, model.network)
        super().__init__(model, optimizer, model.cost, settings.bonus)
        self._targets = TargetMaker(settings, self.executor)
        self._entropy_schedule = coefficient_schedule(
            self.name, "entropy", settings.entropy_coefficient, settings.entropy_schedule
        )
        self.schedules += [self._entropy_schedule, self._targets.schedule]
        vars(self.saved).update(self._targets.state())
        self.fisher_samples = settings.fisher_samples
        self._critic = self._make_critic() if isinstance(optimizer, Kfac) else None
        if self._critic:
            self.saved.critic_optimizer = self._critic_optimizer = self._critic.optimizer
        self._objective = Objective(
            self._loss_sums,
            model.penalties,
            log_likelihood=self._log_likelihood,
            kl=self._kl_sums,
            target_kl=self._policys_target,
            subsample=self._subsample,
        )

    @property
    def optimizers(self) -> list[Any]:
        return [self.optimizer, *([self._critic.optimizer] if self._critic else ())]

    def update(self, experience: Trajectory, weights: tf.Tensor | None = None) -> Metrics:
        executor, explorer = self.executor, self.explorer
        self._targets.make_ready(experience)
        novelty = explorer.score(experience) if explorer else None
        targets, metrics = executor.fused(self._targets.__call__, experience, weights, novelty)
        if self.optimizer.suits_xla:
            metrics |= executor.fused(self._step, experience, targets)
        else:
            metrics |= self._step(experience, targets)
        if self._critic:
            metrics |= self._critic.learn(experience, targets)
            if self._critic.moves_policy:
                rows = executor.call(self.model.every_row, experience.step_type)
                metrics |= executor.fused(self._whole_kl, rows, experience, targets)
        self.model.observe(experience)  # after the step, which must see what collection saw
        if explorer and novelty:
            metrics |= explorer.train(experience, novelty)
        executor.call(self.count_update)
        return metrics

    def _make_critic(self) -> Critic | None:
        """None if the critic shares the policy's step."""
        settings = self._settings
        if settings.critic_epochs == 0:
            unused.declare("the critic shares the policy's step", "AcktrAgent.critic_learning_rate")
            return None
        given = [settings.name_of(x) for x in _OF_ONE_STEP if getattr(settings, x) is not None]
        if given and settings.critic_epochs is None:
            raise ConfigError(
                f"{given[0]} has no effect while the critic has steps of its own. Remove it, or "
                "set AcktrAgent.critic_epochs = 0 for one step for the policy and the critic.",
                *given,
            )
        unused.declare("the critic has steps of its own", *map(settings.name_of, _OF_ONE_STEP))
        own = (settings.critic_epochs, settings.critic_learning_rate)
        return Critic(self.model, *own, self._target_kl, self._random)

    def _of_one_step(self, name: str) -> float:
        given = getattr(self._settings, name)
        return _OF_ONE_STEP[name] if given is None else given

    def _step(self, experience: Trajectory, targets: Targets) -> Metrics:
        rows = self.executor.call(self.model.every_row, experience.step_type)
        batch = Batch(rows, (experience, targets))
        sums, stats = self.optimizer.step(self.executor, self._objective, batch)
        del sums["kl"]  # zero before the step; K-FAC measures it after
        return self.executor.call(means, sums) | stats

    def _target_kl(self) -> tf.Tensor:
        """A region that is the policy's own shrinks as the learning rate is annealed."""
        target = tf.constant(self.optimizer.target_kl)
        return target * self.optimizer.learning_rate_scale if self._critic else target

    def _policys_target(self) -> tf.Tensor:
        return self._target_kl() * (self._critic.policys_share if self._critic else 1.0)

    def _whole_kl(self, rows: tf.Tensor, experience: Trajectory, targets: Targets) -> Metrics:
        sums = self.executor.sum(self._kl_sums, rows, targets.weights, experience)
        return self.executor.call(means, sums) | {"target_kl": self._target_kl()}

    def _loss_sums(
        self, rows: tf.Tensor, experience: Trajectory, targets: Targets, training: bool = True
    ) -> Metrics:
        settings, samples = self._settings, self.model.samples(rows, experience, targets, training)
        policy_loss = losses.policy_gradient(samples.log_prob, samples.advantage)
        value_loss = losses.value_error(samples.values, samples.returns)
        entropy = scheduled(settings.entropy_coefficient, self._entropy_schedule) * samples.entropy
        critic = 0.0 if self._critic else self._of_one_step("value_coefficient") * value_loss
        loss = policy_loss + critic - entropy + samples.narrowness
        return samples.sums(loss=loss, policy_loss=policy_loss, value_loss=value_loss)

    def _subsample(self, experience: Trajectory, targets: Targets) -> tuple[Batch, list[Batch]]:
        """Rows for the factors, and three separate sets for the KL."""
        replicas, seed = self.executor.replicas, self._random.next_seed()
        step_type = experience.step_type
        shape = [dim(step_type, 0) * replicas.num_workers, dim(step_type, 1)]
        total = shape[0] * (shape[1] - 1)
        share = (self.fisher_samples or total) / total

        def draw(stream: int, count: int, share: float, *more: Any) -> list[Batch]:
            own = substream(seed, stream)
            drawn = tf.unstack(minibatches.shuffled_samples(step_type, own, replicas, count, share))
            if not self.model.is_recurrent:
                return [Batch(rows, (targets.weights, *more)) for rows in drawn]
            whole = minibatches.all_rows(step_type)  # it runs on all, and the weights pick the rows
            return [Batch(whole, (minibatches.only(targets.weights, x), *more)) for x in drawn]

        noise = (  # on each row's values, and its seed for patches
            tf.random.stateless_normal([*shape, self.model.num_values], substream(seed, 2)),
            tf.random.stateless_uniform(shape, substream(seed, 3), 0, 2**31 - 1, tf.int32),
        )
        noise = tf.nest.map_structure(replicas.own_share, noise)
        # A step's derivatives come from all later ones, so a GRU's factors need every step.
        (for_factors,) = draw(0, 1, 1.0 if self.model.is_recurrent else share, experience, noise)
        return for_factors, draw(1, 3, 1.5 * share, experience)

    def _log_likelihood(
        self, rows: tf.Tensor, weights: tf.Tensor, experience: Trajectory, noise: Any
    ) -> Sampled:
        """On-policy actions are samples of the policy. For a Gaussian around the value, the
        log-likelihood of a sample has the gradient of scale × noise × value."""
        action, (value_noise, seeds) = minibatches.pick((experience.action, noise), rows)
        parameters, values = self.model.forward(rows, experience, training=True)
        log_likelihood = self.model.actions.log_prob(parameters, action)
        if not self._critic:
            scale = self._of_one_step("value_fisher_scale")
            log_likelihood += scale * tf.reduce_sum(value_noise * values, -1)
        return Sampled(log_likelihood, minibatches.pick_weights(weights, rows), seeds)

    def _kl_sums(self, rows: tf.Tensor, weights: tf.Tensor, experience: Trajectory) -> Metrics:
        """How far the step moved the policy, and a critic that shares its trust region."""
        parameters, values = self.model.forward(rows, experience, training=False)
        old = minibatches.pick(experience.policy_info, rows)
        terms = {"kl": self.model.actions.kl(old["parameters"], parameters)}
        if not self._critic:
            scale = self._of_one_step("value_fisher_scale")
            terms["value_kl"] = losses.critic_kl(old["values"], values, scale)
        return weighted_sums(terms, minibatches.pick_weights(weights, rows))

    def measure(self, experience: Trajectory, weights: tf.Tensor | None, training: bool) -> Metrics:
        novelty = self.explorer.score(experience, learn=False) if self.explorer else None
        targets, metrics = self._targets(experience, weights, novelty, learn=False)
        rows, data = self.model.every_row(experience.step_type), (experience, targets, training)
        return metrics | means(self.executor.sum(self._loss_sums, rows, *data))


def _make_optimizer(optimizer: Any, network: Network) -> Kfac | FirstOrder:
    if isinstance(optimizer, tf_keras.optimizers.Optimizer) and not isinstance(optimizer, Kfac):
        unused.declare("its optimiser is not K-FAC", *(f"AcktrAgent.{x}" for x in _OF_KFAC))
        return FirstOrder(optimizer, network.trainable_weights, "AcktrAgent.optimizer")
    given = Kfac if optimizer is None else optimizer
    return kfac_from(given, network, "AcktrAgent.optimizer", FOR_ACKTR)
