"""Carries an environment's definition to a worker, with the gin bindings and ids that it may use.

Bindings and ids travel as sealed parcels that a worker opens only if it uses them. That is what
keeps TensorFlow out of workers: a binding that refers to an agent is never opened.
"""

import contextlib
import copy
import dataclasses
import io
import pickle
import pkgutil
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gin
import gymnasium
from gin import config as gin_config

from tfa_ext import errors
from tfa_ext.configuration import gin_internals
from tfa_ext.environments import definition as definition_lib
from tfa_ext.environments import ids

_Key = tuple[str, str]  # gin's (scope, selector)
UsedBindings = list[tuple[_Key, _Key, str]]  # where it was used, where it was bound, the parameter


class _Parcel:
    """A pickled value. One that cannot be pickled is an error only if it is opened."""

    def __init__(self, label: str, value: Any) -> None:
        self._data, self._problem = b"", ""
        try:
            with io.BytesIO() as file:
                _Pickler(file).dump(value)
                self._data = file.getvalue()
        except Exception as error:
            self._problem = (
                f"{label} cannot be sent to a worker: {error}. Define it in an importable module, "
                "or use neither load_environment.num_workers nor an AsyncVectorEnv."
            )

    def check(self) -> None:
        if self._problem:
            raise errors.ConfigError(self._problem, "load_environment.num_workers")

    def open(self) -> Any:
        self.check()
        return pickle.loads(self._data)


class _Binding(_Parcel):
    """Stands for a bound value. Gin deep-copies a binding just before it passes it on."""

    def __init__(self, key: _Key, parameter: str, value: Any) -> None:
        super().__init__(f"The gin binding {key[1]}.{parameter}", value)
        self.key = key

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.open(), memo)


class _EntryPoint(_Parcel):
    """Stands for a registered id's entry point and keyword arguments."""

    def __call__(self, **overrides: Any) -> Any:
        entry_point, kwargs = self.open()
        create = entry_point if callable(entry_point) else pkgutil.resolve_name(entry_point)
        return create(**{**kwargs, **overrides})


class Shipment:
    """A snapshot, taken in the trainer, of all that a worker needs to follow a definition."""

    def __init__(self, definition: definition_lib.Definition) -> None:
        self._definition = _Parcel(f"The environment {definition.name}", definition)
        self._definition.check()
        self._scope = gin.current_scope()
        self._bindings = {
            key: {name: _Binding(key, name, value) for name, value in values.items()}
            for key, values in gin_internals.BOUND.items()
            if not gin_internals.REGISTRY[key[1]].wrapped.__module__.startswith("tfa_ext.")
        }
        self._specs = [
            dataclasses.replace(
                spec,
                entry_point=_EntryPoint(spec.id, (ids.portable_entry_point(spec), spec.kwargs)),
                vector_entry_point=None,
                kwargs={},
            )
            for spec in gymnasium.registry.values()
        ]

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[definition_lib.Definition]:
        """In a worker: installs the bindings and ids, and gives the definition in its gin scope."""
        gin_internals.BOUND.update(self._bindings)
        for spec in self._specs:
            gymnasium.registry.setdefault(spec.id, spec)
        # A module that the environment imports will register its ids a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        with gin.config_scope(self._scope):
            yield self._definition.open()


def used_bindings() -> UsedBindings:
    """In a worker: lists the trainer's bindings that have been used here."""
    return [
        (key, value.key, parameter)
        for key, values in gin_internals.USED.items()
        for parameter, value in values.items()
        if isinstance(value, _Binding)
    ]


def record_use(used: UsedBindings) -> None:
    """In the trainer: adds a worker's bindings to the operative config, so that it is complete."""
    for used_at, bound_at, parameter in used:
        bound = gin_internals.BOUND.get(bound_at, {})
        if parameter in bound:
            gin_internals.USED.setdefault(used_at, {})[parameter] = bound[parameter]


class _Pickler(cloudpickle.Pickler):
    """Also pickles gin's wrappers, as made for a configurable in a script or a notebook."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, gin_config.ConfigurableReference):
            if obj.evaluate and obj.configurable.selector == "gin.constant":
                return _identity, (copy.deepcopy(obj),)
        elif _is_gin_closure(obj):
            # cloudpickle would give it a private copy of gin's tables, and fail on their lock.
            cells = [cell.cell_contents for cell in obj.__closure__]
            names = {key: getattr(obj, key) for key in ("__module__", "__name__", "__qualname__")}
            state = (cells, {**vars(obj), **names})
            return _make_gin_closure, (obj.__code__,), state, None, None, _fill_gin_closure
        return super().reducer_override(obj)


def _is_gin_closure(obj: Any) -> bool:
    """Whether `obj` is a wrapper that gin made, and that a worker could not import by name."""
    if not isinstance(obj, types.FunctionType) or obj.__globals__ is not vars(gin_config):
        return False
    found = None if obj.__module__ == "__main__" else sys.modules.get(obj.__module__)
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not obj and obj.__closure__ is not None


def _make_gin_closure(code: types.CodeType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(gin_config), closure=cells)


def _fill_gin_closure(function: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    for cell, value in zip(function.__closure__, state[0], strict=True):
        cell.cell_contents = value
    for name, value in state[1].items():
        setattr(function, name, value)


def _identity(value: Any) -> Any:
    return value
