"""What RND's target and predictor see of an observation."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import specs
from tfa_ext.bonuses.coordinates import Waves
from tfa_ext.compute import minibatches
from tfa_ext.networks import encoder
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import Pool, StandardizedPixels
from tfa_ext.rollout.frames import gather_newest


class RndInputs:
    """The newest frame of each leaf, standardised. The leaves numbered in `vectors` become waves.

    Attributes:
        frames, spec: Of what it takes, and of what it gives.
    """

    def __init__(
        self, leaves: Sequence[tf.TensorSpec], pool: Pool | None, vectors: Sequence[int]
    ) -> None:
        self._depths, self._vectors = list(map(specs.stack_depth, leaves)), vectors
        self.frames = list(map(_newest_frame_spec, leaves))
        size = sum(self.frames[i].shape.num_elements() for i in vectors)
        self.waves = Waves(size) if vectors else None
        # With one scene, since a new background is novel.
        pixels = StandardizedPixels(pool, None, scenes=1) if pool else None
        others = self._others(self.frames)
        spec = [
            pixels.reduced_spec(x) if pixels and specs.is_image(x) else encoder.float_spec(x)
            for x in others
        ]
        self.normalizer = ObservationNormalizer(spec, 5.0, pixels, others)
        self.spec = [*spec, tf.TensorSpec([Waves.size])] if vectors else spec

    def __call__(self, frames: list[tf.Tensor]) -> list[tf.Tensor]:
        inputs = self.normalizer(self._others(frames))
        if self.waves is None:
            return inputs
        vectors = [tf.cast(frames[i], tf.float32) for i in self._vectors]
        flat = [tf.reshape(x, [-1, x.shape[1:].num_elements()]) for x in vectors]
        return [*inputs, self.waves(tf.concat(flat, 1))]

    def newest(self, leaves: list[tf.Tensor]) -> list[tf.Tensor]:
        """The newest frames of a batch of observations."""
        parts = zip(leaves, self._depths, self.frames, strict=True)
        return [x[..., -frame.shape[-1] :] if depth > 1 else x for x, depth, frame in parts]

    def next_frames(self, rows: tf.Tensor, experience: Trajectory) -> list[tf.Tensor]:
        """Those that the transitions in `rows` led to."""
        leaves = tf.nest.flatten(encoder.without_mask(experience.observation))
        return [gather_newest(x, rows + 1, d) for x, d in zip(leaves, self._depths, strict=True)]

    def moment_sums(self, rows: tf.Tensor, experience: Trajectory) -> dict[str, Any]:
        """Of the next frames, for `normalizer.merge`."""
        weights = minibatches.pick_weights(tf.cast(~experience.is_boundary(), tf.float32), rows)
        return self.normalizer.sums(self._others(self.next_frames(rows, experience)), weights > 0)

    def _others(self, frames: list[Any]) -> list[Any]:
        return [frame for i, frame in enumerate(frames) if i not in self._vectors]


def _newest_frame_spec(leaf: tf.TensorSpec) -> tf.TensorSpec:
    depth = specs.stack_depth(leaf)
    if depth == 1:
        return leaf
    dtype = leaf.dtype if specs.is_image(leaf) else tf.float32
    return tf.TensorSpec([*leaf.shape[:-1], leaf.shape[-1] // depth], dtype)
