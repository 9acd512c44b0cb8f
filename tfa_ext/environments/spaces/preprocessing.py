"""The settings of preprocessing, and how one image becomes a small uint8 frame, channels last."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from tfa_ext import errors, specs

MAX_FRAME_STACK = 256
READ_AS = "Preprocessing.read_as"
EVERY_BOX, MASK_METHOD, VECTOR_ENV = "*", "action_masks()", "VectorEnv"
_READINGS = ("nothing", "numbers", "image", "frame", specs.ACTION_MASK)
OTHER_KEYS = {  # of `read_as`, which need not name a field, and the values of each
    EVERY_BOX: ("numbers", "image", "frame"),
    MASK_METHOD: ("nothing",),
    VECTOR_ENV: ("numbers",),
    specs.ACTION_MASK: ("nothing",),
}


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
            channel has. Networks then see it one-hot. With `()`, even a `MultiDiscrete` or
            `MultiBinary` grid holds amounts.
        read_as: By a field's name, what it is: 'nothing' to leave it out, 'numbers' to take it as
            it is, 'image', one 'frame', 'action_mask', or the origin to subtract from it.
    """

    def __init__(
        self,
        grayscale: bool = True,
        size: Sequence[int] | None = (84, 84),
        frame_stack: int | None = None,
        grid_categories: Sequence[int] | None = None,
        read_as: Mapping[str, Any] | None = None,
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
        self.read_as = _check_readings({} if read_as is None else read_as)

    def reading_of(self, path: tuple[Any, ...]) -> Any:
        """What `read_as` says of this field by name, or None."""
        return self.read_as.get(name_of(path))


def name_of(path: tuple[Any, ...]) -> str:
    """A field's key in `read_as`."""
    return "/".join(map(str, path)) or "observation"


def advise(path: tuple[Any, ...], reading: Any) -> str:
    return f"set {READ_AS} = { ({name_of(path): reading})!r}"


class Loss(Exception):
    """A conversion would destroy part of a value."""


def _check_readings(readings: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(readings, Mapping):
        raise errors.refuse(READ_AS, readings, "a dict such as {'mission': 'nothing'}")
    for name, reading in readings.items():
        choices = OTHER_KEYS.get(name, _READINGS)
        is_origin = not isinstance(reading, str | None) and name not in OTHER_KEYS
        if not is_origin and reading not in choices:
            raise errors.refuse(READ_AS, readings, f"a dict whose {name!r} is one of {choices}")
    return {
        name: x if isinstance(x, str) else np.asarray(x, object).tolist()
        for name, x in readings.items()
    }


def _check_counts(counts: Sequence[int]) -> tuple[int, ...]:
    setting = "Preprocessing.grid_categories"
    if not isinstance(counts, tuple | list):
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
    is_guessed: bool  # else the user has called it an image, and asked for any loss

    @classmethod
    def plan(
        cls,
        shape: tuple[int, ...],
        scale: float,
        wanted: Preprocessing,
        has_colours: bool,
        is_guessed: bool,
    ) -> "ImageConverter":
        """Returns the converter that does what is `wanted` to images of this shape."""
        height, width, channels = shape
        if wanted.size is not None:
            height, width = min(height, wanted.size[0]), min(width, wanted.size[1])
        channels = 1 if wanted.grayscale and has_colours and channels == 3 else channels
        return cls((height, width, channels), scale, is_guessed)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        import cv2  # Tens of megabytes in each worker, which only image environments should pay.

        height, width, channels = self.shape
        if image.dtype != np.uint8 or self.scale != 1:
            image = self._quantise(image)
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

    def _quantise(self, image: np.ndarray) -> np.ndarray:
        scaled = np.multiply(image, self.scale, dtype=np.float32)
        levels = np.rint(scaled.clip(0, 255))
        if not self.is_guessed:
            return levels.astype(np.uint8)
        brightest, top = scaled.max(), 255 / self.scale
        scaled -= levels
        error = max(scaled.max(), -scaled.min())
        if error > 0.5:
            raise Loss(f"is an image with values outside [0, {top:g}], its space's bounds")
        if error > 0.01 and brightest <= 1:
            raise Loss(f"is too dark for 256 levels from 0 to {top:g}, its space's bounds")
        return levels.astype(np.uint8)
