"""Stable names for the variables that a checkpoint stores."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

OWN = "own"
"""The part of a name under which the state that a user's subclass adds is stored."""

REPLANNED = "replanned/"
"""Marks K-FAC's factors where older checkpoints hold other blocks, so that the two never mix."""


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


State = dict[str, tf.Variable | ArrayState]


def nest_state(**parts: Any) -> State:
    """Joins variables and the `state_variables()` of components. Skips parts that are None."""
    state = {}
    for name, part in parts.items():
        if hasattr(part, "state_variables"):
            part = part.state_variables()
        if isinstance(part, dict):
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
    for attribute in sorted(vars(owner)):
        if not attribute.startswith(("_self_", "_tf_")):  # TensorFlow's own bookkeeping
            find = functools.partial(getattr, owner, attribute)
            state.update(_search(f"{OWN}/{attribute}", find, seen))
    return state


def is_own(name: str) -> bool:
    """Whether `own_state` gave this name."""
    return OWN in name.split("/")


def size_in_bytes(variables: Iterable[Any]) -> int:
    """The memory that variables or tensors of known shape take."""
    return sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables)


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
