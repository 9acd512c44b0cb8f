"""Several bonuses as one."""

import types
from collections.abc import Sequence

import gin
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import errors, state
from tfa_ext.bonuses.base import Bonus, Novelty
from tfa_ext.bonuses.runner import BonusRunner
from tfa_ext.networks.footprint import Footprint


@gin.configurable(module="tfa_ext")
class BonusSum(Bonus):
    """Adds up its parts' scaled bonuses, each times its own `coefficient`.

    The sum has one return, which ends with the episode if any part's does.

    Args:
        parts: Such as `[@RndBonus(), @FactoredCountBonus()]`.
        coefficient: The weight of the intrinsic advantage.
        extrinsic_coefficient: The weight of the extrinsic advantage. The parts' own have no effect.
        gamma: The discount of the intrinsic return.
    """

    def __init__(
        self,
        parts: Sequence[Bonus] = (),
        *,
        coefficient: float = 1.0,
        extrinsic_coefficient: float = 2.0,
        gamma: float = 0.99,
    ) -> None:
        are_bonuses = isinstance(parts, list | tuple) and all(isinstance(p, Bonus) for p in parts)
        if not (are_bonuses and parts):
            wanted = "a list of bonuses, such as [@RndBonus(), @FirstVisitBonus()]"
            raise errors.refuse("BonusSum.parts", parts, wanted)
        super().__init__(
            coefficient=coefficient,
            extrinsic_coefficient=extrinsic_coefficient,
            gamma=gamma,
            episodic=any(part.episodic for part in parts),
            warm_up_steps=max(part.warm_up_steps for part in parts),
        )
        self.parts = tuple(parts)
        self._last = types.SimpleNamespace(novelties=[])  # hidden from TensorFlow's tracking

    def build(self, observation_spec: NestedTensorSpec) -> None:
        self._attach()
        self._runners = [
            BonusRunner("BonusSum.parts", part, observation_spec, self._executor)
            for part in self.parts
        ]
        if footprints := [runner.footprint for runner in self._runners if runner.footprint]:
            sizes, are_dense = zip(*footprints, strict=True)
            self._footprint = Footprint(max(sizes), all(are_dense))

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        self._last.novelties = [runner.score(experience, learn) for runner in self._runners]
        if type(self).visit is not Bonus.visit:
            return super().score(experience, learn)
        pairs = zip(self.parts, self._last.novelties, strict=True)
        total = tf.add_n([part.coefficient * novelty.scaled for part, novelty in pairs])
        return self._scale(experience, total, learn)

    def train(
        self,
        experience: Trajectory,
        novelty: Novelty,
        num_epochs: int = 1,
        num_minibatches: int = 1,
    ) -> tf.Tensor | None:
        pairs = zip(self.parts, self._last.novelties, strict=True)
        results = [part.train(experience, own, num_epochs, num_minibatches) for part, own in pairs]
        losses = [loss for loss in results if loss is not None]
        return sum(losses) if losses else None

    def warm_up(self, experience: Trajectory) -> None:
        for part in self.parts:
            part.warm_up(experience)

    def metrics(self) -> dict[str, float]:
        """Each part's own, with its position added to a name that an earlier part has."""
        merged: dict[str, float] = {}
        for position, runner in enumerate(self._runners):
            for name, value in runner.conclude().items():
                merged[f"{name}_{position}" if name in merged else name] = value
        return merged

    def memory(self, num_envs: int, length: int) -> int:
        return sum(part.memory(num_envs, length) for part in self.parts)

    def _family(self) -> list[Bonus]:
        return [self, *(member for part in self.parts for member in part._family())]

    def _listed_state(self) -> state.State:
        parts = {f"part_{position}": part for position, part in enumerate(self.parts)}
        return state.nest_state(scaler=self.scaler, **parts)

    def _derived_state(self) -> list[tf.Variable]:
        return [variable for part in self.parts for variable in part.variables]

    def _learned_variables(self) -> list[tf.Variable]:
        return [variable for runner in self._runners for variable in runner.learned_variables]
