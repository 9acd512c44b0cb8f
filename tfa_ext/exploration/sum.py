"""Several bonuses as one."""

import types
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import errors
from tfa_ext.configuration import unused
from tfa_ext.exploration.bonus import Bonus, BonusSettings, Novelty
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.keywords import configurable


class SumSettings(BonusSettings):
    owner = "BonusSum"


@configurable(SumSettings)
class BonusSum(Bonus):
    """Adds up the scaled bonuses of its `parts`, each times its own `coefficient`.

    The sum has one return, which ends with the episode if any part's does.
    """

    _Settings = SumSettings

    def __init__(self, parts: Sequence[Bonus] = (), **keywords: Any) -> None:
        are_bonuses = isinstance(parts, list | tuple) and all(isinstance(p, Bonus) for p in parts)
        if not (are_bonuses and parts):
            wanted = "a list of bonuses, such as [@RndBonus(), @FirstVisitBonus()]"
            raise errors.refuse("BonusSum.parts", parts, wanted)
        longest = max(part.warm_up_steps for part in parts)
        super().__init__(episodic=any(x.episodic for x in parts), warm_up_steps=longest, **keywords)
        self.parts = tuple(parts)
        self._last = types.SimpleNamespace(novelties=[])  # hidden from TensorFlow's tracking

    def build(self, observation_spec: NestedTensorSpec) -> None:
        self._runners = tuple(
            BonusRunner("BonusSum.parts", x, observation_spec, self._executor) for x in self.parts
        )
        self._rnds = tuple(each for part in self.parts for each in part._rnds)
        self._efforts = tuple(each for part in self.parts for each in part._efforts)
        for runner in self._runners:
            unused.declare("only BonusSum meets the task's reward", *runner.against_the_task)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        self._last.novelties = [(part, part.score(experience, learn)) for part in self._runners]
        total = tf.add_n([part.reward(novelty) for part, novelty in self._last.novelties])
        return self._novelty(experience, total, learn)

    def train(
        self,
        experience: Trajectory,
        novelty: Novelty,
        num_epochs: int = 1,
        num_minibatches: int = 1,
    ) -> tf.Tensor | None:
        passes = (num_epochs, num_minibatches)
        results = [part.train(experience, own, *passes) for part, own in self._last.novelties]
        losses = [loss for result in results for loss in result.values()]
        return sum(losses) if losses else None

    def warm_up(self, experience: Trajectory) -> None:
        for part in self.parts:
            part.warm_up(experience)

    def metrics(self) -> dict[str, float]:
        """Each part's own, with its position added to a name that an earlier part has."""
        merged: dict[str, float] = {}
        for position, part in enumerate(self._runners):
            for name, value in part.conclude().items():
                merged[f"{name}_{position}" if name in merged else name] = value
        return merged

    def memory(self, num_envs: int, length: int) -> int:
        return sum(part.memory(num_envs, length) for part in self.parts)

    def _listed(self) -> dict[str, Any]:
        return {f"part_{position}": part for position, part in enumerate(self.parts)}

    def _set_replaying(self, is_replaying: bool) -> None:
        for part in self.parts:
            part._set_replaying(is_replaying)

    @property
    def _needs_whole_episodes(self) -> bool:
        return any(part._needs_whole_episodes for part in self.parts)
