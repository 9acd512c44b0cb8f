"""Reads what environments return, and refuses what an agent could not learn from."""

import dataclasses
import re
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from tfa_ext import errors, specs
from tfa_ext.environments import habits, notices
from tfa_ext.environments.spaces import fields, preprocessing
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.environments.spaces.preprocessing import advise

_WATCHED_READS = 256  # of one environment, in which rounding shows what it would erase
_PATIENCE = 8  # reads for which a value may differ by less than its rounding
_FAR = 2.0**10  # from zero. Nearer, a change that float32 drops is a simulator's noise.
_NARROW = 2.0**-16  # a range, as a share of its bounds, in which float32 has under 256 values
_NOISE = 2.0**-45  # of float64's own rounding, as a share of a value
_WHOLE_IN_FLOAT32 = 2**24
_MASK_NAME = re.compile("mask|legal|valid|avail", re.IGNORECASE)


class Reader:
    """Every source but Atari's native one gets its layout and its frames from one of these.

    Args:
        env: A plain or a vector environment.
        wanted: The preprocessing to apply.
        first: An observation and an `info` of one environment, from its first reset.
        is_for_learning: False only plays a policy, for which no information needs protecting.
    """

    def __init__(
        self, env: Any, wanted: preprocessing.Preprocessing, first: Any, is_for_learning: bool
    ) -> None:
        observation, info = first
        is_stacked = habits.is_stacked(env, wanted)
        layout = layout_lib.describe(*habits.spaces_of(env), wanted, info, is_stacked)
        leaves = [x for x in layout.leaves if not isinstance(x, fields.MaskField)]
        guessed = [x for x in leaves if wanted.reading_of(x.path) is None]
        values = {x: x.checked(fields.pick([observation], x.path)[0], 0) for x in guessed}
        self.layout = dataclasses.replace(
            layout,
            texts={path: str(fields.pick([observation], path)[0]) for path in layout.texts},
            better_readings={
                preprocessing.name_of(leaf.path): reading
                for leaf, value in values.items()
                if (reading := _better_reading(leaf, value)) is not None
            },
        )
        self._is_for_learning, self._reads = is_for_learning, 0
        self._mask = layout.leaves[-1] if len(leaves) < len(layout.leaves) else None
        self._could_miss_mask = not (
            self._mask or layout.action.is_continuous or specs.ACTION_MASK in wanted.read_as
        )
        self._spreads = [_Spread(x) for x in leaves if _may_round(x, x in values)]
        self._wide_integers = [x for x in guessed if _may_drop_digits(x)]
        if is_for_learning and self._could_miss_mask:
            _refuse_unnamed_masks(values, layout.action.num_choices)

    def read(
        self, observations: Any, infos: Sequence[Any], need_no_mask: Container[int] = ()
    ) -> list[np.ndarray]:
        """Returns each leaf's frames, or raises `BadValue`.

        A terminal state has no value for a mask to decide, so its row is in `need_no_mask`.
        """
        if self._mask is not None and (need_no_mask or not self._is_for_learning):
            anything = {specs.ACTION_MASK: np.ones(self._mask.shape, np.uint8)}
            infos = [
                {**anything, **info} if row in need_no_mask or not self._is_for_learning else info
                for row, info in enumerate(infos)
            ]
        frames = [leaf.read(observations, infos) for leaf in self.layout.leaves]
        if self._is_for_learning:
            self._check_nothing_is_lost(observations, infos)
        return frames

    def _check_nothing_is_lost(self, observations: Any, infos: Sequence[Any]) -> None:
        if self._could_miss_mask and any(infos):
            for row, info in enumerate(infos):
                if info and specs.ACTION_MASK in info:
                    raise fields.BadValue(row, "info has an action_mask, but its first had none")
        for path, first in self.layout.texts.items():
            check_text(path, first, fields.pick(observations, path))
        for leaf in self._wide_integers:
            _check_digits(leaf, np.asarray(fields.pick(observations, leaf.path)))
        if self._spreads and self._reads < _WATCHED_READS:
            self._reads += 1
            for spread in self._spreads:
                spread.add(fields.pick(observations, spread.leaf.path)[0])


def check_text(path: fields.Path, first: str, texts: Sequence[Any]) -> None:
    if set(map(str, texts)) != {first}:
        raise fields.BadValue(
            [str(text) == first for text in texts].index(False),
            f"{fields.label_of(path)} is text that varies, and no agent reads text",
            "Turn it into numbers in a wrapper. If the task does not depend on it, "
            + advise(path, "nothing"),
        )


class _Spread:
    """How far one environment's field has moved, against the steps to which it is rounded."""

    def __init__(self, leaf: fields.Field) -> None:
        self.leaf = leaf
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._reads_since_moving: Any = 0

    def add(self, raw: Any) -> None:
        leaf, given = self.leaf, np.asarray(raw, np.float64)
        self._low, self._high = np.minimum(self._low, given), np.maximum(self._high, given)
        spread = self._high - self._low
        if leaf.image is not None:
            has_moved, is_lost = spread.max() > 0, spread.max() * leaf.image.scale < 1
            if np.abs((given * leaf.image.scale + 0.5) % 1 - 0.5).max() > 0.1:
                notices.notify(
                    f"{leaf.label} is an image, so its values are rounded to 256 levels. To keep "
                    f"them as floats, {advise(leaf.path, 'numbers')}."
                )
        else:
            size = np.abs(given if leaf.origin is None else given - leaf.origin)
            has_moved = (size >= _FAR) & (spread > _NOISE * size)
            is_lost = spread < 4 * np.spacing(size.astype(np.float32))
        self._reads_since_moving += has_moved
        if not np.any(is_lost & (self._reads_since_moving >= _PATIENCE)):
            return
        if leaf.image is None:
            raise _needs_origin(leaf, 0, given, "changes by less than float32 can show")
        raise fields.BadValue(
            0,
            f"{leaf.label} is taken for an image, and changes by less than one of 256 levels",
            f"To keep its floats, {advise(leaf.path, 'numbers')}. With 'image' it is rounded",
        )


def _may_round(leaf: fields.Field, is_guessed: bool) -> bool:
    is_float = leaf.raw_dtype.kind == "f" if leaf.image else leaf.raw_dtype == np.float64
    return is_float and (is_guessed or leaf.origin is not None)


def _may_drop_digits(leaf: fields.Field) -> bool:
    is_converted = leaf.raw_dtype.kind in "iu" and leaf.dtype.kind == "f"
    return is_converted and (
        leaf.high.max() > _WHOLE_IN_FLOAT32 or leaf.low.min() < -_WHOLE_IN_FLOAT32
    )


def _check_digits(leaf: fields.Field, values: np.ndarray) -> None:
    if (is_rounded := np.abs(values.astype(np.float32) - values.astype(np.float64)) >= 0.5).any():
        row = fields.first_row(is_rounded)
        problem = f"holds {values[is_rounded][0]}, whose last digits float32 would drop"
        raise _needs_origin(leaf, row, values[row], problem)


def _needs_origin(leaf: fields.Field, row: int, value: np.ndarray, problem: str) -> fields.BadValue:
    origin = np.where(np.abs(value) >= _FAR, np.rint(value), 0).astype(value.dtype)
    shown = origin.tolist() if origin.size <= 16 else np.abs(origin).max().item()
    fix = f"To measure it from there, {advise(leaf.path, shown)}. With 'numbers' it is rounded"
    return fields.BadValue(row, f"{leaf.label} {problem}", fix)


def _better_reading(leaf: fields.Field, first: np.ndarray) -> Any:
    """An entry of `read_as`, where its space or its first value shows that a field needs one."""
    if leaf.image is not None:
        levels = first.astype(np.float64) * leaf.image.scale
        dim = levels[(levels > 0.01) & (levels < 8)]  # a picture's shadows fade through them all
        return "numbers" if dim.size and dim.max() < 0.5 and levels.max() > 1 else None
    if leaf.dtype.kind != "f" or leaf.raw_dtype == np.float32 or leaf.channels_first:
        return None
    low, high = (np.float64(end).reshape(leaf.raw_shape) for end in (leaf.low, leaf.high))
    is_narrow = (np.abs(low) >= _FAR) & (low < high) & np.isclose(low, high, _NARROW, 0)
    return np.where(is_narrow, low, 0).tolist() if is_narrow.any() else None


def _refuse_unnamed_masks(firsts: dict[fields.Field, np.ndarray], num_choices: int) -> None:
    """Its name and size do not say which way round it is meant, or that it is about actions."""
    for leaf, value in firsts.items():
        is_like_mask = value.size == num_choices and np.isin(value, (0, 1)).all()
        if is_like_mask and _MASK_NAME.search(preprocessing.name_of(leaf.path)):
            raise errors.ConfigError(
                f"{leaf.label} has a 0 or 1 for each action. If 1 marks those that are allowed, "
                f"name it action_mask, or {advise(leaf.path, specs.ACTION_MASK)}. With 'numbers' "
                "it is an ordinary input.",
                preprocessing.READ_AS,
            )
