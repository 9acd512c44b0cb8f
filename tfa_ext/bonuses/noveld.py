"""NovelD (Zhang et al. 2021): RND's novelty, paid where it rises, on first visits alone."""

import gin
import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import errors
from tfa_ext.bonuses.base import BonusSettings
from tfa_ext.bonuses.first_visits import FirstVisitBonus
from tfa_ext.bonuses.rnd import RndBonus
from tfa_ext.bonuses.runner import Novelty
from tfa_ext.compute import minibatches


@gin.configurable(module="tfa_ext")
class NovelDBonus(RndBonus):
    """Pays max(n(s′) − ratio·n(s), 0) where s′ is new to the episode, and its return ends with it.

    n is the L2 norm of the predictor's error. The gin settings of `RndBonus` apply, and so do the
    `resolution` and `capacity` of `FirstVisitBonus`.
    """

    title = "NovelD bonus"

    def __init__(self, *, ratio: float = 0.5) -> None:
        super().__init__(
            episodic=True, new_parts=False, scale_memory=None, yields_at=None, breadth=0.0
        )
        self.variant = ""
        self._ratio = errors.check_float("NovelDBonus.ratio", ratio, 0, 1)
        self._gate = FirstVisitBonus(**vars(BonusSettings()))  # so that gin gives it no weights

    def build(self, observation_spec: NestedTensorSpec) -> None:
        self._gate.build(observation_spec)
        super().build(observation_spec)

    def reset(self) -> np.ndarray:
        return self._gate.reset()

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> np.ndarray:
        return self._gate.visit(observation, memory)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        self._warm_at_first(experience, learn)
        self._weights(experience, learn)  # for the coverage
        rises = self._runner.executor.fused(self._rises, experience)
        return self._runner.novelty(
            experience, rises * self._runner.visits(experience, learn), learn
        )

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"first_visit_share": self._runner.paid_share}

    def _rises(self, experience: Trajectory) -> tf.Tensor:
        rows, shape = tf.range(tf.size(experience.step_type)), tf.shape(experience.step_type)
        norms = tf.reshape(self._runner.executor.map(self._norms, rows, experience), shape)
        return tf.maximum(norms[:, 1:] - self._ratio * norms[:, :-1], 0.0)

    def _norms(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        errors = self.novelty_of(minibatches.pick(experience.observation, rows))
        return tf.sqrt(self.feature_size * tf.cast(errors, tf.float32))
