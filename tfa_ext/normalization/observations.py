"""Standardises the float inputs of a network."""

from typing import Any

import tensorflow as tf

from tfa_ext.normalization.moments import Moments, MomentSums
from tfa_ext.state import nest_state


class ObservationNormalizer(tf.Module):
    """Keeps moments for each leaf that `output_spec` has as float32. Other leaves pass through."""

    def __init__(self, output_spec: Any, limit: float) -> None:
        super().__init__(name="observation_normalizer")
        self._limit = limit
        self._moments = {
            str(index): Moments(leaf.shape)
            for index, leaf in enumerate(tf.nest.flatten(output_spec))
            if leaf.dtype == tf.float32
        }

    def __call__(self, observation: Any) -> Any:
        leaves = tf.nest.flatten(observation)
        for key, moments in self._moments.items():
            leaves[int(key)] = moments.standardize(leaves[int(key)], self._limit)
        return tf.nest.pack_sequence_as(observation, leaves)

    def sums(self, observation: Any, included: tf.Tensor) -> dict[str, MomentSums]:
        """Mergeable sums over the rows of one chunk where `included` is true."""
        leaves = tf.nest.flatten(observation)
        return {key: m.sums(leaves[int(key)], included) for key, m in self._moments.items()}

    def merge(self, sums: dict[str, MomentSums]) -> None:
        for key, moments in self._moments.items():
            moments.merge(sums[key])

    def state_variables(self) -> dict[str, tf.Variable]:
        return nest_state(**self._moments)
