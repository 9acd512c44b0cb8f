"""A digest of any Python value, the same in every process that builds it in the same way.

Installed code counts by its name. The user's own counts by its instructions and by the globals and
closure variables that it reads, so a comment, a docstring or an unrelated function changes nothing.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.util
import inspect
import itertools
import os
import pkgutil
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import gymnasium
import numpy as np
from gin import config as gin_config

_DEEPEST = 60  # objects inside objects; below that only the type counts
_OURS = Path(__file__).parents[1]
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
# What these hold differs from one process to the next, and is no part of a task.
_CHANCE = (np.random.Generator, np.random.RandomState, random.Random, type(os.environ))
_WRITES = frozenset({"append", "extend", "add", "put", "write"})


def digest(value: Any) -> str:
    """Returns 64 hexadecimal digits."""
    return _Walk().digest(value, 0)


def is_installed(module: str) -> bool:
    """Whether a module belongs to Python or to an installed package. It is not imported."""
    package = module.partition(".")[0]
    if package in ("__main__", "__mp_main__"):  # in a notebook, its file is the kernel's
        return False
    if package in sys.stdlib_module_names:
        return True
    if package in sys.modules:
        loaded = vars(sys.modules[package])
        places = [loaded.get("__file__") or "", *loaded.get("__path__", ())]
    else:
        spec = importlib.util.find_spec(package) if package else None
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(map(_is_installed_file, places))


def users_entry_point(spec: gymnasium.envs.registration.EnvSpec) -> Any:
    """The class or function behind an id, or None if the id names installed code."""
    if not isinstance(spec.entry_point, str):
        return spec.entry_point
    if is_installed(spec.entry_point.partition(":")[0]):
        return None
    return pkgutil.resolve_name(spec.entry_point)


def _is_installed_file(name: str) -> bool:
    path = Path(name)
    return (
        name.startswith("<frozen ")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or path.is_relative_to(_OURS)
    )


class _Walk:
    """Digests each object once, from the digests of its parts."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # holding the object keeps its id unique

    def digest(self, value: Any, depth: int) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _CHANCE):
            value = None
        if type(value) in _ATOMS and not _is_users_id(value):
            return _hash(repr(value).encode())
        if id(value) not in self._known:
            # What a cycle, or too deep a nest, finds in the object's place.
            self._known[id(value)] = (value, _hash(type(value).__name__.encode()))
            if depth < _DEEPEST:
                parts = [self.digest(part, depth + 1) for part in _parts(value)]
                is_unordered = isinstance(value, set | frozenset) or type(value) is dict
                text = "".join(sorted(parts) if is_unordered else parts)
                self._known[id(value)] = (value, _hash(text.encode()))
        return self._known[id(value)][1]


def _hash(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_users_id(value: Any) -> bool:
    """Such as the one in `lambda: gymnasium.make("Mine-v0")`, whose code then counts too."""
    spec = gymnasium.registry.get(value) if isinstance(value, str) else None
    if spec is None:
        return False
    module = getattr(spec.entry_point, "__module__", None) or str(spec.entry_point)
    return not is_installed(module.partition(":")[0])


def _parts(value: Any) -> list[Any]:
    if type(value) is str:
        spec = gymnasium.registry[value]
        return [value.encode(), users_entry_point(spec), spec.kwargs, spec.max_episode_steps]
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    if type(value) in (dict, types.MappingProxyType):
        return ["dict", *value.items()]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.dtype.str, value.shape, _hash(np.ravel(value).view(np.uint8).data)]
    if isinstance(value, PurePath | gymnasium.Space | gin_config.ConfigurableReference):
        return [str(value)]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, types.CodeType):
        return [
            (
                step.opname,
                value.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval,
            )
            for step in dis.get_instructions(value)
        ]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if "__wrapped__" in dir(value):  # such as a static method, or a cached function
        return [value.__wrapped__]
    return _object_parts(value)


def _class_parts(cls: type) -> list[Any]:
    if is_installed(cls.__module__):
        return [cls.__module__.partition(".")[0], cls.__qualname__]
    own = {
        name: value
        for name, value in vars(cls).items()
        if name != "_abc_impl" and (inspect.isfunction(value) or not name.startswith("__"))
    }
    return [cls.__name__, cls.__bases__, own]


def _function_parts(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    cells = dict(_filled_cells(function))
    if not _is_installed_file(code.co_filename):
        read = dict(_reads(code, {**function.__globals__, **cells}))
        return [code, function.__defaults__, function.__kwdefaults__, read]
    if hasattr(function, "__wrapped__"):  # a library's decorator, such as gin's
        return [function.__wrapped__]
    return [str(function.__module__).partition(".")[0], function.__qualname__, cells]


def _filled_cells(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents


def _reads(code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What `code` reads from outside itself. Of `args.size`, that is the size alone."""
    steps = list(dis.get_instructions(code))
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for position, step in enumerate(steps):
        if isinstance(step.argval, types.CodeType):
            yield from _reads(step.argval, scope)
        if step.opname not in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
            continue
        if step.argval in scope and step.argval not in assigned:
            attributes = itertools.takewhile(_is_attribute, steps[position + 1 :])
            names = [each.argval for each in attributes]
            if _WRITES.isdisjoint(names):
                yield ".".join([step.argval, *names]), _follow(scope[step.argval], names)


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _follow(value: Any, names: list[str]) -> Any:
    """Goes down the attributes that are plainly stored, and stops at an installed module."""
    for name in names:
        if isinstance(value, types.ModuleType) and is_installed(value.__name__):
            break
        if isinstance(value, type) or name not in getattr(value, "__dict__", {}):
            break
        value = vars(value)[name]
    return value


def _object_parts(value: Any) -> list[Any]:
    """What pickle would store of it."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(2)
    except Exception:  # A lock, a socket or a native handle may refuse in any way.
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
