"""EfficientZero (Ye et al. 2021), by default with the Gumbel search of its second version."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext.agents.agent import Agent
from tfa_ext.compute.executor import Metrics, dim
from tfa_ext.compute.random_stream import substream, uniform
from tfa_ext.configuration import unused
from tfa_ext.keywords import Count, Several, Share, Weight, configurable
from tfa_ext.learning import losses
from tfa_ext.learning.replay_model import ReplayModel
from tfa_ext.learning.replay_steps import ReplaySteps, Turn, WindowLoss
from tfa_ext.learning.returns import n_step_returns, real_steps
from tfa_ext.learning.schedule import Schedule
from tfa_ext.learning.settings import ReplaySettings
from tfa_ext.networks import support
from tfa_ext.networks.footprint import Footprint
from tfa_ext.networks.world_model import WorldModel
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.policies.inputs import apply_mask, mask_of
from tfa_ext.policies.planner import Planner
from tfa_ext.policies.policy import Mode
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.state import numbered

_TERMS = ("loss", "policy_loss", "value_loss", "prefix_loss", "consistency_loss", "clipped_values")
_TEMPERATURES = [
    (0.5, 1.0),
    (0.5, 0.5),
    (0.75, 0.5),
    (0.75, 0.25),
]  # the paper's, for PUCT's visits


@dataclasses.dataclass(kw_only=True)
class EfficientZeroSettings(ReplaySettings):
    owner = "EfficientZeroAgent"
    search: Literal["gumbel", "puct"] = "gumbel"
    num_simulations: Several = 16
    num_considered: Several = 4
    reanalysis: Share = 1.0
    unroll_steps: Count = 5
    n_steps: Count = 5
    correction_steps: Count = 30_000
    value_coefficient: Weight = 0.5
    consistency_coefficient: Weight = 2.0


class Targets(NamedTuple):
    """For the K + 1 states of an unroll, as `[n, K + 1]`, or for its K steps, as `[n, K]`."""

    actions: tf.Tensor  # steps
    values: tf.Tensor  # states
    prefixes: tf.Tensor  # steps
    is_real: tf.Tensor  # states that were observed
    is_known: tf.Tensor  # states that were observed, or that follow a termination
    is_decision: tf.Tensor  # states where an action was taken


@configurable(EfficientZeroSettings)
class EfficientZeroAgent(Agent):
    """EfficientZero. `train` makes one step on `[N, unroll_steps + n_steps + 1]` windows.

    The gin name `WorldModel` sets its networks. docs/configuration.md explains the keywords.
    """

    model: ReplayModel
    graph_bytes = 340 * 2**20  # each policy has a search, and so has the update

    def __init__(self, time_step_spec: TimeStep, action_spec: NestedSpec, **keywords: Any) -> None:
        self._settings = settings = EfficientZeroSettings(**keywords)
        self._unroll = unroll = settings.unroll_steps
        self.columns = unroll + settings.n_steps + 1
        sizes = (settings.num_simulations, settings.num_considered)
        self._planner = Planner(settings.search, *sizes, settings.gamma, unroll)
        if settings.search == "puct":
            unused.declare("PUCT tries every action", "EfficientZeroAgent.num_considered")
        self._temperature = tf.Variable(1.0, trainable=False, name="temperature")
        self.model = model = ReplayModel(settings, time_step_spec, action_spec, WorldModel)
        info = {"policy": tf.TensorSpec([model.actions.num_parameters])}
        model.make_policies(self._choose, [self._temperature], info)
        trained = model.network.trainable_weights
        optimizer = FirstOrder(settings.optimizer, trained, "EfficientZeroAgent.optimizer")
        super().__init__(model, optimizer, self._cost(), settings.bonus, 4, self.columns)
        self._target = model.target
        self.schedules.append(Schedule(self._temperature, _TEMPERATURES))
        self.saved.target, self.saved.temperature = (
            numbered(model.target_weights),
            self._temperature,
        )
        loss = WindowLoss(self._loss_terms, _TERMS, "WorldModel.support", self._policy_targets)
        self.steps = ReplaySteps(model, optimizer, self.explorer, self._random, loss)

    def update(self, experience: Trajectory, weights: tf.Tensor | None = None) -> Metrics:
        return self.steps.train(experience, weights)

    def measure(self, experience: Trajectory, weights: tf.Tensor | None, training: bool) -> Metrics:
        return self.steps.measure(experience, weights)

    def read(self, buffer: ReplayBuffer, keys: np.ndarray) -> Trajectory:
        """The windows that start at `keys`, with the rewards to learn from."""
        return buffer.sequences(keys, self.steps.transform, packed=True)

    def _initialize(self) -> None:
        self.model.copy_to_target()

    # One update.

    def _policy_targets(self, turn: Turn) -> tf.Tensor:
        """The batch's, as `[N, K + 1, actions]`. Its order is random."""
        rows, experience, share = turn.rows, turn.experience, self._settings.reanalysis
        stored = tf.gather(experience.policy_info["policy"], rows)[:, : self._unroll + 1]
        if not share:
            return stored
        size = dim(rows, 0)
        if isinstance(size, int):
            count = math.ceil(share * size)
        else:
            count = tf.cast(tf.math.ceil(share * tf.cast(size, tf.float32)), tf.int32)
        fresh = self.executor.map(self._reanalyse, rows[:count], experience, turn.seed)
        return tf.concat([fresh, stored[count:]], 0)

    def _reanalyse(self, rows: tf.Tensor, experience: Trajectory, seed: tf.Tensor) -> tf.Tensor:
        rows, columns = tf.maximum(rows, 0), tf.range(self._unroll + 1)
        observation = self.model.observations(experience, rows, columns)
        latent = self._target.represent(self.model.inputs(observation))
        places = tf.reshape(self.model.positions(rows)[:, None] * self.columns + columns, [-1])
        plan = self._planner.plan(self._target, latent, mask_of(observation), (seed, places))
        return tf.reshape(plan.policy, [-1, self._unroll + 1, self.model.actions.num_parameters])

    def _targets(self, rows: tf.Tensor, turn: Turn) -> Targets:
        settings, experience = self._settings, turn.experience
        fields = (experience.step_type, experience.reward, experience.discount, experience.action)
        step_type, reward, discount, action = (tf.gather(field, rows) for field in fields)
        unroll, states = self._unroll, tf.range(self._unroll + 1)
        # The older a sample, the further its actions are from the policy's, so the fewer count.
        lost = tf.cast(tf.gather(turn.batches.ages, rows) / settings.correction_steps, tf.int32)
        lengths = tf.maximum(settings.n_steps - lost, 1)
        returns = n_step_returns(step_type, reward, discount, settings.gamma, unroll + 1, lengths)
        later = self.model.inputs(self.model.observations(experience, rows, returns.column))
        bootstrap = support.decode(self._target.predict(self._target.represent(later))[1])
        # A search goes on through terminations, so the model learns that nothing follows them.
        count, terminates = (x[:, None] for x in real_steps(step_type, discount))
        is_decision = states < count
        draws = uniform(substream(turn.seed, 1), self.model.positions(rows), unroll)
        arbitrary = tf.cast(draws * self.model.actions.num_parameters, tf.int32)
        return Targets(
            tf.where(is_decision[:, :-1], self.model.choices(action)[:, :unroll], arbitrary),
            returns.rewards + returns.weight * tf.reshape(bootstrap, [-1, unroll + 1]),
            tf.cumsum(tf.where(is_decision[:, :-1], reward[:, :unroll], 0.0), 1),
            *(
                tf.cast(x, tf.float32)
                for x in (states <= count, (states <= count) | terminates, is_decision)
            ),
        )

    def _loss_terms(self, rows: tf.Tensor, turn: Turn) -> Metrics:
        model, unroll, targets = self.network, self._unroll, self._targets(rows, turn)
        policies = tf.gather(turn.prepared, rows - turn.rows[0])
        inputs = functools.partial(
            self.model.training_inputs, turn.experience, rows, seed=turn.seed
        )

        latents = [model.represent(inputs([0]), training=True)]
        memory, prefixes = model.blank_memory(latents[0]), []
        for k in range(unroll):
            latent = model.advance(latents[-1], targets.actions[:, k])
            latents.append(0.5 * (latent + tf.stop_gradient(latent)))  # halves the gradient
            logits, memory = model.prefix(latents[-1], memory)
            prefixes.append(logits)

        def joined(parts: list[tf.Tensor]) -> tf.Tensor:
            return tf.reshape(tf.stack(parts, 1), [-1, *parts[0].shape[1:]])

        policy, value = (
            tf.reshape(x, [-1, unroll + 1, x.shape[-1]]) for x in model.predict(joined(latents))
        )
        real = inputs(tf.range(1, unroll + 1))
        wanted = tf.stop_gradient(model.project(model.represent(real)))
        distance = tf.reshape(
            losses.cosine_distance(model.guess(joined(latents[1:])), wanted), [-1, unroll]
        )
        parts = {
            "policy_loss": targets.is_decision * losses.cross_entropy(policies, policy),
            "value_loss": targets.is_known
            * losses.cross_entropy(support.encode(targets.values, model.support), value),
            "prefix_loss": targets.is_known[:, 1:]
            * losses.cross_entropy(
                support.encode(targets.prefixes, model.support), tf.stack(prefixes, 1)
            ),
            "consistency_loss": targets.is_real[:, 1:] * distance,
        }
        terms = {name: tf.reduce_sum(x, 1) / unroll for name, x in parts.items()}
        terms["loss"] = (
            terms["policy_loss"]
            + self._settings.value_coefficient * terms["value_loss"]
            + terms["prefix_loss"]
            + self._settings.consistency_coefficient * terms["consistency_loss"]
        )
        scalars = support.compress(tf.concat([targets.values[:, :1], targets.prefixes], 1))
        is_clipped = tf.reduce_any(tf.abs(scalars) > model.support, 1)
        terms["clipped_values"] = tf.cast(is_clipped, tf.float32)
        return terms | {"errors": tf.abs(support.decode(value[:, 0]) - targets.values[:, 0])}

    # Acting.

    def _choose(
        self, mode: Mode, observation: NestedTensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        rows = tf.range(tf.shape(tf.nest.flatten(observation)[0])[0])
        if mode == "warm_up":
            draws = uniform(seed, rows, self.model.actions.num_parameters)
            policy = tf.nn.softmax(apply_mask(tf.zeros_like(draws), observation))
            return apply_mask(draws, observation), {"policy": policy}
        latent = self.network.represent(self.model.inputs(observation))
        randomness = None if mode == "greedy" else (seed, rows)
        temperature = self._temperature if mode == "collect" else 1.0
        plan = self._planner.plan(
            self.network, latent, mask_of(observation), randomness, temperature
        )
        return plan.scores, {"policy": plan.policy}

    def _cost(self) -> Footprint:
        """The root's pass is kept for the gradient. Those of later states are freed as they go."""
        model, shapes = self.model, []

        def one_step(observation: NestedTensor) -> None:
            shapes.append(model.network(model.inputs(observation))[0].shape[1:])

        cost = model.footprint(one_step, model.time_step_spec.observation)
        nodes = (self._unroll + 1) * (self._planner.num_simulations + 1)
        tree = 8 * nodes * (shapes[0].num_elements() + 2 * model.actions.num_parameters)
        return cost._replace(bytes_per_sample=3 * cost.bytes_per_sample + tree)
