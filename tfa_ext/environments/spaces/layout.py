"""Decides, from an environment's spaces, which arrays an agent sees and in what form."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfa_ext import errors, specs
from tfa_ext.environments import secrets
from tfa_ext.environments.spaces import actions, fields, nested_actions, preprocessing
from tfa_ext.environments.spaces.preprocessing import EVERY_BOX, READ_AS

_IMAGE_STACK = 4  # frames; Mnih et al. 2015
MAX_FIELDS = 256
# These mazes' missions name the colour of the only thing that there is to fetch.
_NEEDLESS_MISSIONS = re.compile(r"minigrid\.envs\.(keycorridor|(blocked)?unlockpickup)")


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """An environment's observations and actions, free of TensorFlow so that workers can send it."""

    leaves: tuple[fields.Field, ...]
    structure: Any  # dicts and tuples of positions in `leaves`
    action: nested_actions.AnyActions
    texts: dict[fields.Path, str]  # the fields of text that must not vary, and their first values
    has_mission: bool  # as a MiniGrid maze has
    better_readings: dict[str, Any] = dataclasses.field(default_factory=dict)  # for `read_as`

    @property
    def frame_bytes(self) -> int:
        """Of one observation, before frames are stacked."""
        return sum(leaf.dtype.itemsize * int(np.prod(leaf.shape)) for leaf in self.leaves)

    def pack(self, values: Sequence[Any]) -> Any:
        """Nests one value for each leaf as the observation is nested."""
        return nested_actions.fill(self.structure, values)

    def summary(self) -> str:
        """Says what preprocessing does to this environment."""
        parts = []
        for leaf in self.leaves:
            steps = []
            if leaf.image is not None:
                height, width, channels = leaf.shape
                colour = "grey" if channels == 1 else f"with {channels} channels"
                steps.append(f"{height}x{width} {colour}")
            if leaf.is_one_hot_grid:
                steps.append("one-hot")
            if leaf.origin is not None:
                steps.append("less its origin")
            if leaf.depth > 1:
                steps.append(f"{leaf.depth} frames stacked")
            if isinstance(leaf, fields.MaskField):
                parts.append("actions masked")
            elif steps:
                parts.append((f"{leaf.label} " if leaf.path else "") + ", ".join(steps))
        return "; ".join(parts) or "no preprocessing"


def describe(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    wanted: preprocessing.Preprocessing,
    first_info: Mapping[str, Any],
    is_stacked: bool = False,
) -> Layout:
    """Returns the layout of an environment whose first reset gave `first_info`.

    `is_stacked` says that it is known to stack its own frames.
    """
    action = nested_actions.describe(action_space)
    leaves: list[fields.Field] = []
    texts: dict[fields.Path, str] = {}
    names = [preprocessing.name_of(path) for path, _ in _parts(observation_space)]
    if wanted.read_as.keys() - {*names, *preprocessing.OTHER_KEYS}:
        known = secrets.hide(", ".join(map(repr, dict.fromkeys(names))))
        raise errors.refuse(READ_AS, wanted.read_as, f"a dict with keys among {known:.300}")
    masking = mask_path(observation_space, wanted)

    def visit(space: spaces.Space, path: fields.Path) -> Any:
        if wanted.reading_of(path) == "nothing" or (path and path == masking):
            return None
        if isinstance(space, spaces.Dict):
            secrets.refuse_in_keys(space.spaces)
            if len(set(map(str, space.spaces))) < len(space.spaces):
                raise _unsupported(space, "two of its keys are the same as text")
            named = {str(key): visit(space[key], (*path, key)) for key in space.spaces}
            return {key: child for key, child in named.items() if child is not None} or None
        if isinstance(space, spaces.Tuple):
            children = [visit(child, (*path, i)) for i, child in enumerate(space.spaces)]
            return tuple(child for child in children if child is not None) or None
        if _is_text(space):
            maze = getattr(getattr(space, "mission_func", None), "__module__", "")
            if not _NEEDLESS_MISSIONS.fullmatch(maze):
                texts[path] = ""
            return None
        if len(leaves) == MAX_FIELDS:
            raise errors.ConfigError(
                f"The observation has more than {MAX_FIELDS} fields. Join them into a few arrays, "
                "for instance with gymnasium.wrappers.FlattenObservation.",
                "train_eval.env_name",
            )
        leaves.append(_describe_leaf(space, path, wanted, is_stacked))
        return len(leaves) - 1

    structure = visit(observation_space, ())
    if structure is None:
        raise _unsupported(observation_space, "it holds no numbers")
    if wanted.grid_categories and not any(leaf.is_one_hot_grid for leaf in leaves):
        wanted_value = "None, since no observation is a grid of integers with that many channels"
        for leaf in [leaf for leaf in leaves if leaf.image is not None][:1]:
            advice = preprocessing.advise(leaf.path, "numbers")
            wanted_value += f". {leaf.label} is taken for an image; if it is none, {advice}"
        raise errors.refuse("Preprocessing.grid_categories", wanted.grid_categories, wanted_value)
    mask = _describe_mask(observation_space, masking, action, wanted, first_info)
    if mask is not None:
        if not isinstance(structure, dict):
            structure = {"observation": structure}
        structure[specs.ACTION_MASK] = len(leaves)
        leaves.append(mask)
    return Layout(tuple(leaves), structure, action, texts, "mission" in names)


def mask_path(space: spaces.Space, wanted: preprocessing.Preprocessing) -> fields.Path:
    """The field of an observation that masks the actions, or `()`."""
    paths = [
        path
        for path, _ in _parts(space)
        if (reading := wanted.reading_of(path)) is None
        and path == (specs.ACTION_MASK,)
        or reading == specs.ACTION_MASK
    ]
    if len(paths) > 1 or () in paths:
        raise errors.refuse(READ_AS, wanted.read_as, "a dict that leaves one field as the mask")
    return paths[0] if paths else ()


def _parts(
    space: spaces.Space, path: fields.Path = ()
) -> Iterator[tuple[fields.Path, spaces.Space]]:
    yield path, space
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _parts(child, (*path, key))


def _is_text(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind in "US")


def _describe_leaf(
    space: spaces.Space,
    path: tuple[Any, ...],
    wanted: preprocessing.Preprocessing,
    is_stacked: bool,
) -> fields.Field:
    if space.shape is not None and 0 in space.shape:
        raise _unsupported(space, "it has no elements")
    if isinstance(space, spaces.Box):
        return _read_box_as_wanted(space, path, wanted, is_stacked)
    if wanted.reading_of(path) not in (None, "numbers"):
        raise errors.refuse(
            READ_AS, wanted.read_as, "a dict with images and origins only for a Box"
        )
    bounds = actions.integer_bounds(space)
    if bounds is None:
        raise _unsupported(space, "it is not made of arrays of a fixed shape")
    depth = wanted.frame_stack or 1
    raw_shape = bounds[0].shape
    shape = raw_shape or ((1,) if depth > 1 else ())
    low, high = (bound.reshape(shape) for bound in bounds)
    is_one_hot_grid = len(shape) > 1 and wanted.grid_categories != ()
    leaf = fields.Field(
        path,
        raw_shape,
        shape,
        np.dtype(np.int64),
        low,
        high,
        depth,
        is_one_hot_grid=is_one_hot_grid,
    )
    return _within_limit(space, leaf) if is_one_hot_grid or len(shape) <= 1 else leaf


def _read_box_as_wanted(
    space: spaces.Box, path: fields.Path, wanted: preprocessing.Preprocessing, is_stacked: bool
) -> fields.Field:
    named, counts = wanted.reading_of(path), wanted.grid_categories or ()
    reading = wanted.read_as.get(EVERY_BOX) if named is None else named
    if reading not in (None, "numbers", "image", "frame"):
        return _from_origin(space, path, wanted, reading)
    if counts and reading in (None, "numbers"):
        codes = _as_categories(space, _describe_box(space, path, wanted, "numbers"), counts)
        if codes.is_one_hot_grid and space.high.max() < max(counts):  # however large it is
            return _within_limit(space, codes)
    leaf = _describe_box(space, path, wanted, reading, is_stacked and reading != "frame")
    if named in ("image", "frame") and leaf.image is None:
        sides = f"{specs.MIN_IMAGE_SIDE} pixels a side, and the bounds [0, 1] or [0, 255]"
        raise errors.refuse(READ_AS, wanted.read_as, f"a dict whose images have at least {sides}")
    leaf = _as_categories(space, leaf, counts)
    return _within_limit(space, leaf) if leaf.is_one_hot_grid else leaf


def _from_origin(
    space: spaces.Box, path: fields.Path, wanted: preprocessing.Preprocessing, given: Any
) -> fields.Field:
    try:
        origin = np.broadcast_to(fields.checked(given, np.shape(given), "", 0), space.shape)
    except (fields.BadValue, ValueError):
        wanted_value = f"a dict whose origin is one number, or numbers of shape {space.shape}"
        raise errors.refuse(READ_AS, wanted.read_as, wanted_value) from None
    origin = origin.astype(np.float64 if space.dtype.kind == "f" else np.int64)
    low, high = (end.astype(np.float64) - origin for end in (space.low, space.high))
    leaf = _describe_box(spaces.Box(low, high, space.shape, np.float64), path, wanted, "numbers")
    return dataclasses.replace(leaf, origin=origin, raw_dtype=space.dtype)


def _as_categories(space: spaces.Box, leaf: fields.Field, counts: tuple[int, ...]) -> fields.Field:
    """Takes a grid of integers for categories, if it has a channel for each of the `counts`."""
    channels = {2: 1, 3: leaf.shape[-1] if leaf.shape else 0}.get(len(leaf.shape))
    if leaf.image is not None or space.dtype.kind not in "iu" or channels != len(counts):
        return leaf
    high = np.broadcast_to(np.array(counts) - 1, leaf.shape)
    changes: dict[str, Any] = {"dtype": np.dtype(np.int64), "low": 0 * high, "high": high}
    return dataclasses.replace(leaf, is_one_hot_grid=True, **changes)


def _within_limit(space: spaces.Space, leaf: fields.Field) -> fields.Field:
    low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    if leaf.depth > 1:  # the padding after a reset is one more value
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    if (count := leaf.depth * np.sum(high - low + 1)) > specs.MAX_CATEGORIES:
        reason = f"one-hot, it is {count:,.0f} inputs, and the limit is {specs.MAX_CATEGORIES:,}"
        raise _unsupported(space, reason)
    return leaf


def _describe_box(
    space: spaces.Box,
    path: fields.Path,
    wanted: preprocessing.Preprocessing,
    reading: str | None,
    is_stacked: bool = False,
) -> fields.Field:
    """What is read as a 'frame' is one, even if it looks like a stack."""
    depth = wanted.frame_stack or 1
    scale = None if reading == "numbers" else _pixel_scale(space)
    low, high, frames = space.low, space.high, 1
    large_sides = sum(side >= specs.MIN_IMAGE_SIDE for side in space.shape)
    is_picture = large_sides >= 2 and scale is not None
    if is_picture and low.ndim > 3:
        if low.ndim > 4 or sum(side >= specs.MIN_IMAGE_SIDE for side in low.shape[1:]) < 2:
            raise _unsupported(space, "a stack of images must have its frames in the first axis")
        low, high, frames = low[0], high[0], len(low)
    channels_first = preprocessing.has_channels_first(low.shape)
    if is_picture and low.ndim == 3 and is_stacked and frames == 1:
        channels_first |= low.shape[0] < specs.MIN_IMAGE_SIDE
    if channels_first:
        low, high = np.moveaxis(low, 0, -1), np.moveaxis(high, 0, -1)
    elif (low.ndim == 2 and large_sides == 2) or (low.ndim in (0, 2) and depth > 1):
        low, high = low[..., None], high[..., None]
    shape = low.shape
    image = None
    dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
    if scale is not None and len(shape) == 3 and min(shape[:2]) >= specs.MIN_IMAGE_SIDE:
        is_stacked |= channels_first and shape[2] == _IMAGE_STACK and reading != "frame"
        has_colours = space.low.ndim == 4 or not is_stacked
        image = preprocessing.ImageConverter.plan(
            shape, scale, wanted, has_colours, reading is None
        )
        shape, dtype = (*image.shape[:2], frames * image.shape[2]), np.dtype(np.uint8)
        depth = wanted.frame_stack or (1 if is_stacked or frames > 1 else _IMAGE_STACK)
        low, high = np.array(0), np.array(255)
    elif space.low.ndim != low.ndim and is_picture and space.low.ndim > 3:
        raise _unsupported(space, "its frames are not images")
    form = shape, dtype, low, high, depth, channels_first, image
    return fields.Field(path, space.shape, *form, raw_dtype=space.dtype)


def _pixel_scale(space: spaces.Box) -> float | None:
    """What takes a Box of pixel values to [0, 255], or None if its bounds are not a picture's."""
    if not space.low.size or space.low.min() < 0:
        return None
    if space.high.max() == 1:
        return 255.0
    return 1.0 if space.dtype == np.uint8 or space.high.max() == 255 else None


def _describe_mask(
    space: spaces.Space,
    path: fields.Path,
    action: nested_actions.AnyActions,
    wanted: preprocessing.Preprocessing,
    first_info: Mapping[str, Any],
) -> fields.MaskField | None:
    is_in_info = specs.ACTION_MASK in first_info and specs.ACTION_MASK not in wanted.read_as
    if path:
        example = dict(_parts(space))[path].sample()
    elif is_in_info and not action.is_continuous:
        example = first_info[specs.ACTION_MASK]
    else:
        return None
    if action.is_continuous:
        raise errors.ConfigError(
            "The observation has an action_mask, but the actions are continuous. Rename the field.",
            "train_eval.env_name",
        )
    shape = action.flat_mask(example).shape
    if shape != (action.num_choices,):
        raise errors.ConfigError(
            f"The action mask has {shape[0]} entries, but the action space has "
            f"{action.num_choices} choices. Give one 0 or 1 for each choice of each component."
            f" To do without it, {preprocessing.advise(path or (specs.ACTION_MASK,), 'nothing')}.",
            "train_eval.env_name",
        )
    bounds = np.array(0), np.array(1)
    return fields.MaskField(
        path, shape, shape, np.dtype(np.uint8), *bounds, flatten=action.flat_mask
    )


def _unsupported(space: spaces.Space, reason: str) -> errors.ConfigError:
    return errors.ConfigError(
        f"The observation space {secrets.hide(str(space)):.300} is not supported: {reason}. "
        "Convert it by adding a gymnasium.ObservationWrapper to load_environment.wrappers.",
        "train_eval.env_name",
    )
