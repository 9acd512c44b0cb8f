"""What every exploration bonus has in common, and what a user's own builds on."""

import dataclasses
import functools
from typing import Annotated, Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import errors, state
from tfa_ext.bonuses.runner import BonusRunner, Novelty
from tfa_ext.compute.executor import Executor
from tfa_ext.compute.replicas import Replicas
from tfa_ext.keywords import Keywords, Weight
from tfa_ext.rollout.frames import observations_at

_METHODS = ("build", "reset", "hear", "visit", "score", "train", "warm_up", "metrics", "memory")


@dataclasses.dataclass(kw_only=True)
class BonusSettings(Keywords):
    owner = "Bonus"
    coefficient: Weight = 1.0  # of the intrinsic advantage
    extrinsic_coefficient: Weight = 2.0
    gamma: Annotated[float, functools.partial(errors.check_float, high=1, high_open=True)] = 0.99


class Bonus(tf.Module):
    """An intrinsic reward. A subclass overrides `visit`, or `score` to see whole rollouts.

    The variables, Keras layers, NumPy arrays and numbers that it holds once `build` has run are
    saved with the run. Row b of successive trajectories must be the same environment.

    Args:
        episodic: Whether the intrinsic return ends with the episode. If the bonus remembers only
            the episode, it should: else dying pays, since it makes everything new.
        warm_up_steps: Random steps, over all environments, that a run first gives to `warm_up`.
        **keywords: `coefficient`, `extrinsic_coefficient` and `gamma`.
    """

    title = "bonus"  # in the video
    variant = ""  # after its name in the banner
    yields_at: float | None = None  # `RndBonus` has these three as settings
    breadth = 0.0
    scale_memory: int | None = None
    task_weight: Any = 1.0  # a factor on `extrinsic_coefficient`, which may be a variable
    _Settings: Any = BonusSettings

    def __init__(self, *, episodic: bool = False, warm_up_steps: int = 0, **keywords: Any) -> None:
        super().__init__(name="bonus")
        self._settings = settings = self._Settings(**keywords)
        self.coefficient, self.gamma = settings.coefficient, settings.gamma
        self.extrinsic_coefficient = settings.extrinsic_coefficient
        self.episodic = errors.check_bool(settings.name_of("episodic"), episodic)
        self.warm_up_steps = errors.check_int(settings.name_of("warm_up_steps"), warm_up_steps, 0)

    def build(self, observation_spec: NestedTensorSpec) -> None:
        """Creates every variable and array. An agent calls it once."""

    def reset(self) -> np.ndarray | None:
        """Returns what one environment remembers at the start of an episode, if anything."""
        return None

    def hear(self, action: np.ndarray, reward: np.ndarray, memory: np.ndarray | None) -> None:
        """Gets what n environments did and were paid, just before `visit` gets where that led."""

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> ArrayLike:
        """Returns the raw bonus `[n]` for arriving at each of a batch of observations.

        Row i of `memory` started that row's episode as `reset()`. Change it in place. An episode's
        first observation is visited too, though no transition is paid for it.
        """
        raise errors.ConfigError(f"{type(self).__name__} must override `visit` or `score`.")

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """Scores the transitions of a `[B, T + 1]` trajectory. With `learn` off, nothing changes.

        An override returns the raw `[B, T]` bonus, or a `Novelty`, of which only `raw` counts.
        """
        return self._runner.novelty(experience, self._runner.visits(experience, learn), learn)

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
        return self._runner.state_variables()

    @property
    def _needs_whole_episodes(self) -> bool:
        """Whether a step's bonus depends on what its episode saw before."""
        return self.episodic

    @functools.cached_property
    def _runner(self) -> BonusRunner:
        """Its agent's, or else one of its own."""
        with tf.init_scope():
            return BonusRunner(self, Executor(256, Replicas()), is_alone=True)


def attach(setting: str, bonus: Bonus, spec: NestedTensorSpec, executor: Executor) -> BonusRunner:
    """Builds a bonus for one agent, whose executor it shares."""
    name = type(bonus).__name__
    if not isinstance(bonus, Bonus):
        wanted = "None or a tfa_ext.Bonus: an instance in Python, or @RndBonus() in gin"
        raise errors.refuse(setting, bonus, wanted)
    if not hasattr(bonus, "episodic"):
        raise errors.ConfigError(f"{name}.__init__ must call super().__init__().", setting)
    if "_runner" in vars(bonus):
        raise errors.ConfigError(
            f"This {name} is already in use. Give each agent its own.", setting
        )
    runner = bonus.__dict__["_runner"] = BonusRunner(bonus, executor)
    bonus.build(spec)
    if hidden := [method for method in _METHODS if not callable(getattr(bonus, method))]:
        message = f"{name}.{hidden[0]} hides a method of Bonus. Rename that attribute."
        raise errors.ConfigError(message, setting)
    runner.numbers = state.PlainValues(bonus)
    bonus._tracked_arrays = state.TrackedArrays(state.own_state(bonus)) or None
    return runner
