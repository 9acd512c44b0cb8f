"""The backgrounds of a game's rooms, found by streaming k-means."""

from typing import NamedTuple

import tensorflow as tf

_FAR = 20.0  # grey levels that a frame must be from every background to begin a scene


def _root_mean_square(frames: tf.Tensor, backgrounds: tf.Tensor) -> tf.Tensor:
    squares = (
        tf.reduce_sum(tf.square(frames), 1, keepdims=True)
        - 2 * tf.matmul(frames, backgrounds, transpose_b=True)
        + tf.reduce_sum(tf.square(backgrounds), 1)
    )
    return tf.sqrt(tf.maximum(squares / frames.shape[1], 0.0))


class SceneSums(NamedTuple):
    """Float64 sums that add across chunks, devices and machines."""

    counts: tf.Tensor  # [scenes]
    totals: tf.Tensor  # [scenes, pixels]
    stray_weight: tf.Tensor
    stray_total: tf.Tensor  # [pixels]


class Scenes(tf.Module):
    """Keeps the mean frame of up to `count` scenes, for stacks of `depth` frames of `shape`.

    A stack belongs to the scene that is nearest to its newest frame. A frame that is far from all
    is a stray, and each merge begins a scene with the farthest one, while there is room. The share
    `trace` of a background is left in, and tells the network which scene it sees.
    """

    def __init__(self, count: int, shape: tf.TensorShape, depth: int, trace: float) -> None:
        super().__init__(name="scenes")
        self._depth, self._frame = depth, (*shape[:2], shape[2] // depth)
        self._trace = trace
        pixels = shape.num_elements() // depth
        self.counts = tf.Variable(tf.zeros([count], tf.float64), trainable=False, name="counts")
        self.backgrounds = tf.Variable(
            tf.zeros([count, pixels]), trainable=False, name="backgrounds"
        )

    def without_background(self, stacks: tf.Tensor) -> tf.Tensor:
        """From float `[..., H, W, C]` to the same."""
        nearest, _ = self._find(self._newest(stacks))
        shape = tf.concat([tf.shape(stacks)[:-3], self._frame], 0)
        background = tf.reshape(tf.gather((1 - self._trace) * self.backgrounds, nearest), shape)
        return stacks - tf.concat([background] * self._depth, -1)

    def sums(self, stacks: tf.Tensor, included: tf.Tensor) -> tuple[SceneSums, tf.Tensor]:
        """Sums the `included` rows of `[N, H, W, C]`, and says which of them have a scene."""
        frames = self._newest(stacks)
        nearest, distance = self._find(frames)
        is_stray = included & (distance > _FAR) & (self.counts[-1] == 0)
        is_placed = included & ~is_stray
        members = tf.one_hot(tf.where(is_placed, nearest, -1), self.counts.shape[0])
        # So steep a weight makes the mean the farthest stray, which sums alone could not pick.
        weights = tf.where(is_stray, tf.exp(2 * tf.cast(distance, tf.float64)), 0.0)
        return SceneSums(
            tf.cast(tf.reduce_sum(members, 0), tf.float64),
            tf.cast(tf.matmul(members, frames, transpose_a=True), tf.float64),
            tf.reduce_sum(weights),
            tf.linalg.matvec(tf.cast(frames, tf.float64), weights, transpose_a=True),
        ), is_placed

    def merge(self, sums: SceneSums) -> None:
        """Takes in `sums`, all of which were made since the last merge."""
        free = tf.math.count_nonzero(self.counts + sums.counts, dtype=tf.int32)
        begun = tf.one_hot(free, self.counts.shape[0], dtype=tf.float64) * tf.sign(
            sums.stray_weight
        )
        stray = tf.math.divide_no_nan(sums.stray_total, sums.stray_weight)
        counts = self.counts + sums.counts + begun
        before = tf.cast(self.backgrounds, tf.float64) * self.counts[:, None]
        totals = before + sums.totals + begun[:, None] * stray
        self.backgrounds.assign(tf.cast(tf.math.divide_no_nan(totals, counts[:, None]), tf.float32))
        self.counts.assign(counts)

    def state_variables(self) -> dict[str, tf.Variable]:
        return {"counts": self.counts, "backgrounds": self.backgrounds}

    def _newest(self, stacks: tf.Tensor) -> tf.Tensor:
        return tf.reshape(stacks[..., -self._frame[2] :], [-1, self.backgrounds.shape[1]])

    def _find(self, frames: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The nearest scene to each frame, and how far it is. Until there is one, it is black."""
        distances = _root_mean_square(frames, self.backgrounds)
        exists = (self.counts > 0) | (tf.range(distances.shape[1]) == 0)
        distances = tf.where(exists, distances, 256.0)
        return tf.argmin(distances, 1, tf.int32), tf.reduce_min(distances, 1)
