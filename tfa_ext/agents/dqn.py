"""DQN (Mnih et al. 2015), with the parts of Rainbow (Hessel et al. 2018) and a quantile head."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import errors
from tfa_ext.agents.agent import Agent
from tfa_ext.compute.executor import Metrics
from tfa_ext.compute.random_stream import substream, uniform
from tfa_ext.configuration import unused
from tfa_ext.keywords import Count, Several, Share, Switch, Whole, configurable
from tfa_ext.learning import q_heads
from tfa_ext.learning.replay_model import ReplayModel
from tfa_ext.learning.replay_steps import ReplaySteps, Turn, WindowLoss
from tfa_ext.learning.returns import n_step_returns
from tfa_ext.learning.schedule import Decay
from tfa_ext.learning.settings import ReplaySettings
from tfa_ext.networks.dqn import DqnNetwork
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.policies.inputs import apply_mask
from tfa_ext.policies.policy import Mode
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.state import numbered

_TERMS = ("loss", "q_value", "td_error", "clipped_values")


@dataclasses.dataclass(kw_only=True)
class DqnSettings(ReplaySettings):
    owner = "DqnAgent"
    head: Literal["quantile", "categorical", "scalar"] = "quantile"
    num_atoms: Several = 32
    value_range: Sequence[float] = (-10.0, 10.0)
    huber: Switch = False
    double: Switch = True
    n_steps: Count = 3
    epsilon: Share = 0.01
    epsilon_decay_steps: Whole = 10_000
    eval_epsilon: Share = 0.001


@configurable(DqnSettings)
class DqnAgent(Agent):
    """DQN. `train` makes one step on `[N, n_steps + 1]` windows from any buffer.

    The gin name `DqnNetwork` sets its network. docs/configuration.md explains the keywords.
    """

    model: ReplayModel
    columns = 2  # of what `read` returns
    graph_bytes = 50 * 2**20  # an allowance, which benchmarks/memory_plan.py checks

    def __init__(self, time_step_spec: TimeStep, action_spec: NestedSpec, **keywords: Any) -> None:
        self._settings = settings = DqnSettings(**keywords)
        self._head = _make_head(settings)
        network = functools.partial(DqnNetwork, num_atoms=self._head.atoms)
        self.model = model = ReplayModel(settings, time_step_spec, action_spec, network)
        self._decay = Decay(model.counter, settings.updates_per_step, settings.epsilon_decay_steps)
        model.make_policies(self._choose, [model.counter])
        trained = model.network.trainable_weights
        optimizer = FirstOrder(settings.optimizer, trained, "DqnAgent.optimizer")
        cost = model.footprint(self.q_values, model.time_step_spec.observation)
        cost = cost._replace(bytes_per_sample=2 * cost.bytes_per_sample + 16 * self._head.atoms**2)
        super().__init__(model, optimizer, cost, settings.bonus, 2, settings.n_steps + 1)
        self._target = model.target
        self.saved.target, self.saved.epsilon = numbered(model.target_weights), self._decay
        loss = WindowLoss(self._loss_terms, _TERMS, "DqnAgent.value_range")
        self.steps = ReplaySteps(model, optimizer, self.explorer, self._random, loss)

    def update(self, experience: Trajectory, weights: tf.Tensor | None = None) -> Metrics:
        return self.steps.train(experience, weights)

    def measure(self, experience: Trajectory, weights: tf.Tensor | None, training: bool) -> Metrics:
        return self.steps.measure(experience, weights)

    def read(self, buffer: ReplayBuffer, keys: np.ndarray) -> Trajectory:
        """The windows that start at `keys`, with the rewards to learn from."""
        return buffer.transitions(keys, self._settings.gamma, self.steps.transform, packed=True)

    def _loss_terms(self, rows: tf.Tensor, turn: Turn) -> Metrics:
        model, head, experience = self.model, self._head, turn.experience
        fields = (experience.step_type, experience.reward, experience.discount, experience.action)
        step_type, reward, discount, action = (tf.gather(field, rows) for field in fields)
        returns = n_step_returns(step_type, reward, discount, self._settings.gamma)
        # One draw of the weights' noise serves a whole batch, however it is cut into chunks.
        noise = [self._noise(substream(turn.seed, i), tf.zeros([1], tf.int32)) for i in range(3)]

        following = model.observations(experience, rows, returns.column)
        given = model.training_inputs(experience, rows, returns.column, turn.seed)
        theirs = judge = model.target(given, noise=noise[0])[0]
        if self._settings.double:
            judge = model.network(given, noise=noise[1])[0]
        best = tf.argmax(apply_mask(head.mean(judge), following), 1, tf.int32)
        target = (returns.rewards, returns.weight, _of_action(theirs, best))

        given = model.training_inputs(experience, rows, [0], turn.seed)
        outputs = model.network(given, training=True, noise=noise[2])[0]
        taken = _of_action(outputs, model.choices(action)[:, 0])
        loss, error = head.loss(taken, *target)
        return {
            "loss": loss,
            "q_value": head.mean(taken),
            "td_error": error,
            "clipped_values": tf.cast(head.is_beyond_range(*target), tf.float32),
            "errors": error,
        }

    def q_values(self, observation: NestedTensor) -> tf.Tensor:
        """The expected return `[N, actions]` of each action, for a batch of observations."""
        return self._head.mean(self.model.network(self.model.inputs(observation))[0])

    def follow_budget(self, progress: float, annealing: float) -> dict[str, float]:
        epsilon = float(self.executor.call(self._epsilon))
        return super().follow_budget(progress, annealing) | {"epsilon": epsilon}

    def _initialize(self) -> None:
        self.model.copy_to_target()

    def _noise(self, seed: tf.Tensor, positions: tf.Tensor) -> tf.Tensor | None:
        size = self.model.network.noise_size
        return tf.math.ndtri(uniform(seed, positions, size)) if size else None

    def _epsilon(self) -> tf.Tensor:
        return self._settings.epsilon + (1.0 - self._settings.epsilon) * self._decay.left()

    def _choose(self, mode: Mode, observation: NestedTensor, seed: tf.Tensor) -> Any:
        if mode == "greedy":
            return apply_mask(self.q_values(observation), observation), ()
        model, rows = self.model, tf.range(tf.shape(tf.nest.flatten(observation)[0])[0])
        draws = uniform(seed, rows, 1 + model.actions.num_parameters)
        scores = draws[:, 1:]
        if mode != "warm_up":
            is_collecting = mode == "collect"
            noise = self._noise(substream(seed, 2**20), rows) if is_collecting else None
            values = self._head.mean(model.network(model.inputs(observation), noise=noise)[0])
            epsilon = self._epsilon() if is_collecting else self._settings.eval_epsilon
            scores = tf.where(draws[:, :1] < epsilon, scores, values)
        return apply_mask(scores, observation), ()


def _of_action(outputs: tf.Tensor, choices: tf.Tensor) -> tf.Tensor:
    """From `[N, actions, atoms]` to `[N, atoms]`."""
    return tf.reduce_sum(outputs * tf.one_hot(choices, outputs.shape[1])[:, :, None], 1)


def _make_head(settings: DqnSettings) -> q_heads.Head:
    setting, given, why = (
        "DqnAgent.value_range",
        settings.value_range,
        f"its head is {settings.head}",
    )
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    ends = [errors.check_float(setting, end, -1e30) for end in given] if is_pair else []
    if not ends or ends[0] >= ends[1]:
        raise errors.refuse(setting, given, "(lowest, highest), such as (-10, 10)")
    if settings.head == "categorical":
        unused.declare(why, "DqnAgent.huber")
        return q_heads.Categorical(settings.num_atoms, *ends)
    unused.declare(why, setting, "DqnAgent.clip_returns")
    if settings.head == "quantile":
        unused.declare(why, "DqnAgent.huber")
        return q_heads.Quantiles(settings.num_atoms)
    unused.declare(why, "DqnAgent.num_atoms")
    return q_heads.Scalar(settings.huber)
