"""Decides, from an environment's spaces, which arrays an agent sees and in what form."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfa_ext import errors, specs
from tfa_ext.environments.spaces import actions, fields, nested_actions, preprocessing

_IMAGE_STACK = 4  # frames; Mnih et al. 2015
MAX_FIELDS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """An environment's observations and actions, free of TensorFlow so that workers can send it."""

    leaves: tuple[fields.Field, ...]
    structure: Any  # dicts and tuples of positions in `leaves`
    action: nested_actions.AnyActions
    dropped: tuple[str, ...] = ()  # the text fields that were left out
    concerns: tuple[str, ...] = ()  # what the user should be told about the environment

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
    dropped: list[str] = []

    def visit(space: spaces.Space, path: tuple[Any, ...]) -> Any:
        if isinstance(space, spaces.Dict):
            keys = [key for key in space.spaces if path or key != specs.ACTION_MASK]
            if len(set(map(str, keys))) < len(keys):
                raise _unsupported(space, "two of its keys are the same as text")
            named = {str(key): visit(space[key], (*path, key)) for key in keys}
            return {key: child for key, child in named.items() if child is not None} or None
        if isinstance(space, spaces.Tuple):
            children = [visit(child, (*path, i)) for i, child in enumerate(space.spaces)]
            return tuple(child for child in children if child is not None) or None
        if isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind in "US"):
            dropped.append("/".join(map(str, path)))
            return None
        if len(leaves) == MAX_FIELDS:
            raise errors.ConfigError(
                f"The observation has more than {MAX_FIELDS} fields. Join them into a few arrays, "
                "for instance with gymnasium.wrappers.FlattenObservation.",
                "train_eval.env_name",
            )
        leaves.append(_describe_leaf(space, path, wanted, is_stacked and not wanted.stack_again))
        return len(leaves) - 1

    structure = visit(observation_space, ())
    if structure is None:
        raise _unsupported(observation_space, "it holds no numbers")
    if wanted.grid_categories and not any(leaf.is_one_hot_grid for leaf in leaves):
        wanted_value = "None, since no observation is a grid of integers with that many channels"
        raise errors.refuse("Preprocessing.grid_categories", wanted.grid_categories, wanted_value)
    mask = _describe_mask(observation_space, action, first_info)
    if mask is not None:
        if not isinstance(structure, dict):
            structure = {"observation": structure}
        structure[specs.ACTION_MASK] = len(leaves)
        leaves.append(mask)
    return Layout(tuple(leaves), structure, action, tuple(dropped))


def _describe_leaf(
    space: spaces.Space,
    path: tuple[Any, ...],
    wanted: preprocessing.Preprocessing,
    is_stacked: bool,
) -> fields.Field:
    if space.shape is not None and 0 in space.shape:
        raise _unsupported(space, "it has no elements")
    if isinstance(space, spaces.Box):
        leaf = _describe_box(space, path, wanted, is_stacked)
        return _as_categories(space, leaf, wanted.grid_categories or ())
    bounds = actions.integer_bounds(space)
    if bounds is None:
        raise _unsupported(space, "it is not made of arrays of a fixed shape")
    depth = wanted.frame_stack or 1
    raw_shape = bounds[0].shape
    shape = raw_shape or ((1,) if depth > 1 else ())
    low, high = (bound.reshape(shape) for bound in bounds)
    is_one_hot_grid = len(shape) > 1 and wanted.one_hot_grids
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


def _as_categories(space: spaces.Box, leaf: fields.Field, counts: tuple[int, ...]) -> fields.Field:
    """Takes a grid of integers for categories, if it has a channel for each of the `counts`."""
    channels = {2: 1, 3: leaf.shape[-1] if leaf.shape else 0}.get(len(leaf.shape))
    if leaf.image is not None or space.dtype.kind not in "iu" or channels != len(counts):
        return leaf
    high = np.broadcast_to(np.array(counts) - 1, leaf.shape)
    changes: dict[str, Any] = {"dtype": np.dtype(np.int64), "low": 0 * high, "high": high}
    return _within_limit(space, dataclasses.replace(leaf, is_one_hot_grid=True, **changes))


def _within_limit(space: spaces.Space, leaf: fields.Field) -> fields.Field:
    low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    if leaf.depth > 1:  # the padding after a reset is one more value
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    if (count := leaf.depth * np.sum(high - low + 1)) > specs.MAX_CATEGORIES:
        reason = f"one-hot, it is {count:,.0f} inputs, and the limit is {specs.MAX_CATEGORIES:,}"
        raise _unsupported(space, reason)
    return leaf


def _describe_box(
    space: spaces.Box, path: tuple[Any, ...], wanted: preprocessing.Preprocessing, is_stacked: bool
) -> fields.Field:
    depth = wanted.frame_stack or 1
    scale = _pixel_scale(space)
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
        is_stacked |= channels_first and shape[2] == _IMAGE_STACK and not wanted.stack_again
        has_colours = space.low.ndim == 4 or not is_stacked
        image = preprocessing.ImageConverter.plan(shape, scale, wanted, has_colours)
        shape, dtype = (*image.shape[:2], frames * image.shape[2]), np.dtype(np.uint8)
        depth = wanted.frame_stack or (1 if is_stacked or frames > 1 else _IMAGE_STACK)
        low, high = np.array(0), np.array(255)
    elif space.low.ndim != low.ndim and is_picture and space.low.ndim > 3:
        raise _unsupported(space, "its frames are not images")
    return fields.Field(
        path,
        space.shape,
        shape,
        dtype,
        low,
        high,
        depth,
        channels_first,
        image,
        space.dtype,
        is_exact=wanted.strict and space.dtype.kind in "iu",
    )


def _pixel_scale(space: spaces.Box) -> float | None:
    """What takes a Box of pixel values to [0, 255], or None if its bounds are not a picture's."""
    if not space.low.size or space.low.min() < 0:
        return None
    if space.high.max() == 1:
        return 255.0
    return 1.0 if space.dtype == np.uint8 or space.high.max() == 255 else None


def _describe_mask(
    space: spaces.Space, action: nested_actions.AnyActions, first_info: Mapping[str, Any]
) -> fields.MaskField | None:
    path: tuple[str, ...]
    if isinstance(space, spaces.Dict) and specs.ACTION_MASK in space.spaces:
        path, example = (specs.ACTION_MASK,), space[specs.ACTION_MASK].sample()
    elif specs.ACTION_MASK in first_info and not action.is_continuous:
        path, example = (), first_info[specs.ACTION_MASK]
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
            " To leave action_masks() uncalled, set Preprocessing.call_action_masks = False.",
            "train_eval.env_name",
        )
    bounds = np.array(0), np.array(1)
    return fields.MaskField(
        path, shape, shape, np.dtype(np.uint8), *bounds, flatten=action.flat_mask
    )


def _unsupported(space: spaces.Space, reason: str) -> errors.ConfigError:
    return errors.ConfigError(
        f"The observation space {space!s:.300} is not supported: {reason}. Convert it by adding a "
        "gymnasium.ObservationWrapper to load_environment.wrappers.",
        "train_eval.env_name",
    )
