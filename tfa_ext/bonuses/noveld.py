"""NovelD (Zhang et al. 2021): RND's novelty, paid where it rises, on first visits alone."""

import gin
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import errors
from tfa_ext.bonuses.base import Bonus, Novelty
from tfa_ext.bonuses.first_visits import FirstVisitBonus
from tfa_ext.bonuses.rnd import RndBonus
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor


@gin.configurable(module="tfa_ext")
class NovelDBonus(RndBonus):
    """Pays max(n(s′) − ratio·n(s), 0) where s′ is new to the episode, and its return ends with it.

    n is the L2 norm of the predictor's error. The gin settings of `RndBonus` apply, and so do the
    `resolution` and `capacity` of `FirstVisitBonus`.

    Args:
        ratio: How much of the last observation's novelty is taken off.
    """

    title = "NovelD bonus"

    def __init__(self, *, ratio: float = 0.5) -> None:
        super().__init__()
        self.episodic = True
        self._ratio = errors.check_float("NovelDBonus.ratio", ratio, 0, 1)
        self._gate = FirstVisitBonus()

    def build(self, observation_spec: NestedTensorSpec, executor: Executor | None = None) -> None:
        self._gate.build(observation_spec)
        super().build(observation_spec, executor)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        if type(self).visit is not RndBonus.visit:
            return super().score(experience, learn)
        self._prepare(experience, learn)
        is_new = self._gate._visit_all(experience, learn)
        return self._note(self._executor.fused(self._score_rises, experience, is_new, learn))

    def metrics(self) -> dict[str, float]:
        return self._gate.metrics()

    def memory(self, num_envs: int, length: int) -> int:
        return self._gate.memory(num_envs, length)

    def _family(self) -> list[Bonus]:
        return [self, self._gate]

    def _score_rises(
        self, experience: Trajectory, is_new: tf.Tensor, learn: bool
    ) -> tuple[tf.Tensor, ...]:
        rows = tf.range(tf.size(experience.step_type))
        norms = tf.reshape(
            self._executor.map(self._norms, rows, experience), tf.shape(experience.step_type)
        )
        rises = tf.maximum(norms[:, 1:] - self._ratio * norms[:, :-1], 0.0)
        return self._scale_when_fitted(experience, rises * is_new, learn)

    def _norms(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        errors = self.novelty_of(minibatches.pick(experience.observation, rows))
        return tf.sqrt(self.feature_size * tf.cast(errors, tf.float32))
