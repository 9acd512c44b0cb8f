"""DQN (Mnih et al. 2015), with the parts of Rainbow (Hessel et al. 2018) and a quantile head."""

import functools
from collections.abc import Sequence

import gin
import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import errors
from tfa_ext.agents import n_step, q_heads
from tfa_ext.agents.algorithm import Mode
from tfa_ext.agents.choice_policy import ChoicePolicy
from tfa_ext.agents.inputs import apply_mask
from tfa_ext.agents.replay_agent import Batches, ReplayAgent, Step
from tfa_ext.bonuses.base import Bonus
from tfa_ext.compute.executor import Metrics
from tfa_ext.compute.random_stream import substream, uniform
from tfa_ext.networks.dqn import DqnNetwork
from tfa_ext.networks.footprint import Footprint, measure_footprint
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.replay.buffer import ReplayBuffer


@gin.configurable(
    module="tfa_ext", denylist=["time_step_spec", "action_spec", "train_step_counter"]
)
class DqnAgent(ReplayAgent):
    """DQN. `train` makes one step on `[N, n_steps + 1]` windows from any buffer.

    Its network is set by the gin name `DqnNetwork`.

    Args:
        time_step_spec: Of the environment.
        action_spec: One bounded integer.
        optimizer: A Keras 2 optimiser. None is Adam, set by the gin name `Adam`.
        bonus: Any `Bonus`. Its `coefficient` times its scaled value is added to the reward.
        bonus_refresh: Stored steps whose bonus is scored again, for each new step.
        head: 'quantile', 'categorical' or 'scalar'.
        num_atoms: The quantiles, or the categorical head's values.
        value_range: The categorical head's lowest and highest value.
        double: Whether the online network picks the action that the target network values.
        n_steps: The rewards in a target.
        gamma: The discount.
        batch_size: Samples in an update, over all workers.
        updates_per_step: Updates for each step of any environment.
        target_period: Updates between two copies into the target network.
        warm_up_steps: Random steps, over all environments, that fill the buffer first.
        epsilon: The final chance of a random action while collecting.
        epsilon_decay_steps: Steps over which that chance falls from 1.
        eval_epsilon: The chance of a random action when an evaluation samples.
        augment: Whether replayed images are shifted at random, and raw ones changed in brightness.
        normalize_observations: Whether to standardise the network's inputs, other than images.
        pixels: A `StandardizedPixels`. None divides images by 255.
        reward_transform: 'none' or 'sign'.
        anneal_learning_rate: Whether `train_eval` lowers the rate linearly to zero at its budget.
        chunk_size: Samples that become floats at once. It changes memory and speed, not results.
        train_step_counter: Counts updates. None makes one.
    """

    columns = 2
    graph_bytes = 50 * 2**20
    passes_per_update = 2
    _TERMS = ("loss", "q_value", "td_error")

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        *,
        optimizer: tf_keras.optimizers.Optimizer | None = None,
        bonus: Bonus | None = None,
        bonus_refresh: int = 16,
        head: str = "quantile",
        num_atoms: int = 32,
        value_range: Sequence[float] = (-10.0, 10.0),
        double: bool = True,
        n_steps: int = 3,
        gamma: float = 0.99,
        batch_size: int = 64,
        updates_per_step: float = 0.25,
        target_period: int = 100,
        warm_up_steps: int = 1024,
        epsilon: float = 0.01,
        epsilon_decay_steps: int = 10_000,
        eval_epsilon: float = 0.001,
        augment: bool = False,
        normalize_observations: bool = True,
        pixels: StandardizedPixels | None = None,
        reward_transform: str = "none",
        anneal_learning_rate: bool = False,
        chunk_size: int | None = None,
        train_step_counter: tf.Variable | None = None,
    ) -> None:
        self.bonus_refresh = errors.check_int("DqnAgent.bonus_refresh", bonus_refresh)
        self._head = _make_head(head, num_atoms, value_range)
        self._double = errors.check_bool("DqnAgent.double", double)
        self.horizon = errors.check_int("DqnAgent.n_steps", n_steps)
        self._final_epsilon = errors.check_float("DqnAgent.epsilon", epsilon, 0, 1)
        self._decay_steps = errors.check_int("DqnAgent.epsilon_decay_steps", epsilon_decay_steps, 0)
        self._eval_epsilon = errors.check_float("DqnAgent.eval_epsilon", eval_epsilon, 0, 1)
        super().__init__(
            "DqnAgent",
            time_step_spec,
            action_spec,
            functools.partial(DqnNetwork, num_atoms=self._head.atoms),
            optimizer=optimizer,
            bonus=bonus,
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

    def q_values(self, observation: NestedTensor) -> tf.Tensor:
        """The expected return `[N, actions]` of each action, for a batch of observations."""
        return self._head.mean(self.network(self._inputs(observation))[0])

    def read(self, buffer: ReplayBuffer, keys: np.ndarray) -> Trajectory:
        transform = np.sign if self._takes_sign else np.asarray
        return buffer.transitions(keys, self._gamma, transform, packed=True)

    def follow_budget(self, progress: float) -> dict[str, float]:
        return super().follow_budget(progress) | {
            "epsilon": float(self.executor.call(self._epsilon))
        }

    def _loss_terms(
        self, rows: tf.Tensor, experience: Trajectory, batches: Batches, step: Step
    ) -> tuple[Metrics, tf.Tensor]:
        fields = (experience.step_type, experience.reward, experience.discount, experience.action)
        step_type, reward, discount, action = (tf.gather(field, rows) for field in fields)
        returns = n_step.n_step_returns(step_type, reward, discount, self._gamma)
        # One draw of the weights' noise serves a whole batch, however it is cut into chunks.
        noise = [self._noise(substream(step.seed, i), tf.zeros([1], tf.int32)) for i in range(3)]

        following = self._observations(experience, rows, returns.column)
        given = self._training_inputs(experience, rows, returns.column, step.seed)
        theirs = judge = self._target(given, noise=noise[0])[0]
        if self._double:
            judge = self.network(given, noise=noise[1])[0]
        best = tf.argmax(apply_mask(self._head.mean(judge), following), 1, tf.int32)

        given = self._training_inputs(experience, rows, [0], step.seed)
        outputs = self.network(given, training=True, noise=noise[2])[0]
        taken = _of_action(outputs, self._choices(action)[:, 0])
        loss, error = self._head.loss(taken, *returns[:2], _of_action(theirs, best))
        return {"loss": loss, "q_value": self._head.mean(taken), "td_error": error}, error

    def _noise(self, seed: tf.Tensor, positions: tf.Tensor) -> tf.Tensor | None:
        size = self.network.noise_size
        return tf.math.ndtri(uniform(seed, positions, size)) if size else None

    def _epsilon(self) -> tf.Tensor:
        """It follows the updates made, so it falls under stock drivers too."""
        steps = tf.cast(self.train_step_counter, tf.float32) / self.updates_per_step
        left = (
            tf.maximum(1.0 - steps / self._decay_steps, 0.0) if self._decay_steps else 0.0 * steps
        )
        return self._final_epsilon + (1.0 - self._final_epsilon) * left

    def _choose(
        self, mode: Mode, observation: NestedTensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, tuple[()]]:
        if mode == "greedy":
            return apply_mask(self.q_values(observation), observation), ()
        rows = tf.range(tf.shape(tf.nest.flatten(observation)[0])[0])
        draws = uniform(seed, rows, 1 + self.actions.num_parameters)
        scores = draws[:, 1:]
        if mode != "warm_up":
            is_collecting = mode == "collect"
            noise = self._noise(substream(seed, 2**20), rows) if is_collecting else None
            values = self._head.mean(self.network(self._inputs(observation), noise=noise)[0])
            epsilon = self._epsilon() if is_collecting else self._eval_epsilon
            scores = tf.where(draws[:, :1] < epsilon, scores, values)
        return apply_mask(scores, observation), ()

    def _make_policy(self, time_step_spec: TimeStep, mode: Mode) -> ChoicePolicy:
        read = self._acting_variables() + [self.train_step_counter] * (mode == "collect")
        choose, worker = functools.partial(self._choose, mode), self.executor.replicas.worker_index
        return ChoicePolicy(time_step_spec, self.actions, choose, read, mode != "greedy", worker)

    def _footprint(self) -> Footprint:
        size, is_dense = measure_footprint(self.q_values, self.time_step_spec.observation)
        return Footprint(2 * size + 16 * self._head.atoms**2, is_dense)


def _of_action(outputs: tf.Tensor, choices: tf.Tensor) -> tf.Tensor:
    """From `[N, actions, atoms]` to `[N, atoms]`."""
    return tf.reduce_sum(outputs * tf.one_hot(choices, outputs.shape[1])[:, :, None], 1)


def _make_head(head: str, num_atoms: int, value_range: Sequence[float]) -> q_heads.Head:
    errors.check_choice("DqnAgent.head", head, ("quantile", "categorical", "scalar"))
    atoms = errors.check_int("DqnAgent.num_atoms", num_atoms, 2)
    setting = "DqnAgent.value_range"
    is_pair = isinstance(value_range, tuple | list) and len(value_range) == 2
    ends = [errors.check_float(setting, end, -1e30) for end in value_range] if is_pair else []
    if not ends or ends[0] >= ends[1]:
        raise errors.refuse(setting, value_range, "(lowest, highest), such as (-10, 10)")
    if head == "categorical":
        return q_heads.Categorical(atoms, *ends)
    return q_heads.Quantiles(atoms) if head == "quantile" else q_heads.Scalar(1)
