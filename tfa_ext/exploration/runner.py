"""Runs a bonus for an agent, and stops the run where the bonus cannot be trusted."""

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import errors, state
from tfa_ext.compute.executor import Executor, Metrics, in_python
from tfa_ext.exploration.bonus import Bonus, Novelty

_METHODS = ("build", "reset", "hear", "visit", "score", "train", "warm_up", "metrics", "memory")


class BonusRunner:
    """Builds a bonus for one agent, whose executor it shares.

    Attributes:
        costs, optimizers: Of the bonus's networks.
        against_the_task: The settings that weigh its advantage against the extrinsic one.
    """

    def __init__(
        self, setting: str, bonus: Bonus, spec: NestedTensorSpec, executor: Executor
    ) -> None:
        self.bonus, self.executor, self.name = bonus, executor, type(bonus).__name__
        _check(setting, bonus)
        bonus._executor, bonus._is_scaled_later = executor, not _is_ours(bonus, "score")
        bonus.build(spec)
        if hidden := [method for method in _METHODS if not callable(getattr(bonus, method))]:
            message = f"{self.name}.{hidden[0]} hides a method of Bonus. Rename that attribute."
            raise errors.ConfigError(message, setting)
        bonus._numbers = self._numbers = state.PlainValues(bonus)
        bonus._tracked_arrays = state.TrackedArrays(state.own_state(bonus)) or None
        own = [x for name, x in bonus.state_variables().items() if state.is_own(name)]
        self.own_bytes = state.size_in_bytes(own)
        self.costs = [each.cost for each in bonus._rnds]
        self.optimizers = [each.optimizer for each in bonus._rnds]
        self.needs_whole_episodes = bonus._needs_whole_episodes
        weights = ("extrinsic_coefficient", "yields_at", "breadth")
        self.against_the_task = list(map(bonus._settings.name_of, weights))

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        novelty = self.bonus.score(experience, learn)
        if self.bonus._is_scaled_later:
            raw, _, *rest = novelty if isinstance(novelty, Novelty) else (novelty, None)
            novelty = Novelty(*self.bonus._scale(experience, raw, learn)[:2], *rest)
        if tf.executing_eagerly() and not np.isfinite(novelty.scaled).all():
            raise errors.TrainingError(
                f"{self.name} gave a bonus that is not finite, and the agent did not learn from "
                "it. Look for a division by zero, or lower the bonus's learning rate."
            )
        if not self.bonus._efforts:
            return novelty
        (weight,) = in_python(self._task_weight, [novelty.raw], [tf.TensorSpec([])])
        return novelty._replace(task_weight=weight)

    def _task_weight(self, _: tf.Tensor) -> list[np.ndarray]:
        """It takes the bonus, so that a graph first counts the rollout."""
        return [np.array(min(each.weight for each in self.bonus._efforts), np.float32)]

    def rescore(self, experience: Trajectory) -> Novelty:
        """Scores old steps without learning. Their episodes go on from the previous call's."""
        self.bonus._set_replaying(True)
        try:
            return self.score(experience, learn=False)
        finally:
            self.bonus._set_replaying(False)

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
        if grown := self._numbers.resized_containers():
            raise errors.TrainingError(
                f"{self.name}.{grown[0]} changes, but no checkpoint holds it and the memory plan "
                "does not count it. Keep it in a NumPy array or a variable of a fixed shape."
            )
        try:
            return {name: float(value) for name, value in self.bonus.metrics().items()}
        except (AttributeError, TypeError, ValueError) as error:
            message = f"{self.name}.metrics must return a dict of numbers: {error}"
            raise errors.TrainingError(message) from error

    def host_bytes(self, num_envs: int, length: int) -> int:
        """What the memory plan lists under `bonus`."""
        return self.bonus.memory(num_envs, length) + self.own_bytes


def _check(setting: str, bonus: Bonus) -> None:
    name = type(bonus).__name__
    if not isinstance(bonus, Bonus):
        wanted = "None or a tfa_ext.Bonus: an instance in Python, or @RndBonus() in gin"
        raise errors.refuse(setting, bonus, wanted)
    if not hasattr(bonus, "episodic"):
        raise errors.ConfigError(f"{name}.__init__ must call super().__init__().", setting)
    if "_executor" in vars(bonus):
        message = f"This {name} is already in use. Give each agent its own."
        raise errors.ConfigError(message, setting)
    has_own_score = _is_ours(bonus, "score") and type(bonus).score is not Bonus.score
    if has_own_score and not _is_ours(bonus, "visit"):
        raise errors.ConfigError(
            f"{name} overrides `visit`, which the `score` of its base class never calls. Override "
            "`score`, or subclass tfa_ext.Bonus.",
            setting,
        )


def _is_ours(bonus: Bonus, method: str) -> bool:
    return getattr(type(bonus), method).__module__.startswith("tfa_ext.")
