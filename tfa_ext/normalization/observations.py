"""Standardises the float inputs of a network."""

from typing import Any

import tensorflow as tf
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import specs
from tfa_ext.normalization.moments import Moments
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.state import nest_state


class ObservationNormalizer(tf.Module):
    """Keeps moments for each leaf that `output_spec` has as float32. Other leaves pass through.

    With `pixels`, the images of `observation_spec` are standardised by its rule. A `limit` of None
    leaves everything else as it is. `spares_constants` is that of `Moments.standardize`: a policy
    must not jump at a field that it never saw change, and a bonus must.
    """

    def __init__(
        self,
        output_spec: NestedTensorSpec,
        limit: float | None,
        pixels: StandardizedPixels | None = None,
        observation_spec: NestedTensorSpec = (),
        spares_constants: bool = False,
    ) -> None:
        super().__init__(name="observation_normalizer")
        self._limit, self._pixels, self._spares_constants = limit, pixels, spares_constants
        leaves = tf.nest.flatten(observation_spec)
        images = {
            i: pixels.reduced_spec(x) for i, x in enumerate(leaves) if pixels and specs.is_image(x)
        }
        self._reduced_spec = images.get  # hidden from TensorFlow, which would try to track specs
        self._moments = {
            str(index): Moments(leaf.shape)
            for index, leaf in enumerate(tf.nest.flatten(output_spec))
            if index in images or (limit is not None and leaf.dtype == tf.float32)
        }
        self._scenes = {
            str(i): pixels.make_scenes(leaves[i]) for i in images if pixels and pixels.scenes > 1
        }

    def __call__(self, observation: NestedTensor) -> NestedTensor:
        leaves = self._reduce(observation)
        for key, moments in self._moments.items():
            index = int(key)
            if key in self._scenes:
                leaves[index] = self._scenes[key].without_background(leaves[index])
            if self._pixels and self._reduced_spec(index):
                leaves[index] = moments.standardize(
                    leaves[index], self._pixels.limit, self._pixels.floor
                )
            elif self._limit is not None:
                leaves[index] = moments.standardize(
                    leaves[index], self._limit, spares_constants=self._spares_constants
                )
        return tf.nest.pack_sequence_as(observation, leaves)

    def frames_read(self, index: int) -> int | None:
        """How many of the newest frames it reads of the stack in a leaf. None is all."""
        return self._pixels.frames if self._pixels and self._reduced_spec(index) else None

    def sums(self, observation: NestedTensor, included: tf.Tensor) -> dict[str, Any]:
        """Mergeable sums over the rows of one chunk where `included` is true."""
        leaves = self._reduce(observation)
        sums: dict[str, Any] = {}
        for key, moments in self._moments.items():
            values, rows = leaves[int(key)], included
            if key in self._scenes:
                sums[f"scenes_{key}"], rows = self._scenes[key].sums(values, included)
                values = self._scenes[key].without_background(values)
            sums[key] = moments.sums(values, rows)
        return sums

    def merge(self, sums: dict[str, Any]) -> None:
        for key, part in self._parts().items():
            part.merge(sums[key])

    def state_variables(self) -> dict[str, tf.Variable]:
        return nest_state(**self._parts())

    def _parts(self) -> dict[str, Any]:
        return {**self._moments, **{f"scenes_{key}": each for key, each in self._scenes.items()}}

    def _reduce(self, observation: NestedTensor) -> list[tf.Tensor]:
        leaves = tf.nest.flatten(observation)
        for index, leaf in enumerate(leaves):
            if self._pixels and (spec := self._reduced_spec(index)):
                leaves[index] = self._pixels.reduce(leaf, spec)
        return leaves
