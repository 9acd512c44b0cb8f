"""What every exploration bonus has in common, and what a user's own builds on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import compat, errors, state
from tfa_ext.acting.frames import observations_at
from tfa_ext.compute.executor import Executor, dim, in_python
from tfa_ext.exploration import episodes
from tfa_ext.exploration.effort import Effort
from tfa_ext.exploration.rnd import Distillation
from tfa_ext.keywords import Keywords, Weight
from tfa_ext.normalization.returns import ReturnScaler


class Novelty(NamedTuple):
    """The bonus of each of a rollout's `[B, T]` transitions. Boundary rows get zero."""

    raw: tf.Tensor
    scaled: tf.Tensor
    target_features: tf.Tensor | None = None  # RND's [B × T, D], so that its target runs once
    task_weight: tf.Tensor | None = None  # a factor on the extrinsic advantage


@dataclasses.dataclass(kw_only=True)
class BonusSettings(Keywords):
    owner = "Bonus"
    coefficient: Weight = 1.0  # of the intrinsic advantage
    extrinsic_coefficient: Weight = 2.0
    gamma: Annotated[float, functools.partial(errors.check_float, high=1, high_open=True)] = 0.99


class Bonus(compat.KnowsFormerNames):
    """An intrinsic reward. A subclass overrides `visit`, or `score` to see whole rollouts.

    The variables, Keras layers, NumPy arrays and numbers that it holds once `build` has run are
    saved with the run. Row b of successive trajectories must be the same environment.

    Args:
        episodic: Whether the intrinsic return ends with the episode. If the bonus remembers only
            the episode, it should: else dying is rewarded, since it makes everything new.
        warm_up_steps: Random steps, over all environments, that a run first gives to `warm_up`.
        **keywords: `coefficient`, `extrinsic_coefficient` and `gamma`.
    """

    title = "bonus"  # in the video
    variant = ""  # after its name in the banner
    yields_at: float | None = None  # `RndBonus` has these three as settings
    breadth = 0.0
    scale_memory: int | None = None
    _Settings: Any = BonusSettings
    _rnds: Sequence[Distillation] = ()  # whose networks share the agent's chunks
    _efforts: Sequence[Effort] = ()
    _is_scaled_later = False  # by an agent's runner, once an override of `score` has returned

    def __init__(self, *, episodic: bool = False, warm_up_steps: int = 0, **keywords: Any) -> None:
        super().__init__(name="bonus")
        self._settings = settings = self._Settings(**keywords)
        self.coefficient, self.gamma = settings.coefficient, settings.gamma
        self.extrinsic_coefficient = settings.extrinsic_coefficient
        self.episodic = errors.check_bool(settings.name_of("episodic"), episodic)
        self.warm_up_steps = errors.check_int(settings.name_of("warm_up_steps"), warm_up_steps, 0)
        self._memories = episodes.Memories()

    def build(self, observation_spec: NestedTensorSpec) -> None:
        """Creates every variable and array. An agent calls it once."""

    def reset(self) -> np.ndarray | None:
        """Returns what one environment remembers at the start of an episode, if anything."""
        return None

    def hear(self, action: np.ndarray, reward: np.ndarray, memory: np.ndarray | None) -> None:
        """Gets the actions and rewards of n environments, just before `visit` sees the result."""

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> ArrayLike:
        """Returns the raw bonus `[n]` for arriving at each of a batch of observations.

        Row i of `memory` started that row's episode as `reset()`. Change it in place. An episode's
        first observation is visited too, though no transition is rewarded for it.
        """
        raise errors.ConfigError(f"{type(self).__name__} must override `visit` or `score`.")

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """Scores the transitions of a `[B, T + 1]` trajectory. With `learn` off, nothing changes.

        An override returns the raw `[B, T]` bonus, or a `Novelty`, of which only `raw` counts.
        """

        def visits(rollout: Trajectory) -> np.ndarray:
            memory = self._memories.of(len(rollout.step_type), learn, self.reset)
            own = {} if learn else state.own_state(self) | state.nest_state(n=self._numbers)
            with state.unchanged(own):
                return episodes.walk(self, rollout, memory)

        return self._novelty(experience, in_numpy(visits, experience), learn)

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

    observations = staticmethod(observations_at)

    def state_variables(self) -> state.State:
        """Everything needed to go on. The names are part of the checkpoint format."""
        listed = state.nest_state(scaler=self._scaler, **self._listed(), numbers=self._numbers)
        derived = [variable for each in self._rnds for variable in each.optimizer.variables]
        return listed | state.own_state(self, known=[*listed.values(), *derived])

    def _listed(self) -> dict[str, Any]:
        """Its components that a checkpoint holds, beside what is found among its attributes."""
        return {}

    def _set_replaying(self, is_replaying: bool) -> None:
        self._memories.is_replaying = is_replaying

    @property
    def _needs_whole_episodes(self) -> bool:
        """Whether a step's bonus depends on what its episode saw before."""
        return self.episodic

    _numbers: state.PlainValues | None = None

    @functools.cached_property
    def _executor(self) -> Executor:
        """An agent puts its own here."""
        return Executor()

    @property
    def _scaler(self) -> ReturnScaler:
        """It is made on first use, and so in its agent's strategy."""
        if "scaler" not in vars(self):
            with tf.init_scope():
                self.scaler = ReturnScaler(self.gamma, self.scale_memory)
        return self.scaler

    def _novelty(self, experience: Trajectory, raw: tf.Tensor, learn: bool) -> Novelty:
        """What a `score` of ours returns."""
        return self._scale(experience, raw, learn and not self._is_scaled_later)

    def _scale(self, experience: Trajectory, raw: Any, learn: bool) -> Novelty:
        """Divides the raw bonus by the running standard deviation of its discounted sum."""
        raw, wanted = tf.cast(raw, tf.float32), experience.step_type[:, :-1].shape
        if not raw.shape.is_compatible_with(wanted):
            raise errors.TrainingError(
                f"{type(self).__name__}.score returned shape {raw.shape}. Return one number for "
                f"each transition: {wanted}, a column fewer than the trajectory has."
            )
        executor, scaler = self._executor, self._scaler
        if learn:
            scaler.resize(dim(raw, 0) * executor.replicas.num_workers)
        run = executor.fused if learn else executor.call
        return Novelty(*run(self._scaled, experience.step_type, raw, learn))

    def _scaled(self, step_type: tf.Tensor, raw: tf.Tensor, learn: bool) -> tuple[tf.Tensor, ...]:
        executor, is_real_step = self._executor, step_type[:, :-1] != StepType.LAST
        raw = tf.where(is_real_step, raw, 0.0)
        if learn:
            everyones = map(executor.replicas.join_workers, (raw, is_real_step))
            executor.call(self._scaler.update, *everyones, self.episodic)
        return raw, executor.call(self._scaler.scale, raw)


def in_numpy(score: Callable[[Trajectory], np.ndarray], experience: Trajectory) -> tf.Tensor:
    """`[B, T]` from a function that runs in Python even when a graph is being built."""
    returned = tf.TensorSpec(experience.step_type[:, :-1].shape)
    return in_python(lambda x: [score(x)], [experience._replace(policy_info=())], [returned])[0]
