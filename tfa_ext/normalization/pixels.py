"""Standardised pixels: what a policy sees in place of images divided by 255."""

import functools
import math
from typing import Annotated, Any

import gin
import numpy as np
import tensorflow as tf

from tfa_ext import errors, specs
from tfa_ext.normalization.scenes import Scenes

_LEAST_POOLED_PIXELS = 32 * 32


def _check_pool(setting: str, pool: Any) -> Any:
    if isinstance(pool, str) and pool != "auto":
        raise errors.refuse(setting, pool, "a whole number, or 'auto'")
    return pool if pool == "auto" else errors.check_int(setting, pool)


Pool = Annotated[Any, _check_pool]


@gin.configurable(module="tfa_ext")
class StandardizedPixels:
    """Gives the network clip((x − μ) / (σ + floor), ±5), with streaming moments for each pixel.

    What moves then stands out from the background. Frames are still stored as uint8, and the saved
    policy takes them as the environment gives them.

    Args:
        pool: Averages blocks of this many pixels a side first. 'auto' takes the largest that
            divide the image and leave at least 1,024 pixels.
        frames: The most of the stacked frames to keep, newest last. None keeps all.
        floor: Grey levels added to σ, so that a pixel that barely changes stays near zero.
        warm_up_steps: Random steps, over all environments, that a run takes first to warm μ and σ.
        scenes: How many screens, such as a game's rooms, may have a background of their own, which
            is taken off before standardising. With 1, μ is the only background.
    """

    limit = 5.0

    def __init__(
        self,
        pool: int | str = 1,
        frames: int | None = None,
        floor: float = 8.0,
        warm_up_steps: int = 4096,
        scenes: int = 1,
    ) -> None:
        self._pool = _check_pool("StandardizedPixels.pool", pool)
        if frames is not None:
            frames = errors.check_int("StandardizedPixels.frames", frames)
        self.frames = frames
        self.floor = errors.check_float("StandardizedPixels.floor", floor, low_open=True)
        self.warm_up_steps = errors.check_int("StandardizedPixels.warm_up_steps", warm_up_steps, 0)
        self.scenes = errors.check_int("StandardizedPixels.scenes", scenes)

    def reduced_spec(self, image: tf.TensorSpec) -> tf.TensorSpec:
        """What the network gets in place of an image leaf."""
        (height, width, channels), depth = image.shape, specs.stack_depth(image)
        pool = self.pool_for(image)
        if height % pool or width % pool:
            wanted = f"a number that divides both sides of the {height}x{width} images"
            raise errors.refuse("StandardizedPixels.pool", pool, wanted)
        kept = channels // depth * self._kept_frames(image)
        return tf.TensorSpec([height // pool, width // pool, kept], tf.float32)

    def pool_for(self, image: tf.TensorSpec) -> int:
        if self._pool != "auto":
            return self._pool
        height, width = image.shape[:2]
        most = math.isqrt(height * width // _LEAST_POOLED_PIXELS)
        return max(size for size in range(1, most + 1) if math.gcd(height, width) % size == 0)

    def make_scenes(self, image: tf.TensorSpec) -> Scenes:
        """The trace of a white background is the floor, so no trace is above one deviation."""
        depth = self._kept_frames(image)
        return Scenes(self.scenes, self.reduced_spec(image).shape, depth, self.floor / 255)

    def reduce(self, images: tf.Tensor, reduced: tf.TensorSpec) -> tf.Tensor:
        """From uint8 `[..., H, W, C]` to the `reduced` spec, still on the scale of 0 to 255."""
        height, width, kept = reduced.shape
        pool = images.shape[-2] // width
        blocks = tf.reshape(images, [-1, height, pool, width, pool, images.shape[-1]])
        corners = [
            tf.cast(blocks[:, :, row, :, column, -kept:], tf.float32)
            for row in range(pool)
            for column in range(pool)
        ]
        shape = tf.concat([tf.shape(images)[:-3], reduced.shape], 0)
        return tf.reshape(tf.add_n(corners) * (1.0 / pool**2), shape)

    def _kept_frames(self, image: tf.TensorSpec) -> int:
        return min(self.frames or specs.stack_depth(image), specs.stack_depth(image))


def block_sums(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Of each block of uint8 `[..., H, W, C]`. It adds slices, as NumPy is slow on short axes."""
    bands = images[..., ::height, :, :].astype(np.min_scalar_type(256 * height * width))
    for row in range(1, height):
        bands += images[..., row::height, :, :]
    return functools.reduce(np.add, (bands[..., column::width, :] for column in range(width)))


def shrink(images: np.ndarray, pool: int) -> np.ndarray:
    """Pools uint8 `[..., H, W, C]` for storing, and rounds the means to whole grey levels."""
    return np.asarray((block_sums(images, pool, pool) + pool**2 // 2) // pool**2, np.uint8)


def enlarge(images: np.ndarray, pool: int) -> np.ndarray:
    """Frames of the full size, which pool to the `images` that `shrink` gave."""
    return images.repeat(pool, -2).repeat(pool, -3)
