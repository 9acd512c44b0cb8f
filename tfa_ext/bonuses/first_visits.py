"""An episodic bonus for grids and vectors: it pays for what is new to this episode."""

import gin
import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import errors, specs
from tfa_ext.bonuses.base import Bonus
from tfa_ext.networks import encoder


@gin.configurable(module="tfa_ext")
class FirstVisitBonus(Bonus):
    """Pays 1 for the first visit to an observation in an episode. Its return ends with the episode.

    Args:
        coefficient: The weight of the intrinsic advantage.
        extrinsic_coefficient: The weight of the extrinsic advantage.
        gamma: The discount of the intrinsic return.
        resolution: Floats are rounded down to multiples of this, in the environment's own units.
        capacity: Observations that an episode remembers, in 4 bytes each. By then, 1 new one in 270
            is taken for an old one.
    """

    title = "first visit"

    def __init__(
        self,
        *,
        coefficient: float = 1.0,
        extrinsic_coefficient: float = 2.0,
        gamma: float = 0.99,
        resolution: float = 0.1,
        capacity: int = 1024,
    ) -> None:
        super().__init__(
            coefficient=coefficient,
            extrinsic_coefficient=extrinsic_coefficient,
            gamma=gamma,
            episodic=True,
        )
        self._resolution = errors.check_float(
            "FirstVisitBonus.resolution", resolution, low_open=True
        )
        self._capacity = errors.check_int("FirstVisitBonus.capacity", capacity)

    def build(self, observation_spec: NestedTensorSpec) -> None:
        leaves = tf.nest.flatten(encoder.without_mask(tensor_spec.from_spec(observation_spec)))
        if any(map(specs.is_image, leaves)):
            raise errors.ConfigError(
                "Images hardly ever repeat, so every visit would be a first one. Use "
                "FactoredCountBonus for them."
            )
        size = sum(leaf.shape.num_elements() for leaf in leaves)
        self._multipliers = np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64) | 1

    def reset(self) -> np.ndarray:
        """A Bloom filter, with 32 bits for each observation and two of them set."""
        return np.zeros(self._capacity, np.uint32)

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> np.ndarray:
        assert memory is not None
        key, rows = self._hash(observation), np.arange(len(memory))
        is_new = np.zeros(len(memory), bool)
        for half in (key >> 32, key & 0xFFFFFFFF):
            word, bit = (half >> 5) % self._capacity, (1 << (half & 31)).astype(np.uint32)
            is_new |= memory[rows, word] & bit == 0
            memory[rows, word] |= bit
        return is_new

    def metrics(self) -> dict[str, float]:
        return {"first_visit_share": self._episodes.paid_share}

    def _hash(self, observation: NestedArray) -> np.ndarray:
        parts = []
        for leaf in tf.nest.flatten(encoder.without_mask(observation)):
            if leaf.dtype.kind == "f":  # adding zero makes -0.0 and 0.0 the same bits
                leaf = (np.floor(leaf.astype(np.float64) / self._resolution) + 0.0).view(np.int64)
                leaf = leaf ^ (leaf >> 32)  # a whole float has its information in the high bits
            parts.append(leaf.reshape(len(leaf), -1).astype(np.uint64))
        key = np.concatenate(parts, 1) @ self._multipliers
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
            key = (key ^ (key >> 31)) * np.uint64(factor)
        return key ^ (key >> 31)
