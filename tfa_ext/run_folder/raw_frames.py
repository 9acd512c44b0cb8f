"""A run's preprocessing as TensorFlow ops, so that its saved policy can take raw frames."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.environments.spaces.fields import Field
from tfa_ext.environments.spaces.preprocessing import ImageConverter

_Step = Callable[[NestedTensor, list[tf.Tensor]], tuple[tf.Tensor, list[tf.Tensor]]]
_GREY = np.array([9798, 19235, 3735], np.float32) / 2**15  # OpenCV's fixed-point weights


class RawFrames:
    """Matches `Field.read` and `FrameStack`, within one grey level where an image is shrunk.

    Attributes:
        specs: Each form that a raw observation may have, nested as the policy's own is.
        stack_specs: The stacked leaves, which a caller carries from one step to the next.
    """

    def __init__(self, info: EnvironmentInfo) -> None:
        self._observation_spec = info.time_step_spec.observation
        own = tf.nest.flatten(self._observation_spec)

        def in_order(leaves: tuple[Field, ...]) -> list[Field]:
            return [leaves[i] for i in tf.nest.flatten(info.layout.pack(range(len(leaves))))]

        def raw_spec(leaf: Field, spec: tf.TensorSpec) -> tf.TensorSpec:
            is_float_image = leaf.image is not None and leaf.raw_dtype != np.uint8
            dtype = leaf.dtype if leaf.origin is None else leaf.origin.dtype
            return tf.TensorSpec(leaf.raw_shape, np.float32 if is_float_image else dtype, spec.name)

        self._leaves = in_order(info.layout.leaves)
        self.specs: list[NestedTensorSpec] = [
            tf.nest.pack_sequence_as(
                self._observation_spec, list(map(raw_spec, in_order(form), own))
            )
            for form in info.raw_forms
        ]
        pairs = list(zip(self._leaves, own, strict=True))
        self.stack_specs = [tf.TensorSpec(s.shape, s.dtype) for leaf, s in pairs if leaf.depth > 1]
        self.does_anything = any(
            leaf.image
            or leaf.origin is not None
            or leaf.raw_shape != s.shape
            or leaf.channels_first
            for leaf, s in pairs
        )

    def blank(self, batch_size: tf.Tensor) -> list[tf.Tensor]:
        return [tf.zeros([batch_size, *spec.shape], spec.dtype) for spec in self.stack_specs]

    def before(self, step: _Step) -> _Step:
        """Returns `step` for raw observations, with the stacks at the front of its state."""

        def raw_step(
            raw: NestedTensor, state: list[tf.Tensor]
        ) -> tuple[tf.Tensor, list[tf.Tensor]]:
            rest, stacks, leaves = list(state), [], []
            for leaf, x in zip(self._leaves, tf.nest.flatten(raw), strict=True):
                x = _convert(leaf, x)
                if leaf.depth > 1:
                    x = tf.concat([rest.pop(0)[..., leaf.shape[-1] :], x], -1)
                    stacks.append(x)
                leaves.append(x)
            action, rest = step(tf.nest.pack_sequence_as(self._observation_spec, leaves), rest)
            return action, [*stacks, *rest]

        return raw_step


def _convert(leaf: Field, x: tf.Tensor) -> tf.Tensor:
    if leaf.image is not None and x.shape.rank == 5:  # the environment's own stack
        one = dataclasses.replace(leaf, shape=leaf.image.shape)
        return tf.concat([_convert(one, frame) for frame in tf.unstack(x, axis=1)], -1)
    if leaf.origin is not None:
        x = tf.cast(x - leaf.origin, tf.float32)
    if leaf.channels_first:
        x = tf.transpose(x, [0, 2, 3, 1])
    if leaf.image is not None:
        x = _reduce(leaf.image, x if x.shape.rank == 4 else x[..., None])
    return tf.reshape(x, [-1, *leaf.shape])


def _reduce(image: ImageConverter, x: tf.Tensor) -> tf.Tensor:
    height, width, channels = image.shape
    x = tf.round(tf.clip_by_value(tf.cast(x, tf.float32) * image.scale, 0.0, 255.0))
    if x.shape[3] != channels:
        x = tf.floor(tf.reduce_sum(x * _GREY, -1, keepdims=True) + 0.5)
    x = tf.transpose(x, [0, 3, 1, 2])
    for size in (width, height):  # each product shrinks the last axis, which then swaps places
        rows, before = x.shape[2:]
        x = tf.matmul(tf.reshape(x, [-1, before]), _area_weights(before, size))
        x = tf.transpose(tf.reshape(x, [-1, channels, rows, size]), [0, 1, 3, 2])
    return tf.cast(tf.round(tf.transpose(x, [0, 2, 3, 1])), tf.uint8)


def _area_weights(before: int, after: int) -> np.ndarray:
    """`[before, after]`: the share of each new pixel that each old one covers."""
    edges, old = np.linspace(0, before, after + 1), np.arange(before)[:, None]
    overlap = np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)
    return (np.maximum(overlap, 0) * after / before).astype(np.float32)
