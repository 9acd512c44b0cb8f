"""An episodic bonus for grids and vectors: it pays for what is new to this episode."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import errors, specs
from tfa_ext.bonuses import episodic
from tfa_ext.bonuses.base import Bonus, BonusSettings
from tfa_ext.keywords import Count, Positive, configurable
from tfa_ext.networks import encoder
from tfa_ext.supervision.memory.usage import require_memory

_CAPACITY = "FirstVisitBonus.capacity"


@dataclasses.dataclass(kw_only=True)
class FirstVisitSettings(BonusSettings):
    owner = "FirstVisitBonus"
    resolution: Positive = 0.1
    capacity: Count = 8192


@configurable(FirstVisitSettings)
class FirstVisitBonus(Bonus):
    """Pays 1 for the first visit to an observation in an episode. Its return ends with the episode.

    An episode's memory is a Bloom filter, with 32 bits for each observation and two of them set.
    """

    title = "first visit"
    _Settings = FirstVisitSettings

    def __init__(self, **keywords: Any) -> None:
        super().__init__(episodic=True, **keywords)

    def build(self, observation_spec: NestedTensorSpec) -> None:
        leaves = tf.nest.flatten(encoder.without_mask(tensor_spec.from_spec(observation_spec)))
        if any(map(specs.is_image, leaves)):
            raise errors.ConfigError(
                "Images hardly ever repeat, so every visit would be a first one. Use "
                "FactoredCountBonus for them."
            )
        needed = 4 * self._settings.capacity
        require_memory(needed, "Remembering an episode", f"Lower {_CAPACITY}.", _CAPACITY)
        size = sum(leaf.shape.num_elements() for leaf in leaves)
        self._multipliers = np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64) | 1

    def reset(self) -> np.ndarray:
        return episodic.blank(32 * self._settings.capacity)

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> np.ndarray:
        assert memory is not None
        halves = self._hash(observation).view(np.uint32).reshape(-1, 2).astype(np.int64)
        rows, _ = episodic.note(memory, halves % (32 * self._settings.capacity))
        is_new = np.bincount(rows, minlength=len(memory)) > 0
        memory["tally"] += is_new
        if memory["tally"].max() > self._settings.capacity:
            raise errors.TrainingError(
                f"An episode has seen more than {_CAPACITY} = {self._settings.capacity:,} "
                "observations, so new ones would be taken for old. Raise it to the length of the "
                "longest episode, and repeat the command."
            )
        return is_new

    def metrics(self) -> dict[str, float]:
        return {"first_visit_share": self._runner.paid_share}

    def _hash(self, observation: NestedArray) -> np.ndarray:
        parts = []
        for leaf in tf.nest.flatten(encoder.without_mask(observation)):
            if leaf.dtype.kind == "f":  # adding zero makes -0.0 and 0.0 the same bits
                leaf = (np.floor(leaf.astype(np.float64) / self._settings.resolution) + 0.0).view(
                    np.int64
                )
                leaf = leaf ^ (leaf >> 32)  # a whole float has its information in the high bits
            parts.append(leaf.reshape(len(leaf), -1).astype(np.uint64))
        key = np.concatenate(parts, 1) @ self._multipliers
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
            key = (key ^ (key >> 31)) * np.uint64(factor)
        return key ^ (key >> 31)
