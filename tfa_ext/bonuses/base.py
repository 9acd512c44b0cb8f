"""What every exploration bonus has in common, and what a user's own builds on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import errors, state
from tfa_ext.compute.executor import Executor, dim, in_python
from tfa_ext.compute.replicas import Replicas
from tfa_ext.networks.footprint import Footprint
from tfa_ext.normalization.returns import ReturnScaler
from tfa_ext.rollout.frames import column_of
from tfa_ext.supervision import phases


class Novelty(NamedTuple):
    """The bonus of each of a rollout's `[B, T]` transitions. Boundary rows get zero."""

    raw: tf.Tensor
    scaled: tf.Tensor
    target_features: tf.Tensor | None = None  # RND's [B × T, D], so that its target runs once


class Bonus(tf.Module):
    """An intrinsic reward. A subclass overrides `visit`, or `score` to see whole rollouts.

    The variables, Keras layers and NumPy arrays that it holds once `build` has run are saved with
    the run. Row b of successive trajectories must be the same environment.

    Args:
        coefficient: The weight of the intrinsic advantage.
        extrinsic_coefficient: The weight of the extrinsic advantage.
        gamma: The discount of the intrinsic return.
        episodic: Whether that return ends with the episode. If the bonus remembers only the
            episode, it must: else dying pays, since it makes everything new.
        warm_up_steps: Random steps, over all environments, that a run first gives to `warm_up`.
    """

    title = "bonus"  # in the video
    _footprint: Footprint | None = None  # of its networks, where they share the agent's chunks

    def __init__(
        self,
        *,
        coefficient: float = 1.0,
        extrinsic_coefficient: float = 2.0,
        gamma: float = 0.99,
        episodic: bool = False,
        warm_up_steps: int = 0,
    ) -> None:
        super().__init__(name="bonus")
        name = self._gin_name()
        self.coefficient = errors.check_float(f"{name}.coefficient", coefficient)
        self.extrinsic_coefficient = errors.check_float(
            f"{name}.extrinsic_coefficient", extrinsic_coefficient
        )
        self.gamma = errors.check_float(f"{name}.gamma", gamma, 0, 1, high_open=True)
        self.episodic = errors.check_bool(f"{name}.episodic", episodic)
        self.warm_up_steps = errors.check_int(f"{name}.warm_up_steps", warm_up_steps, 0)
        self._episodes = _Episodes()

    def build(self, observation_spec: NestedTensorSpec) -> None:
        """Creates every variable and array. An agent calls it once."""

    def reset(self) -> np.ndarray | None:
        """Returns what one environment remembers at the start of an episode, if anything."""
        return None

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> ArrayLike:
        """Returns the raw bonus `[n]` for arriving at each of a batch of observations.

        Row i of `memory` started that row's episode as `reset()`. Change it in place. An episode's
        first observation is visited too, though no transition is paid for it.
        """
        raise errors.ConfigError(f"{type(self).__name__} must override `visit` or `score`.")

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """Scores the transitions of a `[B, T + 1]` trajectory. With `learn` off, nothing changes.

        An override may return just the raw `[B, T]` bonus, which the agent then scales.
        """
        return self._scale(experience, self._visit_all(experience, learn), learn)

    def train(
        self,
        experience: Trajectory,
        novelty: Novelty,
        num_epochs: int = 1,
        num_minibatches: int = 1,
    ) -> tf.Tensor | None:
        """Learns from a rollout after the agent has. A result is logged as `predictor_loss`."""
        return None

    def warm_up(self, experience: Trajectory) -> None:
        """Takes in a rollout of random actions, before training."""

    def metrics(self) -> dict[str, float]:
        """Returns numbers to log after each update."""
        return {}

    def memory(self, num_envs: int, length: int) -> int:
        """The bytes that scoring a rollout takes, beyond the state that is saved."""
        remembered = self.reset()
        return 0 if remembered is None else 2 * num_envs * np.asarray(remembered).nbytes

    @staticmethod
    def observations(experience: Trajectory, t: int) -> NestedArray:
        """Column t's observations `[B, ...]`. A rollout stores each frame once, not in stacks."""
        return tf.nest.map_structure(lambda leaf: column_of(leaf, t), experience.observation)

    # The rest is between a bonus and its agent.

    def state_variables(self) -> state.State:
        """Everything needed to go on. The names are part of the checkpoint format."""
        listed = self._listed_state()
        return listed | state.own_state(self, known=[*listed.values(), *self._derived_state()])

    def _gin_name(self) -> str:
        return type(self).__name__

    def _attach(self, executor: Executor | None = None) -> None:
        """Creates the scale, in the scope of the agent whose `executor` it shares."""
        if not hasattr(self, "_executor"):
            self._executor = executor or Executor(256, Replicas())
            self.scaler = ReturnScaler(self.gamma)

    def _listed_state(self) -> state.State:
        return state.nest_state(scaler=self.scaler)

    def _derived_state(self) -> list[tf.Variable]:
        """Variables that are set anew for each update."""
        return []

    def _learned_variables(self) -> list[tf.Variable]:
        return []

    def _family(self) -> list["Bonus"]:
        """This bonus, and those inside it."""
        return [self]

    def _raise_if_failing(self) -> None:
        """Stops the run if the bonus has ceased to learn."""

    def _hear(self, reward: np.ndarray, memory: np.ndarray | None) -> None:
        """Gets every environment's reward, before the visit to the observation it came with."""

    def _scale(self, experience: Trajectory, raw: tf.Tensor, learn: bool) -> Novelty:
        """Divides by the running deviation of the bonus's discounted sum."""
        with tf.init_scope():
            self._attach()
        raw = tf.cast(raw, tf.float32)
        wanted = experience.step_type[:, :-1].shape
        if not raw.shape.is_compatible_with(wanted):
            raise errors.TrainingError(
                f"{type(self).__name__}.score returned shape {raw.shape}. Return one number for "
                f"each transition: {wanted}, a column fewer than the trajectory has."
            )
        if learn:
            self._fit_scale(experience)
        return self._note(self._executor.fused(self._scale_when_fitted, experience, raw, learn))

    def _note(self, parts: tuple[tf.Tensor, ...]) -> Novelty:
        novelty = Novelty(*parts)
        self._episodes.last_scored = (novelty.raw, novelty.scaled)
        return novelty

    def _scaled_other_values(self, novelty: Novelty) -> bool:
        """Whether an override replaced `raw`, and left the `scaled` that came from the old one."""
        raw, scaled = self._episodes.last_scored
        return novelty.scaled is scaled and novelty.raw is not raw

    def _fit_scale(self, experience: Trajectory) -> None:
        self.scaler.resize(dim(experience.step_type, 0) * self._executor.replicas.num_workers)

    def _scale_when_fitted(
        self, experience: Trajectory, raw: tf.Tensor, learn: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The part of `_scale` that XLA can compile."""
        executor = self._executor
        raw, is_real_step = executor.call(_without_boundaries, experience.step_type, raw)
        if learn:
            everyones = map(executor.replicas.join_workers, (raw, is_real_step))
            executor.call(self.scaler.update, *everyones, self.episodic)
        return raw, executor.call(self.scaler.scale, raw)

    def _visit_all(self, experience: Trajectory, learn: bool) -> tf.Tensor:
        """The raw bonus from `visit`, which runs in Python even when a graph is being built."""
        given = Trajectory(
            experience.step_type, experience.observation, (), (), (), experience.reward, ()
        )

        def run(rollout: Trajectory) -> list[np.ndarray]:
            if learn:
                return [self._walk(rollout, self._episodes)]
            own = state.own_state(self)
            before = {name: np.array(value.numpy()) for name, value in own.items()}
            try:
                return [self._walk(rollout, self._episodes.for_looking())]
            finally:
                for name, value in own.items():
                    value.assign(before[name])

        return in_python(run, [given], [tf.TensorSpec(experience.step_type[:, :-1].shape)])[0]

    def _walk(self, experience: Trajectory, episodes: "_Episodes") -> np.ndarray:
        step_type, reward = experience.step_type.numpy(), experience.reward.numpy()
        raw = np.zeros_like(step_type[:, :-1], np.float32)
        is_first, is_real_step = step_type == StepType.FIRST, step_type != StepType.LAST
        episodes.fit(len(step_type), self.reset)
        observation = self.observations(experience, 0)
        for t in range(raw.shape[1]):
            phases.poll()
            if is_first[:, t].any():
                episodes.restart(is_first[:, t], self.reset)
                self._visit_rows(is_first[:, t], observation, episodes.memory)
            observation = self.observations(experience, t + 1)
            if is_real_step[:, t].any():
                rows = is_real_step[:, t]
                self._hear(reward[:, t], episodes.memory)
                raw[rows, t] = self._visit_rows(rows, observation, episodes.memory)
        episodes.restart(is_first[:, -1], self.reset)  # stock drivers do not repeat that column
        if episodes is self._episodes:
            episodes.paid_share = float(np.sum(raw > 0) / max(1, is_real_step[:, :-1].sum()))
        return raw

    def _visit_rows(
        self, rows: np.ndarray, observation: NestedArray, memory: np.ndarray | None
    ) -> np.ndarray:
        chosen: Any = slice(None) if rows.all() else rows
        remembered = None if memory is None else memory[chosen]
        picked = tf.nest.map_structure(lambda leaf: leaf[chosen], observation)
        raw = np.asarray(self.visit(picked, remembered))
        if raw.shape != (rows.sum(),):
            raise errors.TrainingError(
                f"{type(self).__name__}.visit returned shape {raw.shape} for {rows.sum()} "
                "observations. Return one number for each."
            )
        if memory is not None and chosen is rows:
            memory[rows] = remembered
        return raw


class _Episodes:
    """What each environment remembers of its episode. A resumed run starts new ones."""

    def __init__(self, memory: np.ndarray | None = None) -> None:
        self.memory = memory
        self.paid_share = 0.0  # of the last rollout's transitions
        self.last_scored: tuple[tf.Tensor | None, tf.Tensor | None] = (None, None)
        self.is_replaying = False
        self._replayed: _Episodes | None = None

    def for_looking(self) -> "_Episodes":
        """Those of a pass that must not learn: a copy, or the ones that a replay goes through."""
        if self.is_replaying:
            self._replayed = self._replayed or _Episodes()
            return self._replayed
        return _Episodes(None if self.memory is None else self.memory.copy())

    def fit(self, count: int, reset: Callable[[], np.ndarray | None]) -> None:
        if (self.memory is None or len(self.memory) != count) and reset() is not None:
            self.memory = np.array([reset() for _ in range(count)])

    def restart(self, rows: np.ndarray, reset: Callable[[], np.ndarray | None]) -> None:
        if self.memory is not None:
            for row in np.flatnonzero(rows):
                self.memory[row] = reset()


def _without_boundaries(step_type: tf.Tensor, raw: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    is_real_step = step_type[:, :-1] != StepType.LAST
    return tf.where(is_real_step, tf.reshape(raw, tf.shape(is_real_step)), 0.0), is_real_step
