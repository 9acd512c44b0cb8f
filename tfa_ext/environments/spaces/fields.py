"""One array of an observation: how it is read, checked and converted."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfa_ext.environments import notices
from tfa_ext.environments.spaces import preprocessing

_WHOLE_IN_FLOAT32 = 2**24  # above it, float32 cannot tell neighbouring whole numbers apart


class BadValue(Exception):
    """The environment in `row` of a batch returned something unusable."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def checked(value: Any, shape: tuple[int, ...], label: str, row: int) -> np.ndarray:
    """Returns `value` as an array of finite numbers of the given shape, or raises `BadValue`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadValue(row, f"{label} is ragged, but should have shape {shape}") from None
    if array.dtype.kind not in "fiub":
        raise BadValue(row, f"{label} is {value!r:.80}, but should be numbers of shape {shape}")
    if array.shape != shape:
        raise BadValue(row, f"{label} has shape {array.shape}, but should have shape {shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise BadValue(row, f"{label} holds {'NaN' if np.isnan(array).any() else 'an infinity'}")
    return array


def check_rows(batch: np.ndarray, count: int, label: str) -> None:
    if batch.shape[:1] != (count,):
        raise BadValue(0, f"{label} has shape {batch.shape}, but should have {count} rows")


@np.errstate(over="ignore")  # the checks name it
def stack_floats(
    values: Any, shape: tuple[int, ...], label: str, is_exact: bool = False
) -> np.ndarray:
    """Returns `values` as one finite float32 array of shape `[len(values), *shape]`.

    With `is_exact`, they are whole numbers that must not be rounded.
    """
    try:
        batch = np.array(values, np.float32)
        is_small = np.abs(batch) < _WHOLE_IN_FLOAT32  # which NaN is not
        if batch.shape[1:] == shape and np.count_nonzero(is_small) == batch.size:
            return batch
    except (TypeError, ValueError):
        pass  # Some value is malformed. The slower loop below names it.
    given = np.array([checked(value, shape, label, row) for row, value in enumerate(values)])
    batch = given.astype(np.float32)
    if not np.isfinite(batch).all():
        raise BadValue(
            _first_row(~np.isfinite(batch)), f"{label} holds a number too large for float32"
        )
    is_rounded = np.abs(batch - given.astype(np.float64)) >= 0.5
    if is_exact and is_rounded.any():
        raise BadValue(
            _first_row(is_rounded),
            f"{label} holds {given[is_rounded][0]}, whose last digits float32 would drop. Subtract "
            "an offset or split it, or give it a space of floats if they do not matter",
        )
    if is_rounded.any():
        notices.notify(
            f"{label} holds numbers above {_WHOLE_IN_FLOAT32:,}, and float32 drops their last "
            "digits. If those matter, subtract an offset in a wrapper."
        )
    return batch


def _first_row(is_wrong: np.ndarray) -> int:
    return int(is_wrong.reshape(len(is_wrong), -1).any(1).argmax())


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """A leaf of the observation. `shape`, `dtype` and the bounds describe one converted frame."""

    path: tuple[Any, ...]  # the keys that lead to it in the environment's own observation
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
    is_exact: bool = False  # whole numbers that become floats, and must keep every digit

    @property
    def label(self) -> str:
        """The field as a user would index it, such as `observation['goal'][0]`."""
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def read(self, observations: Sequence[Any], infos: Sequence[Any]) -> np.ndarray:
        """Returns this field of each environment's observation as a new `[B, *shape]` array."""
        return self.convert(self._pick(observations) if self.path else observations)

    def read_batch(self, observation: Any, info: Any, count: int, unasked: Any) -> np.ndarray:
        """Like `read`, from what a vector environment returns. `unasked` rows need no mask."""
        values = np.asarray(self._pick([observation])[0])
        check_rows(values, count, self.label)
        return self.convert(values)

    def convert(self, values: Any) -> np.ndarray:
        """Like `read`, from this field's own value in each environment."""
        if self.image is not None:
            return self._read_images(values, self.image)
        if self.dtype.kind == "f":
            return self._arrange(stack_floats(values, self.raw_shape, self.label, self.is_exact))
        return self._read_integers(values)

    def _pick(self, observations: Sequence[Any]) -> list[Any]:
        values = []
        for row, value in enumerate(observations):
            try:
                for key in self.path:
                    value = value[key]
            except (LookupError, TypeError):
                raise BadValue(row, f"{self.label} is missing") from None
            values.append(value)
        return values

    def _read_images(
        self, values: Sequence[Any], convert: preprocessing.ImageConverter
    ) -> np.ndarray:
        batch = np.empty((len(values), *self.shape), np.uint8)
        label = self.label
        for row, value in enumerate(values):
            image = checked(value, self.raw_shape, label, row)
            try:
                if len(self.raw_shape) == 4:
                    batch[row] = np.dstack([convert(self._as_image(x), label) for x in image])
                else:
                    batch[row] = convert(self._as_image(image), label)
            except preprocessing.Loss as loss:
                raise BadValue(row, str(loss)) from None
        return batch

    def _as_image(self, image: np.ndarray) -> np.ndarray:
        return image.transpose(1, 2, 0) if self.channels_first else np.atleast_3d(image)

    def _read_integers(self, values: Sequence[Any]) -> np.ndarray:
        label = self.label
        if isinstance(values, np.ndarray):  # a whole batch, from a native pool
            batch = checked(values, (len(values), *self.raw_shape), label, 0)
        else:
            batch = np.array([checked(v, self.raw_shape, label, i) for i, v in enumerate(values)])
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
            raise BadValue(_first_row(is_wrong), f"{label} holds {value}, {problem}")
        return arranged.astype(self.dtype)

    def _arrange(self, batch: np.ndarray) -> np.ndarray:
        if self.channels_first:
            return np.ascontiguousarray(np.moveaxis(batch, 1, -1))
        return batch if self.shape == self.raw_shape else batch.reshape(-1, *self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class MaskField(Field):
    """The flat action mask, from a field of the observation or, given no path, from `info`."""

    flatten: Callable[..., np.ndarray] = np.ravel  # the actions' `flat_mask`

    @property
    def label(self) -> str:
        return super().label if self.path else "info['action_mask']"

    def read(self, observations: Sequence[Any], infos: Sequence[Any]) -> np.ndarray:
        masks = self._pick(observations) if self.path else [i.get("action_mask") for i in infos]
        batch = np.empty((len(masks), *self.shape), np.uint8)
        for row, mask in enumerate(masks):
            batch[row] = self._read_row(mask, row)
        return batch

    def read_batch(self, observation: Any, info: Any, count: int, unasked: Any) -> np.ndarray:
        masks = self._pick([observation])[0] if self.path else info.get("action_mask")
        is_given = np.full(count, masks is not None)
        is_given &= True if self.path else np.asarray(info.get("_action_mask", True))
        if (is_missing := ~(is_given | unasked)).any():
            raise BadValue(int(is_missing.argmax()), f"{self.label} is missing")
        batch = np.ones((count, *self.shape), np.uint8)
        if not isinstance(masks, Mapping | tuple) and np.asarray(masks).dtype == object:
            for row in np.flatnonzero(is_given).tolist():  # Gymnasium keeps tuples as objects
                batch[row] = self._read_row(masks[row], row)
            return batch
        flat = checked(self.flatten(masks, (count,)), batch.shape, self.label, 0)
        batch[is_given] = self._allowed(flat, 0)[is_given]
        return batch

    def _read_row(self, mask: Any, row: int) -> np.ndarray:
        if mask is None:
            raise BadValue(row, f"{self.label} is missing")
        return self._allowed(checked(self.flatten(mask), self.shape, self.label, row)[None], row)[0]

    def _allowed(self, masks: np.ndarray, first_row: int) -> np.ndarray:
        if masks.dtype.kind in "if" and (is_wrong := (masks < 0) | (masks % 1 != 0)).any():
            row = _first_row(is_wrong)
            message = f"{self.label} is {masks[row]}, but should hold only 0 and 1"
            raise BadValue(first_row + row, message)
        return masks != 0
