"""Turns one image of any layout into a small uint8 frame, channels last."""

import dataclasses
from collections.abc import Sequence

import gin
import numpy as np

from tfa_ext import errors
from tfa_ext.environments import notices

MAX_FRAME_STACK = 256


@gin.configurable(module="tfa_ext")
class Preprocessing:
    """How observations are reduced before an agent sees them.

    Args:
        grayscale: Whether images with three channels become grey.
        size: The largest `(height, width)` of an image, or None to keep its size. Nothing is
            ever enlarged.
        frame_stack: How many frames each observation holds. None means 4 for images and 1 for
            everything else; a number applies to grids and vectors too.
        grid_categories: For a grid of integers that are codes and not amounts, how many codes each
            channel has. Networks then see it one-hot.
        one_hot_grids: Whether `MultiDiscrete` and `MultiBinary` grids are one-hot, as vectors are.
        call_action_masks: Whether an environment's `action_masks()` masks its actions.
        strict: False lets a run go on where it would lose part of what its environment gives.
        stack_again: Whether images that an environment has stacked itself count as one frame.
    """

    def __init__(
        self,
        grayscale: bool = True,
        size: Sequence[int] | None = (84, 84),
        frame_stack: int | None = None,
        grid_categories: Sequence[int] | None = None,
        one_hot_grids: bool = True,
        call_action_masks: bool = True,
        strict: bool = True,
        stack_again: bool = False,
    ) -> None:
        self.grayscale = errors.check_bool("Preprocessing.grayscale", grayscale)
        self.size = None if size is None else _check_size(size)
        if frame_stack is not None:
            frame_stack = errors.check_int("Preprocessing.frame_stack", frame_stack)
            if frame_stack > MAX_FRAME_STACK:
                wanted = f"at most {MAX_FRAME_STACK}. For a longer memory, use --use_rnns"
                raise errors.refuse("Preprocessing.frame_stack", frame_stack, wanted)
        self.frame_stack = frame_stack
        self.grid_categories = None if grid_categories is None else _check_counts(grid_categories)
        self.one_hot_grids = errors.check_bool("Preprocessing.one_hot_grids", one_hot_grids)
        self.call_action_masks = errors.check_bool(
            "Preprocessing.call_action_masks", call_action_masks
        )
        self.strict = errors.check_bool("Preprocessing.strict", strict)
        self.stack_again = errors.check_bool("Preprocessing.stack_again", stack_again)


class Loss(Exception):
    """A conversion would destroy part of a value."""


def _check_counts(counts: Sequence[int]) -> tuple[int, ...]:
    setting = "Preprocessing.grid_categories"
    if not isinstance(counts, tuple | list) or not counts:
        raise errors.refuse(setting, counts, "a count for each channel, such as (11, 6, 3)")
    return tuple(errors.check_int(setting, count) for count in counts)


def _check_size(size: Sequence[int]) -> tuple[int, int]:
    try:
        height, width = (errors.check_int("Preprocessing.size", side) for side in size)
    except (TypeError, ValueError):
        wanted = "(height, width) in pixels, such as (84, 84), or None"
        raise errors.refuse("Preprocessing.size", size, wanted) from None
    return height, width


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether `shape` is clearly `[C, H, W]`. An ambiguous one is taken as `[H, W, C]`."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    return first < min(middle, last) and last > 4 and (first <= 4 or middle == last)


@dataclasses.dataclass(frozen=True)
class ImageConverter:
    """Quantises, greys and shrinks an `[H, W, C]` image to `shape`, in that order."""

    shape: tuple[int, int, int]
    scale: float  # what takes the environment's values to [0, 255]
    is_strict: bool

    @classmethod
    def plan(
        cls, shape: tuple[int, ...], scale: float, wanted: Preprocessing, has_colours: bool = True
    ) -> "ImageConverter":
        """Returns the converter that does what is `wanted` to images of this shape."""
        height, width, channels = shape
        if wanted.size is not None:
            height, width = min(height, wanted.size[0]), min(width, wanted.size[1])
        channels = 1 if wanted.grayscale and has_colours and channels == 3 else channels
        return cls((height, width, channels), scale, wanted.strict)

    def __call__(self, image: np.ndarray, label: str) -> np.ndarray:
        import cv2  # Tens of megabytes in each worker, which only image environments should pay.

        height, width, channels = self.shape
        if image.dtype != np.uint8 or self.scale != 1:
            image = self._quantise(image, label)
        image = np.ascontiguousarray(image)
        if image.shape[2] != channels:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
        if image.shape[:2] == (height, width):
            return image
        # OpenCV's area filter takes at most four channels at a time.
        parts = [
            cv2.resize(image[..., start : start + 4], (width, height), interpolation=cv2.INTER_AREA)
            for start in range(0, channels, 4)
        ]
        return np.dstack(parts)

    def _quantise(self, image: np.ndarray, label: str) -> np.ndarray:
        scaled = np.multiply(image, self.scale, dtype=np.float32)
        levels = np.rint(scaled.clip(0, 255))
        brightest, top = scaled.max(), 255 / self.scale
        scaled -= levels
        error = max(scaled.max(), -scaled.min())
        if error > 0.5:
            self._lose(label, f"is an image with values outside [0, {top:g}], its space's bounds")
        elif error > 0.01 and brightest <= 1:
            self._lose(label, f"is too dark for 256 levels from 0 to {top:g}, its space's bounds")
        elif error > 0.1:
            notices.notify(
                f"{label} is an image, so its values are rounded to 256 levels. To keep them as "
                "floats, give its space other bounds than [0, 1] or [0, 255]."
            )
        return levels.astype(np.uint8)

    def _lose(self, label: str, problem: str) -> None:
        if self.is_strict:
            raise Loss(f"{label} {problem}")
        notices.notify(f"{label} {problem}. Preprocessing.strict = False clips and rounds it.")
