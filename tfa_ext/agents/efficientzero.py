"""EfficientZero (Ye et al. 2021), by default with the Gumbel search of its second version."""

import functools
import math
from typing import NamedTuple

import gin
import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import console, errors
from tfa_ext.agents import losses, n_step
from tfa_ext.agents.algorithm import Mode
from tfa_ext.agents.choice_policy import ChoicePolicy
from tfa_ext.agents.inputs import apply_mask, mask_of
from tfa_ext.agents.planner import Planner
from tfa_ext.agents.replay_agent import Batches, ReplayAgent, Step
from tfa_ext.compute.executor import Metrics, dim
from tfa_ext.compute.random_stream import substream, uniform
from tfa_ext.networks import support
from tfa_ext.networks.footprint import Footprint, measure_footprint
from tfa_ext.networks.world_model import WorldModel
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.replay.buffer import ReplayBuffer


class Targets(NamedTuple):
    """For the K + 1 states of an unroll, as `[n, K + 1]`, or for its K steps, as `[n, K]`."""

    actions: tf.Tensor  # steps
    values: tf.Tensor  # states
    prefixes: tf.Tensor  # steps
    is_real: tf.Tensor  # states that were observed
    is_known: tf.Tensor  # states that were observed, or that follow a termination
    is_decision: tf.Tensor  # states where an action was taken


@gin.configurable(
    module="tfa_ext", denylist=["time_step_spec", "action_spec", "train_step_counter"]
)
class EfficientZeroAgent(ReplayAgent):
    """EfficientZero. `train` makes one step on `[N, unroll_steps + n_steps + 1]` windows.

    Its networks are set by the gin name `WorldModel`.

    Args:
        time_step_spec: Of the environment.
        action_spec: One bounded integer.
        optimizer: A Keras 2 optimiser. None is Adam, set by the gin name `Adam`.
        search: 'gumbel' or 'puct'.
        num_simulations: New nodes in each search.
        num_considered: The most actions that Gumbel search tries at the root.
        reanalysis: The share of each batch whose policy targets are searched again.
        unroll_steps: Steps that the model is trained ahead, and that a value prefix spans.
        n_steps: The most rewards in a value target.
        correction_steps: A value target has one reward fewer for each so many steps of its age.
        value_coefficient: The weight of the value's loss.
        consistency_coefficient: The weight of the consistency loss.
        gamma: The discount.
        batch_size: Samples in an update, over all workers.
        updates_per_step: Updates for each step of any environment.
        target_period: Updates between two copies into the network that makes the targets.
        warm_up_steps: Random steps, over all environments, that fill the buffer first.
        augment: Whether replayed images are shifted at random, and raw ones changed in brightness.
        normalize_observations: Whether to standardise the network's inputs, other than images.
        pixels: A `StandardizedPixels`. None divides images by 255.
        reward_transform: 'none' or 'sign'.
        anneal_learning_rate: Whether `train_eval` lowers the rate linearly to zero at its budget.
        chunk_size: Windows that become floats at once. It changes memory and speed, not results.
        train_step_counter: Counts updates. None makes one.
    """

    network: WorldModel
    graph_bytes = 340 * 2**20  # each policy has a search, and so has the update
    passes_per_update = 4
    _TERMS = (
        "loss",
        "policy_loss",
        "value_loss",
        "prefix_loss",
        "consistency_loss",
        "clipped_values",
    )

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        *,
        optimizer: tf_keras.optimizers.Optimizer | None = None,
        search: str = "gumbel",
        num_simulations: int = 16,
        num_considered: int = 4,
        reanalysis: float = 1.0,
        unroll_steps: int = 5,
        n_steps: int = 5,
        correction_steps: int = 30_000,
        value_coefficient: float = 0.5,
        consistency_coefficient: float = 2.0,
        gamma: float = 0.99,
        batch_size: int = 64,
        updates_per_step: float = 0.25,
        target_period: int = 100,
        warm_up_steps: int = 1024,
        augment: bool = False,
        normalize_observations: bool = True,
        pixels: StandardizedPixels | None = None,
        reward_transform: str = "none",
        anneal_learning_rate: bool = False,
        chunk_size: int | None = None,
        train_step_counter: tf.Variable | None = None,
    ) -> None:
        name = "EfficientZeroAgent"
        self._unroll = errors.check_int(f"{name}.unroll_steps", unroll_steps)
        self._n_steps = errors.check_int(f"{name}.n_steps", n_steps)
        self.horizon, self.columns = self._unroll + self._n_steps, self._unroll + self._n_steps + 1
        self._planner = Planner(
            errors.check_choice(f"{name}.search", search, ("gumbel", "puct")),
            errors.check_int(f"{name}.num_simulations", num_simulations, 2),
            errors.check_int(f"{name}.num_considered", num_considered, 2),
            errors.check_float(f"{name}.gamma", gamma, 0, 1),
            self._unroll,
        )
        self._reanalysis = errors.check_float(f"{name}.reanalysis", reanalysis, 0, 1)
        self._correction_steps = errors.check_int(f"{name}.correction_steps", correction_steps)
        self._value_weight = errors.check_float(f"{name}.value_coefficient", value_coefficient)
        self._consistency_weight = errors.check_float(
            f"{name}.consistency_coefficient", consistency_coefficient
        )
        self._temperature = tf.Variable(1.0, trainable=False, name="temperature")
        self._has_warned = False
        super().__init__(
            name,
            time_step_spec,
            action_spec,
            WorldModel,
            optimizer=optimizer,
            bonus=None,
            gamma=gamma,
            batch_size=batch_size,
            updates_per_step=updates_per_step,
            target_period=target_period,
            warm_up_steps=warm_up_steps,
            augment=augment,
            normalize_observations=normalize_observations,
            pixels=pixels,
            reward_transform=reward_transform,
            anneal_learning_rate=anneal_learning_rate,
            chunk_size=chunk_size,
            train_step_counter=train_step_counter,
        )

    def read(self, buffer: ReplayBuffer, keys: np.ndarray) -> Trajectory:
        windows = buffer.sequences(keys, packed=True)
        return windows._replace(reward=np.sign(windows.reward)) if self._takes_sign else windows

    def follow_budget(self, progress: float) -> dict[str, float]:
        """PUCT samples its visits at the paper's temperatures."""
        self._temperature.assign(1.0 if progress < 0.5 else 0.5 if progress < 0.75 else 0.25)
        return super().follow_budget(progress)

    def conclude(self, metrics: dict[str, float]) -> dict[str, float]:
        if metrics.get("clipped_values") and not self._has_warned:
            self._has_warned = True
            largest = float(support.expand(float(self.network.support)))
            console.warn(
                f"Warning: some returns are beyond ±{largest:,.0f}, the most that the model can "
                "predict, and are learnt as that. Scale the rewards, or raise WorldModel.support."
            )
        return super().conclude(metrics)

    # One update.

    def _prepare(self, rows: tf.Tensor, experience: Trajectory, seed: tf.Tensor) -> tf.Tensor:
        """The batch's policy targets `[N, K + 1, actions]`. Its order is random."""
        stored = tf.gather(experience.policy_info["policy"], rows)[:, : self._unroll + 1]
        if not self._reanalysis:
            return stored
        size = dim(rows, 0)
        if isinstance(size, int):
            count = math.ceil(self._reanalysis * size)
        else:
            count = tf.cast(tf.math.ceil(self._reanalysis * tf.cast(size, tf.float32)), tf.int32)
        fresh = self.executor.map(self._reanalyse, rows[:count], experience, seed)
        return tf.concat([fresh, stored[count:]], 0)

    def _reanalyse(self, rows: tf.Tensor, experience: Trajectory, seed: tf.Tensor) -> tf.Tensor:
        rows, columns = tf.maximum(rows, 0), tf.range(self._unroll + 1)
        observation = self._observations(experience, rows, columns)
        latent = self._target.represent(self._inputs(observation))
        places = tf.reshape(self._positions(rows)[:, None] * self.columns + columns, [-1])
        plan = self._planner.plan(self._target, latent, mask_of(observation), (seed, places))
        return tf.reshape(plan.policy, [-1, self._unroll + 1, self.actions.num_parameters])

    def _targets(
        self, rows: tf.Tensor, experience: Trajectory, batches: Batches, seed: tf.Tensor
    ) -> Targets:
        fields = (experience.step_type, experience.reward, experience.discount, experience.action)
        step_type, reward, discount, action = (tf.gather(field, rows) for field in fields)
        unroll, states = self._unroll, tf.range(self._unroll + 1)
        # The older a sample, the further its actions are from the policy's, so the fewer count.
        lost = tf.cast(tf.gather(batches.ages, rows) / self._correction_steps, tf.int32)
        lengths = tf.maximum(self._n_steps - lost, 1)
        returns = n_step.n_step_returns(
            step_type, reward, discount, self._gamma, unroll + 1, lengths
        )
        later = self._inputs(self._observations(experience, rows, returns.column))
        bootstrap = support.decode(self._target.predict(self._target.represent(later))[1])
        # A search goes on through terminations, so the model learns that nothing follows them.
        count, terminates = (x[:, None] for x in n_step.real_steps(step_type, discount))
        is_decision = states < count
        draws = uniform(substream(seed, 1), self._positions(rows), unroll)
        arbitrary = tf.cast(draws * self.actions.num_parameters, tf.int32)
        return Targets(
            tf.where(is_decision[:, :-1], self._choices(action)[:, :unroll], arbitrary),
            returns.rewards + returns.weight * tf.reshape(bootstrap, [-1, unroll + 1]),
            tf.cumsum(tf.where(is_decision[:, :-1], reward[:, :unroll], 0.0), 1),
            *(
                tf.cast(x, tf.float32)
                for x in (states <= count, (states <= count) | terminates, is_decision)
            ),
        )

    def _loss_terms(
        self, rows: tf.Tensor, experience: Trajectory, batches: Batches, step: Step
    ) -> tuple[Metrics, tf.Tensor]:
        model, unroll = self.network, self._unroll
        targets = self._targets(rows, experience, batches, step.seed)
        policies = tf.gather(step.prepared, rows - step.first_row)

        latents = [model.represent(self._training_inputs(experience, rows, [0], step.seed))]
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
        real = self._training_inputs(experience, rows, tf.range(1, unroll + 1), step.seed)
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
            + self._value_weight * terms["value_loss"]
            + terms["prefix_loss"]
            + self._consistency_weight * terms["consistency_loss"]
        )
        is_clipped = tf.abs(support.compress(targets.values[:, 0])) > model.support
        terms["clipped_values"] = tf.cast(is_clipped, tf.float32)
        return terms, tf.abs(support.decode(value[:, 0]) - targets.values[:, 0])

    # Acting.

    def _choose(
        self, mode: Mode, observation: NestedTensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        rows = tf.range(tf.shape(tf.nest.flatten(observation)[0])[0])
        if mode == "warm_up":
            draws = uniform(seed, rows, self.actions.num_parameters)
            policy = tf.nn.softmax(apply_mask(tf.zeros_like(draws), observation))
            return apply_mask(draws, observation), {"policy": policy}
        latent = self.network.represent(self._inputs(observation))
        randomness = None if mode == "greedy" else (seed, rows)
        temperature = self._temperature if mode == "collect" else 1.0
        plan = self._planner.plan(
            self.network, latent, mask_of(observation), randomness, temperature
        )
        return plan.scores, {"policy": plan.policy}

    def _make_policy(self, time_step_spec: TimeStep, mode: Mode) -> ChoicePolicy:
        info = {"policy": tf.TensorSpec([self.actions.num_parameters])}
        return ChoicePolicy(
            time_step_spec,
            self.actions,
            functools.partial(self._choose, mode),
            self._acting_variables() + [self._temperature] * (mode == "collect"),
            mode != "greedy",
            self.executor.replicas.worker_index,
            info if mode in ("collect", "warm_up") else (),
        )

    def _footprint(self) -> Footprint:
        """The root's pass is kept for the gradient. Those of later states are freed as they go."""
        model, seen = self.network, self.time_step_spec.observation
        shapes = []

        def one_step(observation: NestedTensor) -> None:
            shapes.append(model(self._inputs(observation))[0].shape[1:])

        size, is_dense = measure_footprint(one_step, seen)
        nodes = (self._unroll + 1) * (self._planner.num_simulations + 1)
        tree = 8 * nodes * (shapes[0].num_elements() + 2 * self.actions.num_parameters)
        return Footprint(3 * size + tree, is_dense)
