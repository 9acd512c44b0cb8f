"""Stable names for the variables that a checkpoint stores."""

import contextlib
import functools
import io
import json
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    Set,
)
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from tfa_ext.errors import ConfigError
from tfa_ext.run_folder import migrations

OWN = "own"
"""The part of a name under which the state that a user's subclass adds is stored."""


class ArrayState:
    """Gives an object's NumPy array what a checkpoint needs of a variable."""

    def __init__(self, find: Callable[[], np.ndarray]) -> None:
        self.numpy = find  # looked up each time, since the attribute may be bound to a new array

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.numpy().shape)

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.numpy().dtype)

    def assign(self, value: np.ndarray) -> None:
        array = self.numpy()
        if not np.array_equal(array, value):  # a constant array may be read-only
            np.copyto(array, value)


class Computed:
    """State that is worked out to be saved, and put to use when it is restored."""

    def __init__(self, read: Callable[[], np.ndarray], write: Callable[[np.ndarray], None]) -> None:
        self.numpy, self.assign = read, write
        self.shape, self.dtype = tf.TensorShape([None]), tf.as_dtype(read().dtype)


State = dict[str, tf.Variable | ArrayState | Computed]


class PlainValues:
    """Watches the attributes of a user's object that are neither variables nor arrays."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._first, self._lengths = self._numbers(), self._containers()

    def resized_containers(self) -> list[str]:
        now = self._containers()
        return [name for name in now if now[name] != self._lengths.get(name, 0)]

    def state_variables(self) -> Computed:
        """Only the numbers that have changed, so that no old setting replaces a new one."""

        def read() -> np.ndarray:
            changed = {k: x for k, x in self._numbers().items() if self._first.get(k) != x}
            return np.frombuffer(json.dumps(changed).encode(), np.uint8)

        def write(stored: np.ndarray) -> None:
            changed = json.loads(stored.tobytes())
            if any(callable(getattr(self._owner, name, None)) for name in changed):
                raise ConfigError("The checkpoint has a number under the name of a method.")
            for name, value in (self._first | changed).items():
                setattr(self._owner, name, value)

        return Computed(read, write)

    def _numbers(self) -> dict[str, Any]:
        values = _attributes(self._owner).items()
        return {
            k: np.asarray(x).item() for k, x in values if isinstance(x, int | float | np.number)
        }

    def _containers(self) -> dict[str, int]:
        values = _attributes(self._owner).items()
        return {
            k: len(x) for k, x in values if isinstance(x, MutableMapping | MutableSequence | Set)
        }


class TrackedArrays(tf.train.experimental.PythonState):
    """Lets a stock `Checkpointer` store the NumPy arrays of some state, which it cannot see."""

    def __init__(self, state: State) -> None:
        self._arrays = {k: x for k, x in state.items() if isinstance(x, ArrayState)}

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def serialize(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **{k: x.numpy() for k, x in self._arrays.items()})
        return file.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        stored = migrations.upgrade_arrays(np.load(io.BytesIO(string_value)), self._arrays)
        for name, array in self._arrays.items():
            array.assign(stored[name])


@contextlib.contextmanager
def unchanged(state: State) -> Iterator[None]:
    """Whatever the block does to `state` is gone afterwards."""
    before = {name: np.array(value.numpy()) for name, value in state.items()}
    try:
        yield
    finally:
        for name, value in state.items():
            value.assign(before[name])


def nest_state(**parts: Any) -> State:
    """Joins variables and the `state_variables()` of components. Skips parts that are None."""
    state = {}
    for name, part in parts.items():
        if hasattr(part, "state_variables"):
            part = part.state_variables()
        if isinstance(part, Mapping):
            state.update({f"{name}/{key}": value for key, value in part.items()})
        elif part is not None:
            state[name] = part
    return state


def numbered(variables: Iterable[tf.Variable]) -> State:
    """Names variables by position, since Keras's own names depend on what was built before."""
    return {str(index): variable for index, variable in enumerate(variables)}


def own_state(owner: object, known: Iterable[Any] = ()) -> State:
    """The variables and arrays that `owner` holds, named by the attributes that lead to them.

    The `known` variables are left out.
    """
    state: State = {}
    seen = {id(variable) for variable in known}
    for attribute in sorted(_attributes(owner)):
        find = functools.partial(getattr, owner, attribute)
        state.update(_search(f"{OWN}/{attribute}", find, seen))
    return state


def is_own(name: str) -> bool:
    """Whether `own_state` gave this name."""
    return OWN in name.split("/")


def size_in_bytes(variables: Iterable[Any]) -> int:
    """The memory that variables or tensors of known shape take."""
    return sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables)


def _attributes(owner: object) -> dict[str, Any]:
    """Without TensorFlow's own bookkeeping."""
    return {k: x for k, x in vars(owner).items() if not k.startswith(("_self_", "_tf_"))}


def _search(name: str, find: Callable[[], Any], seen: set[int]) -> Iterator[tuple[str, Any]]:
    value = find()
    if id(value) in seen:
        return
    parts: Mapping[Any, Any] | None = None
    if isinstance(value, tf.Variable):
        yield name, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, ArrayState(find)
    elif isinstance(value, tf_keras.layers.Layer | tf_keras.optimizers.Optimizer):
        parts = dict(enumerate(value.variables))
    elif any(cls.__module__.startswith("keras.") for cls in type(value).__mro__):
        raise ConfigError(
            f"{name.removeprefix(f'{OWN}/')} comes from Keras 3, so its weights would not be "
            "saved. Make it with `import tf_keras`."
        )
    elif isinstance(value, tf.Module):
        parts = dict(enumerate(tf.Module.variables.fget(value)))  # a policy has a method there
    elif isinstance(value, Mapping | list | tuple):
        seen.add(id(value))
        for key in value if isinstance(value, Mapping) else range(len(value)):
            yield from _search(f"{name}/{key}", functools.partial(_item, find, key), seen)
    else:
        return
    for key, variable in (parts or {}).items():
        if id(variable) not in seen:
            seen.add(id(variable))
            yield f"{name}/{key}", variable
    seen.add(id(value))


def _item(find: Callable[[], Any], key: Any) -> Any:
    return find()[key]
