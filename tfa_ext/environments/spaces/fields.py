"""One array of an observation: how it is read, checked and converted."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfa_ext import specs
from tfa_ext.environments import secrets
from tfa_ext.environments.spaces import preprocessing

Path = tuple[Any, ...]  # the keys that lead to a field in the environment's own observation
_FIX = "Fix the environment, or correct the value in a wrapper"


class BadValue(Exception):
    """The environment in `row` of a batch returned something unusable."""

    def __init__(self, row: int, problem: str, fix: str = _FIX) -> None:
        super().__init__(problem)
        self.row, self.fix = row, fix


class Batch(NamedTuple):
    """What a vector environment returns for all its rows. Others give a list with one for each."""

    value: Any
    size: int

    def rows(self, label: str) -> Any:
        if isinstance(self.value, Mapping | tuple):
            is_text = isinstance(self.value, tuple) and isinstance(self.value[0], str)
            return self.value if is_text else [row_of(self.value, row) for row in range(self.size)]
        array = np.asarray(self.value)
        if array.shape[:1] != (self.size,):
            raise BadValue(0, f"{label} has shape {array.shape}, but should have {self.size} rows")
        return array


def row_of(batch: Any, row: int) -> Any:
    """A copy, since a vector environment may write over what it has returned."""
    if isinstance(batch, Mapping):
        return {key: row_of(value, row) for key, value in batch.items()}
    if isinstance(batch, tuple):
        is_flat = isinstance(batch[0], str | int | float)
        return batch[row] if is_flat else tuple(row_of(value, row) for value in batch)
    return np.asarray(batch)[row].copy() if np.asarray(batch).dtype != object else batch[row]


def label_of(path: Path) -> str:
    """A field as a user would index it, such as `observation['goal'][0]`."""
    return "observation" + "".join(f"[{key!r}]" for key in path)


def pick(observations: Sequence[Any], path: Path) -> Sequence[Any]:
    """One field's value in each row of a list of observations, or of a `Batch`."""
    if isinstance(observations, Batch):
        return Batch(pick([observations.value], path)[0], observations.size).rows(label_of(path))
    if not path:
        return observations
    values = []
    for row, value in enumerate(observations):
        try:
            for key in path:
                value = value[key]
        except (LookupError, TypeError):
            raise BadValue(row, f"{label_of(path)} is missing") from None
        values.append(value)
    return values


def checked(value: Any, shape: tuple[int, ...], label: str, row: int) -> np.ndarray:
    """Returns `value` as an array of finite numbers of the given shape, or raises `BadValue`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadValue(row, f"{label} is ragged, but should have shape {shape}") from None
    if array.dtype.kind not in "fiub":
        shown = secrets.hide(repr(value))
        raise BadValue(row, f"{label} is {shown:.80}, but should be numbers of shape {shape}")
    if array.shape != shape:
        raise BadValue(row, f"{label} has shape {array.shape}, but should have shape {shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise BadValue(row, f"{label} holds {'NaN' if np.isnan(array).any() else 'an infinity'}")
    return array


@np.errstate(over="ignore")  # the checks name it
def stack_floats(values: Any, shape: tuple[int, ...], label: str) -> np.ndarray:
    """Returns `values` as one finite float32 array of shape `[len(values), *shape]`."""
    try:
        batch = np.array(values, np.float32)
        if batch.shape[1:] == shape and np.count_nonzero(np.isfinite(batch)) == batch.size:
            return batch
    except (TypeError, ValueError):
        pass  # Some value is malformed. The slower loop below names it.
    batch = np.array([checked(x, shape, label, row) for row, x in enumerate(values)], np.float32)
    raise BadValue(first_row(~np.isfinite(batch)), f"{label} holds a number too large for float32")


def first_row(is_wrong: np.ndarray) -> int:
    return int(is_wrong.reshape(len(is_wrong), -1).any(1).argmax())


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """A leaf of the observation. `shape`, `dtype` and the bounds describe one converted frame."""

    path: Path
    raw_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    depth: int = 1  # frames in a stack
    channels_first: bool = False
    image: preprocessing.ImageConverter | None = None
    raw_dtype: np.dtype = dataclasses.field(default=np.dtype(np.int64))
    is_one_hot_grid: bool = False
    origin: np.ndarray | None = None  # subtracted before float32 would drop the last digits

    @functools.cached_property
    def label(self) -> str:
        return label_of(self.path)

    def read(self, observations: Sequence[Any], infos: Sequence[Any]) -> np.ndarray:
        """Returns this field of each environment's observation as a new `[B, *shape]` array."""
        values = pick(observations, self.path)
        if self.image is not None:
            return self._read_images(values, self.image)
        if self.origin is not None:
            values = [self.checked(x, row) - self.origin for row, x in enumerate(values)]
        if self.dtype.kind == "f":
            return self._arrange(stack_floats(values, self.raw_shape, self.label))
        return self._read_integers(values)

    def checked(self, value: Any, row: int) -> np.ndarray:
        return checked(value, self.raw_shape, self.label, row)

    def _read_images(
        self, values: Sequence[Any], convert: preprocessing.ImageConverter
    ) -> np.ndarray:
        batch = np.empty((len(values), *self.shape), np.uint8)
        for row, value in enumerate(values):
            image = self.checked(value, row)
            try:
                if len(self.raw_shape) == 4:
                    batch[row] = np.dstack([convert(self._as_image(x)) for x in image])
                else:
                    batch[row] = convert(self._as_image(image))
            except preprocessing.Loss as loss:
                fix = f"Correct the bounds, or {preprocessing.advise(self.path, 'numbers')}"
                raise BadValue(row, f"{self.label} {loss}", fix) from None
        return batch

    def _as_image(self, image: np.ndarray) -> np.ndarray:
        return image.transpose(1, 2, 0) if self.channels_first else np.atleast_3d(image)

    def _read_integers(self, values: Sequence[Any]) -> np.ndarray:
        label = self.label
        if isinstance(values, np.ndarray):  # a whole batch, from a vector environment
            batch = checked(values, (len(values), *self.raw_shape), label, 0)
        else:
            batch = np.array([self.checked(value, row) for row, value in enumerate(values)])
        if self.dtype == np.int64:  # A category outside its space would be one-hot coded as zeros.
            arranged = self._arrange(batch)
            is_wrong = (arranged < self.low) | (arranged > self.high)
            problem = "outside its observation space"
        elif batch.dtype == self.dtype:
            return self._arrange(batch.copy() if batch is values else batch)
        else:
            arranged = self._arrange(batch)
            is_wrong, problem = (arranged < 0) | (arranged > 255), "which uint8 cannot hold"
        if not is_wrong.any() and batch.dtype.kind == "f":
            is_wrong, problem = arranged % 1 != 0, "but its space has only whole numbers"
        if is_wrong.any():
            value = arranged[is_wrong][0]
            raise BadValue(first_row(is_wrong), f"{label} holds {value}, {problem}")
        return arranged.astype(self.dtype)

    def _arrange(self, batch: np.ndarray) -> np.ndarray:
        if self.channels_first:
            return np.ascontiguousarray(np.moveaxis(batch, 1, -1))
        return batch if self.shape == self.raw_shape else batch.reshape(-1, *self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class MaskField(Field):
    """The flat action mask, from a field of the observation or, given no path, from `info`."""

    flatten: Callable[..., np.ndarray] = np.ravel  # the actions' `flat_mask`

    @functools.cached_property
    def label(self) -> str:
        return label_of(self.path) if self.path else "info['action_mask']"

    def read(self, observations: Sequence[Any], infos: Sequence[Any]) -> np.ndarray:
        masks = (
            pick(observations, self.path)
            if self.path
            else [x.get(specs.ACTION_MASK) for x in infos]
        )
        if all(type(mask) is np.ndarray and mask.shape == self.shape for mask in masks):
            batch = self.flatten(np.array(masks), (len(masks),))
        else:
            batch = np.array([self._flat(mask, row) for row, mask in enumerate(masks)])
        if batch.dtype.kind != "b" and (is_wrong := ~(batch >= 0) | (batch % 1 != 0)).any():
            row = first_row(is_wrong)
            raise BadValue(row, f"{self.label} is {batch[row]}, but should hold only 0 and 1")
        return (batch != 0).view(np.uint8)

    def _flat(self, mask: Any, row: int) -> np.ndarray:
        if mask is None:
            raise BadValue(row, f"{self.label} is missing")
        return self.checked(self.flatten(mask), row)
