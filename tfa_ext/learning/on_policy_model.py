"""A policy and its critics in one network, and their passes over rows of a rollout."""

import functools
from typing import NamedTuple

import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec

from tfa_ext import errors
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, weighted_sums
from tfa_ext.learning.model import Model
from tfa_ext.learning.settings import ActorCriticSettings
from tfa_ext.learning.targets import Targets
from tfa_ext.networks import distributions
from tfa_ext.networks.actor_critic import ActorCriticNetwork
from tfa_ext.networks.factory import make_network
from tfa_ext.policies.inputs import checked_splitter
from tfa_ext.policies.stochastic import ActorCriticPolicy


class Samples(NamedTuple):
    """One chunk as the losses see it. Each field is `[N]`, or `[N, heads]` for the last three."""

    weights: tf.Tensor
    log_prob: tf.Tensor
    old_log_prob: tf.Tensor  # under the policy that collected the rollout
    entropy: tf.Tensor
    narrowness: tf.Tensor  # times its weight, which is zero without a bonus that asks for it
    kl: tf.Tensor  # from that policy to the present one
    advantage: tf.Tensor
    values: tf.Tensor
    old_values: tf.Tensor
    returns: tf.Tensor

    def sums(self, **terms: tf.Tensor) -> Metrics:
        """Of a loss's terms, and of the entropy and the KL."""
        return weighted_sums(terms | {"entropy": self.entropy, "kl": self.kl}, self.weights)


class ActorCritic(Model):
    """Rows are `[N]`, or whole sequences `[n, T]` if the network is recurrent."""

    settings: ActorCriticSettings

    def __init__(
        self, settings: ActorCriticSettings, time_step_spec: TimeStep, action_spec: NestedSpec
    ) -> None:
        action_spec, setting = tensor_spec.from_spec(action_spec), settings.name_of("network")
        self.actions = distributions.distribution_for(action_spec)
        self.num_values, network = 1 if settings.bonus is None else 2, settings.network
        if settings.use_rnns and network is None:
            network = functools.partial(ActorCriticNetwork, recurrent=True)
        rest = (action_spec, self.num_values, settings.pixels)
        split = checked_splitter(
            settings.observation_and_action_constraint_splitter, time_step_spec.observation
        )
        super().__init__(
            settings, time_step_spec, lambda x: make_network(setting, network, x, *rest), split
        )
        self.is_recurrent = bool(self.network.state_spec)
        if settings.use_rnns and not self.is_recurrent:
            raise errors.ConfigError(
                "use_rnns is on, but the given network has no state. Make it recurrent, or turn "
                "use_rnns off.",
                setting,
                "train_eval.use_rnns",
            )
        spec, worker = self.time_step_spec, self.executor.replicas.worker_index
        # Evaluation samples from a stream of its own, so that it changes nothing in training.
        parts = (self.network, self.normalizer)
        self.policies = {
            mode: ActorCriticPolicy(spec, action_spec, *parts, mode, worker, split)
            for mode in ("greedy", "collect", "sample", "warm_up")
        }
        self.run = self.policies["collect"].forward
        inputs = (spec.observation, spec.step_type, self.network.state_spec)
        self.cost = self.footprint(lambda given: self.run(*given), inputs)

    def every_row(self, step_type: tf.Tensor) -> tf.Tensor:
        rows = minibatches.all_rows(step_type)
        return rows if self.is_recurrent else tf.reshape(rows, [-1])

    def shuffled(self, step_type: tf.Tensor, seed: tf.Tensor, count: int) -> tf.Tensor:
        """`count` minibatches of rows."""
        whole = self.is_recurrent
        shuffle = minibatches.shuffled_sequences if whole else minibatches.shuffled_samples
        return shuffle(step_type, seed, self.executor.replicas, count)

    def variables_by_output(self) -> tuple[list[tf.Variable], ...]:
        """The trainable ones that the policy depends on, and those that the values depend on."""
        spec, trained = self.time_step_spec, self.network.trainable_weights
        inputs = (spec.observation, spec.step_type, self.network.state_spec)
        with tf.GradientTape(persistent=True) as tape:
            outputs = self.run(*tensor_spec.zero_spec_nest(inputs, [1]))[:2]
        firsts = [self.executor.replicas.strategy.experimental_local_results(x)[0] for x in trained]
        return tuple(
            [x for x, g in zip(trained, tape.gradient(own, firsts), strict=True) if g is not None]
            for own in outputs
        )

    def forward(
        self, rows: tf.Tensor, experience: Trajectory, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The distribution's parameters `[N, P]`, and the values `[N, heads]`."""
        step_type, state = minibatches.pick(experience.step_type, rows), ()
        inputs = (self.pick_observations(experience, rows), step_type)
        if rows.shape.rank == 2:
            inputs = tf.nest.map_structure(
                lambda x: tf.reshape(x, [tf.shape(rows)[0], tf.shape(rows)[1], *x.shape[1:]]),
                inputs,
            )
            state = minibatches.pick(experience.policy_info["state"], rows[:, 0])
        parameters, values, _ = self.run(*inputs, state, training)
        parameters = tf.reshape(parameters, [-1, self.actions.num_parameters])
        return parameters, tf.reshape(values, [-1, self.num_values])

    def samples(
        self, rows: tf.Tensor, experience: Trajectory, targets: Targets, training: bool
    ) -> Samples:
        parameters, values = self.forward(rows, experience, training)
        action, old_parameters, advantage, returns, breadth = minibatches.pick(
            (experience.action, experience.policy_info["parameters"], *targets[1:]), rows
        )
        is_broad = self.settings.bonus is not None and self.settings.bonus.breadth
        return Samples(
            weights=minibatches.pick_weights(targets.weights, rows),
            log_prob=self.actions.log_prob(parameters, action),
            old_log_prob=self.actions.log_prob(old_parameters, action),
            entropy=self.actions.entropy(parameters),
            narrowness=breadth * self.actions.narrowness(parameters) if is_broad else breadth,
            kl=self.actions.kl(old_parameters, parameters),
            advantage=advantage,
            values=values,
            old_values=minibatches.pick(experience.policy_info["values"], rows),
            returns=returns,
        )
