"""Runs a bonus. It owns the scale, and what each environment remembers of its episode."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import errors, state
from tfa_ext.compute.executor import Executor, Metrics, dim, in_python
from tfa_ext.networks.footprint import Footprint
from tfa_ext.normalization.returns import ReturnScaler
from tfa_ext.optimizers.interface import Optimizer
from tfa_ext.rollout.frames import observations_at
from tfa_ext.supervision import phases


class Novelty(NamedTuple):
    """The bonus of each of a rollout's `[B, T]` transitions. Boundary rows get zero."""

    raw: tf.Tensor
    scaled: tf.Tensor
    target_features: tf.Tensor | None = None  # RND's [B × T, D], so that its target runs once


class BonusRunner:
    """A bonus of ours fills these attributes as it is built.

    Attributes:
        saved: Its parts that a checkpoint holds, by name, beside those found among its attributes.
        costs, optimizers: Of its networks, which share the agent's chunks.
        parts: The runners of bonuses inside it.
    """

    def __init__(self, bonus: Any, executor: Executor, is_alone: bool = False) -> None:
        self.bonus, self.executor, self._is_alone = bonus, executor, is_alone
        self.name, self.gin_name = type(bonus).__name__, bonus._settings.owner
        self._scaler = ReturnScaler(bonus.gamma, bonus.scale_memory)
        bonus.scaler = self._scaler  # where a `Checkpointer` finds it
        self.saved: dict[str, Any] = {"scaler": self._scaler}
        self.costs: list[Footprint] = []
        self.optimizers: list[Optimizer] = []
        self.parts: list[BonusRunner] = []
        self.numbers: state.PlainValues | None = None
        self.paid_share = 0.0  # of the last rollout's transitions
        self._memories: dict[Any, np.ndarray] = {}  # of the live episodes, and the replayed ones
        self._is_replaying = False

    # For the agent.

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """The bonus's raw values, divided by the running deviation of their discounted sum."""
        result = self.bonus.score(experience, learn)
        raw, _, features = result if isinstance(result, Novelty) else (result, None, None)
        novelty = Novelty(*self._scale(experience, raw, learn), features)
        if tf.executing_eagerly() and not np.isfinite(novelty.scaled).all():
            raise errors.TrainingError(
                f"{self.name} gave a bonus that is not finite, and the agent did not learn from "
                "it. Look for a division by zero, or lower the bonus's learning rate."
            )
        return novelty

    def rescore(self, experience: Trajectory) -> Novelty:
        """Scores old steps without learning. Their episodes go on from the previous call's."""
        self._set_replaying(True)
        try:
            return self.score(experience, learn=False)
        finally:
            self._set_replaying(False)

    def reward(self, novelty: Novelty) -> tf.Tensor:
        """What an agent with one value adds to the environment's reward."""
        return self.bonus.coefficient * novelty.scaled

    def train(
        self, experience: Trajectory, novelty: Novelty, num_epochs: int = 1, count: int = 1
    ) -> Metrics:
        """Trains the bonus with `count` minibatches in each epoch."""
        loss = self.bonus.train(experience, novelty, num_epochs, count)
        return {} if loss is None else {"predictor_loss": loss}

    def conclude(self) -> dict[str, float]:
        """Call it from Python after each update. Returns the bonus's own metrics."""
        for optimizer in self.optimizers:
            optimizer.raise_if_failing()
        if self.numbers and (grown := self.numbers.resized_containers()):
            raise errors.TrainingError(
                f"{self.name}.{grown[0]} changes, but no checkpoint holds it and the memory plan "
                "does not count it. Keep it in a NumPy array or a variable of a fixed shape."
            )
        try:
            return {name: float(value) for name, value in self.bonus.metrics().items()}
        except (AttributeError, TypeError, ValueError) as error:
            message = f"{self.name}.metrics must return a dict of numbers: {error}"
            raise errors.TrainingError(message) from error

    def state_variables(self) -> state.State:
        listed = state.nest_state(**self.saved, numbers=self.numbers)
        derived = [variable for each in self.optimizers for variable in cast(Any, each).variables]
        return listed | state.own_state(self.bonus, known=[*listed.values(), *derived])

    @property
    def against_the_task(self) -> list[str]:
        """The settings that weigh its advantage against the task's, which need two values."""
        return [f"{self.gin_name}.{x}" for x in ("extrinsic_coefficient", "yields_at", "breadth")]

    @property
    def needs_whole_episodes(self) -> bool:
        return self.bonus._needs_whole_episodes

    @property
    def own_bytes(self) -> int:
        return state.size_in_bytes(x for k, x in self.state_variables().items() if state.is_own(k))

    def host_bytes(self, num_envs: int, length: int) -> int:
        """What the memory plan lists under `bonus`."""
        return self.bonus.memory(num_envs, length) + self.own_bytes

    # For the bonus.

    def novelty(self, experience: Trajectory, raw: tf.Tensor, learn: bool) -> Novelty:
        """What `Bonus.score` returns. Under an agent, the scale waits for any override's result."""
        return Novelty(*self._scale(experience, raw, learn and self._is_alone))

    def visits(self, experience: Trajectory, learn: bool) -> tf.Tensor:
        """The raw bonus from `visit`, which runs in Python even when a graph is being built."""

        def run(rollout: Trajectory) -> list[np.ndarray]:
            if learn:
                return [self._walk(rollout, learn)]
            with state.unchanged(state.own_state(self.bonus) | state.nest_state(n=self.numbers)):
                return [self._walk(rollout, learn)]

        given = experience._replace(policy_info=())
        return in_python(run, [given], [tf.TensorSpec(experience.step_type[:, :-1].shape)])[0]

    def memory(self, count: int, learn: bool, blank: Callable[[], Any]) -> Any:
        """What `count` environments remember of their episodes, each of which began as `blank()`.

        A pass that neither learns nor replays gets a copy. A resumed run starts new episodes.
        """
        key = (blank, self._is_replaying)
        memory = self._memories.get(key)
        if memory is None or len(memory) != count:
            if blank() is None:
                return None
            memory = np.array([blank() for _ in range(count)])
        if not (learn or self._is_replaying):
            return memory.copy()
        self._memories[key] = memory
        return memory

    def _set_replaying(self, is_replaying: bool) -> None:
        self._is_replaying = is_replaying
        for part in self.parts:
            part._set_replaying(is_replaying)

    def _scale(self, experience: Trajectory, raw: Any, learn: bool) -> tuple[tf.Tensor, tf.Tensor]:
        raw, wanted = tf.cast(raw, tf.float32), experience.step_type[:, :-1].shape
        if not raw.shape.is_compatible_with(wanted):
            raise errors.TrainingError(
                f"{self.name}.score returned shape {raw.shape}. Return one number for each "
                f"transition: {wanted}, a column fewer than the trajectory has."
            )
        if not learn:
            return self.executor.call(self._scaled, experience.step_type, raw, learn)
        self._scaler.resize(dim(raw, 0) * self.executor.replicas.num_workers)
        return self.executor.fused(self._scaled, experience.step_type, raw, learn)

    def _scaled(self, step_type: tf.Tensor, raw: tf.Tensor, learn: bool) -> tuple[tf.Tensor, ...]:
        is_real_step = step_type[:, :-1] != StepType.LAST
        raw = tf.where(is_real_step, raw, 0.0)
        if learn:
            everyones = map(self.executor.replicas.join_workers, (raw, is_real_step))
            self.executor.call(self._scaler.update, *everyones, self.bonus.episodic)
        return raw, self.executor.call(self._scaler.scale, raw)

    def _walk(self, experience: Trajectory, learn: bool) -> np.ndarray:
        outcomes = (experience.step_type, experience.action, experience.reward)
        step_type, action, reward = tf.nest.map_structure(np.asarray, outcomes)
        raw = np.zeros_like(reward[:, :-1])
        memory = self.memory(len(step_type), learn, self.bonus.reset)
        is_first, is_real_step = step_type == StepType.FIRST, step_type != StepType.LAST
        observation = observations_at(experience, 0)
        for t in range(raw.shape[1]):
            phases.poll()
            if is_first[:, t].any():
                self._restart(memory, is_first[:, t])
                _on_rows(self._visit, is_first[:, t], memory, observation)
            observation, rows = observations_at(experience, t + 1), is_real_step[:, t]
            if rows.any():
                heard = tf.nest.map_structure(lambda x, t=t: x[:, t], (action, reward))
                raw[rows, t] = _on_rows(self._visit, rows, memory, observation, heard)
        self._restart(memory, is_first[:, -1])  # stock drivers do not repeat that column
        if learn:
            self.paid_share = float(np.sum(raw > 0) / max(1, is_real_step[:, :-1].sum()))
        return raw

    def _restart(self, memory: np.ndarray | None, rows: np.ndarray) -> None:
        if memory is not None:
            for row in np.flatnonzero(rows):
                memory[row] = self.bonus.reset()

    def _visit(self, count: int, memory: Any, observation: Any, heard: Any = None) -> np.ndarray:
        if heard:
            self.bonus.hear(*heard, memory)
        raw = np.asarray(self.bonus.visit(observation, memory))
        if raw.shape != (count,):
            raise errors.TrainingError(
                f"{self.name}.visit returned shape {raw.shape} for {count} observations. Return "
                "one number for each."
            )
        return raw


def _on_rows(function: Callable[..., Any], rows: np.ndarray, memory: Any, *nests: Any) -> Any:
    """Calls `function` on some rows of each nest, and keeps what it does to their memory."""
    if rows.all():
        return function(len(rows), memory, *nests)
    remembered = None if memory is None else memory[rows]
    result = function(rows.sum(), remembered, *tf.nest.map_structure(lambda x: x[rows], nests))
    if memory is not None:
        memory[rows] = remembered
    return result
