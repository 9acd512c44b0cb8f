"""Parallel Q(λ) with no replay (Gallici et al. 2024), built from the agents' shared parts."""

import dataclasses
import functools

import tensorflow as tf

from tfa_ext import algorithms
from tfa_ext.agents.agent import Agent
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import means, weighted_sums
from tfa_ext.compute.random_stream import uniform
from tfa_ext.keywords import Count, Share, configurable
from tfa_ext.learning.model import ChoiceModel
from tfa_ext.learning.returns import episodic_advantages
from tfa_ext.learning.schedule import Schedule
from tfa_ext.learning.settings import AgentSettings
from tfa_ext.networks.dqn import DqnNetwork
from tfa_ext.optimizers.epochs import Epochs
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Objective


def entry(presets):
    agent, builder = f"{__name__}:ParallelQAgent", "tfa_ext.agents.on_policy:OnPolicy"
    return algorithms.Entry("parallel Q(λ)", agent, builder, str(presets))


@dataclasses.dataclass(kw_only=True)
class ParallelQSettings(AgentSettings):
    owner = "ParallelQAgent"
    q_lambda: Share = 0.65
    num_epochs: Count = 4
    num_minibatches: Count = 8


@configurable(ParallelQSettings)
class ParallelQAgent(Agent):
    def __init__(self, time_step_spec, action_spec, **keywords):
        self._settings = settings = ParallelQSettings(**keywords)
        network = functools.partial(DqnNetwork, num_atoms=1, hidden_sizes=(64,), layer_norm=True)
        self.model = model = ChoiceModel(settings, time_step_spec, action_spec, network)
        self._epsilon = tf.Variable(1.0, trainable=False)
        model.make_policies(self._choose, [self._epsilon], {"value": tf.TensorSpec([])})
        optimizer = FirstOrder(settings.optimizer, model.network.trainable_weights, "optimizer")
        cost = model.footprint(self._values, model.time_step_spec.observation)
        super().__init__(model, optimizer, cost, passes=settings.num_epochs)
        self.schedules.append(Schedule(self._epsilon, [(0, 1.0), (0.3, 0.05)], "epsilon"))
        self.saved.epsilon = self._epsilon
        objective = Objective(self._loss_sums)
        self._epochs = Epochs(self.executor, optimizer, objective, ["loss"], self._shuffle)

    def update(self, experience, weights=None):
        metrics = self.executor.fused(self._optimize, experience, weights)
        self.count_update()
        return metrics

    def measure(self, experience, weights, training):
        rows, targets = (
            minibatches.flat_rows(experience.step_type),
            self._targets(experience, weights),
        )
        return means(self.executor.sum(self._loss_sums, rows, experience, targets, 0))

    def _optimize(self, experience, weights):
        passes = (self._settings.num_epochs, self._settings.num_minibatches)
        metrics = self._epochs.run(*passes, experience, self._targets(experience, weights))
        self.model.observe(experience)
        return metrics

    def _targets(self, experience, weights):
        """Peng's λ-return is GAE on the greedy values, plus those values."""
        values, rewards = experience.policy_info["value"], experience.reward[:, :-1]
        decays = (self._settings.gamma, self._settings.q_lambda)
        returns = episodic_advantages(experience, rewards, values, *decays) + values[:, :-1]
        targets = (minibatches.transition_weights(experience, weights), returns)
        return [minibatches.with_bootstrap_column(x) for x in targets]

    def _loss_sums(self, rows, experience, targets, _):
        action, wanted = minibatches.pick((experience.action, targets[1]), rows)
        values = self._values(self.model.pick_observations(experience, rows))
        error = tf.gather(values, action, batch_dims=1) - wanted
        return weighted_sums({"loss": 0.5 * error**2}, minibatches.pick_weights(targets[0], rows))

    def _shuffle(self, step_type, count):
        seed = self._random.next_seed()
        return minibatches.shuffled_samples(step_type, seed, self.executor.replicas, count)

    def _values(self, observation):
        return self.model.network(self.model.inputs(observation))[0][..., 0]

    def _choose(self, mode, observation, seed):
        scores = values = self._values(observation)
        if mode != "greedy":
            draws = uniform(seed, tf.range(tf.shape(values)[0]), 1 + values.shape[1])
            epsilon = self._epsilon if mode == "collect" else 0.01
            scores = tf.where(draws[:, :1] < epsilon, draws[:, 1:], values)
        return scores, {"value": tf.reduce_max(values, 1)}
