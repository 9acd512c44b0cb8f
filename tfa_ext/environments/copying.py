"""Copies the state of one environment into another of its kind, whose objects stay in place."""

import copy
import functools
import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from tfa_ext.environments import habits

_NOT_STATE = ("spec", "_cached_spec", "_ezpickle_args", "_ezpickle_kwargs", "mujoco_renderer")
_CODE = (type, types.FunctionType, types.ModuleType)
_OF_A_MODEL = ("actuator_", "body_", "dof_", "eq_", "geom_", "jnt_", "site_", "tendon_")
_DATA_BYTES = 2**19  # of MuJoCo's data, beyond its buffer


class State(NamedTuple):
    pickled: bytes
    held: list[Any]  # the code that it refers to, and copies of MuJoCo's data

    @property
    def nbytes(self) -> int:
        data = [x.nbuffer + _DATA_BYTES for x in self.held if _is_mujocos(x, "MjData")]
        return len(self.pickled) + sum(data) + 8 * len(self.held)


class Copier:
    """Pickles the attributes of an environment's parts, or what a part's `get_state` gives.

    The parts are its wrappers, itself, any environment that it holds, and MuJoCo's models. Pickling
    a whole one would not do: Gymnasium's `EzPickle` drops the state, and a model is megabytes.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env

    @functools.cached_property
    def _parts(self) -> list[Any]:
        parts = list({id(part): part for part in _parts(self._env)}.values())
        _pickled(parts)  # which adds the models that it meets
        return parts

    def save(self) -> State:
        return _pickled(self._parts)

    def load(self, state: State) -> None:
        for part, own in zip(self._parts, _Unpickler(state, self._parts).load(), strict=True):
            if has_methods(part):
                part.set_state(own)
            elif _is_mujocos(part, "MjModel"):
                for array, values in zip(_parameters(part), own, strict=True):
                    array[...] = values
            else:
                for name in _state_of(part).keys() - own.keys():
                    delattr(part, name)
                vars(part).update(own)


def has_methods(part: Any) -> bool:
    """Every `PyEnvironment` inherits a pair that only raises."""
    found = [getattr(type(part), name, None) for name in ("get_state", "set_state")]
    return all(x and not x.__module__.startswith("tf_agents.") for x in found)


class _Pickler(pickle.Pickler):
    """Refers to a part by its place, which is the same in every copy."""

    def __init__(self, file: io.BytesIO, parts: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._parts, self.held = parts, list[Any]()
        self._places = {id(part): place for place, part in enumerate(parts)}

    def reducer_override(self, value: Any) -> Any:
        if _is_mujocos(value, "MjModel") and id(value) not in self._places:
            self._places[id(value)] = len(self._parts)
            self._parts.append(value)
        if id(value) in self._places:
            return _named, (True, self._places[id(value)])
        if (isinstance(value, _CODE) and value is not _named) or _is_mujocos(value, "MjData"):
            self.held.append(value if isinstance(value, _CODE) else copy.copy(value))
            return _named, (False, len(self.held) - 1)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, state: State, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(state.pickled))
        # A bound method would be a cycle through the memo, which Python 3.11 never collects.
        self._look_up = functools.partial(_look_up, parts, state.held)

    def find_class(self, module: str, name: str) -> Any:
        is_ours = (module, name) == (__name__, _named.__name__)
        return self._look_up if is_ours else super().find_class(module, name)


def _look_up(parts: list[Any], held: list[Any], is_part: bool, place: int) -> Any:
    found = (parts if is_part else held)[place]
    return copy.copy(found) if _is_mujocos(found, "MjData") else found


def _pickled(parts: list[Any]) -> State:
    pickler = _Pickler(file := io.BytesIO(), parts)
    pickler.dump(list(map(_state_of, parts)))
    return State(file.getvalue(), pickler.held)


def _named(is_part: bool, place: int) -> None:
    """Stands in a pickle for the unpickler's look-up."""


def _parts(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gymnasium.Env) and not has_methods(env):
        for inner in vars(env).values():
            if isinstance(inner, gymnasium.Env) or inner is habits.core(env):
                yield from _parts(inner)


def _state_of(part: Any) -> Any:
    if has_methods(part):
        return part.get_state()
    if _is_mujocos(part, "MjModel"):
        return _parameters(part)
    return {name: value for name, value in vars(part).items() if name not in _NOT_STATE}


def _is_mujocos(value: Any, name: str) -> bool:
    return type(value) is getattr(sys.modules.get("mujoco"), name, None)


def _parameters(model: Any) -> list[np.ndarray]:
    """Those that a task may draw anew, such as a target's place or a mass."""
    kind: Any = type(model)
    arrays = [getattr(model, name) for name in _parameter_names(kind)]
    return [each for each in arrays if each.size and each.dtype == np.float64]


@functools.cache
def _parameter_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_OF_A_MODEL)]
