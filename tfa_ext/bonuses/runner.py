"""An agent's hold on its bonus. It calls the public methods, so any override takes effect."""

import numbers
from collections.abc import Sized

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import console, errors, state
from tfa_ext.bonuses.base import Bonus, Novelty
from tfa_ext.compute.executor import Executor, Metrics

_METHODS = ("build", "reset", "visit", "score", "train", "warm_up", "metrics", "memory")


class BonusRunner:
    """Builds a bonus for one agent, and checks what it returns and what it keeps."""

    def __init__(
        self, setting: str, bonus: Bonus, observation_spec: NestedTensorSpec, executor: Executor
    ) -> None:
        if not isinstance(bonus, Bonus):
            wanted = "None or a tfa_ext.Bonus: an instance in Python, or @RndBonus() in gin"
            raise errors.refuse(setting, bonus, wanted)
        self.bonus, self.name = bonus, type(bonus).__name__
        if not hasattr(bonus, "_episodes"):
            raise errors.ConfigError(f"{self.name}.__init__ must call super().__init__().", setting)
        if hasattr(bonus, "_executor"):
            raise errors.ConfigError(
                f"This {self.name} is already in use. Give each agent its own.", setting
            )
        bonus._attach(executor)
        bonus.build(observation_spec)
        for method in _METHODS:
            if not callable(getattr(bonus, method)):
                raise errors.ConfigError(
                    f"{self.name}.{method} hides a method of Bonus. Rename that attribute.", setting
                )
        if type(bonus).score is Bonus.score and type(bonus).visit is Bonus.visit:
            raise errors.ConfigError(f"{self.name} must override `visit` or `score`.", setting)
        self.footprint, self.learned_variables = bonus._footprint, bonus._learned_variables()
        self._plain = _plain_values(bonus)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """The bonus's `score`, with a scale that follows the raw values that it returned."""
        bonus = self.bonus
        if type(bonus).score.__module__.startswith("tfa_ext."):
            return self._finite(bonus.score(experience, learn))
        scale = bonus.scaler.state_variables()
        before = {name: tf.identity(variable) for name, variable in scale.items()}
        result = bonus.score(experience, learn)
        if isinstance(result, Novelty) and not bonus._scaled_other_values(result):
            return self._finite(result)
        for name, variable in scale.items() if learn else ():
            variable.assign(before[name])  # undoes what a call of super().score did to it
        if not isinstance(result, Novelty):
            return self._finite(bonus._scale(experience, result, learn))
        raw, scaled, _ = bonus._scale(experience, result.raw, learn)
        return self._finite(Novelty(raw, scaled, result.target_features))

    def rescore(self, experience: Trajectory) -> Novelty:
        """Scores old steps without learning. Their episodes go on from the previous call's."""
        family = self.bonus._family()
        for member in family:
            member._episodes.is_replaying = True
        try:
            return self.score(experience, learn=False)
        finally:
            for member in family:
                member._episodes.is_replaying = False

    def train(
        self, experience: Trajectory, novelty: Novelty, num_epochs: int = 1, count: int = 1
    ) -> Metrics:
        """Trains the bonus with `count` minibatches in each epoch."""
        loss = self.bonus.train(experience, novelty, num_epochs, count)
        return {} if loss is None else {"predictor_loss": loss}

    def conclude(self) -> dict[str, float]:
        """Call it from Python after each update. Returns the bonus's own metrics."""
        self.bonus._raise_if_failing()
        now = _plain_values(self.bonus)
        for name in [name for name, value in self._plain.items() if now.get(name) != value]:
            del self._plain[name]
            console.warn(
                f"Warning: {self.name}.{name} changes, but no checkpoint holds it and the memory "
                "plan does not count it. Keep it in a NumPy array or a variable of a fixed shape."
            )
        try:
            return {name: float(value) for name, value in self.bonus.metrics().items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise errors.TrainingError(
                f"{self.name}.metrics must return a dict of numbers: {error}"
            ) from error

    def host_bytes(self, num_envs: int, length: int) -> int:
        """What the memory plan lists under `bonus`."""
        return self.bonus.memory(num_envs, length) + state.size_in_bytes(self.own_state().values())

    def own_state(self) -> state.State:
        variables = self.bonus.state_variables()
        return {name: value for name, value in variables.items() if state.is_own(name)}

    def _finite(self, novelty: Novelty) -> Novelty:
        if tf.executing_eagerly() and not np.isfinite(novelty.scaled).all():
            raise errors.TrainingError(
                f"{self.name} gave a bonus that is not finite, and the agent did not learn from "
                "it. Look for a division by zero, or lower the bonus's learning rate."
            )
        return novelty


def _plain_values(bonus: Bonus) -> dict[str, object]:
    """Each number among a bonus's attributes, and the length of each container but an array."""
    return {
        name: value if isinstance(value, numbers.Real) else len(value)
        for name, value in vars(bonus).items()
        if not name.startswith(("_self_", "_tf_"))
        and isinstance(value, numbers.Real | Sized)
        and not isinstance(value, np.ndarray | tf.Tensor)
    }
