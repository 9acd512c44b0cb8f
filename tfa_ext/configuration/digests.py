"""A digest of any Python value, the same in every process that builds it in the same way.

Installed code counts by its name. The user's own counts by its source, without comments and
docstrings, and by the values of the globals and closure variables that it names.
"""

import ast
import copyreg
import dataclasses
import functools
import hashlib
import importlib.util
import linecache
import os
import pkgutil
import random
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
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
# A name that is used so is a log or a counter.
_WRITTEN = r"\b{0}\.(append|extend|add|put|write)\(|\b(global|nonlocal) .*\b{0}\b"


def digest(value: Any) -> str:
    """Returns 64 hexadecimal digits, after an "s" if any source of the user's went into them."""
    walk = _Walk()
    digits = walk.digest(value, 0)
    return "s" * walk.has_source + digits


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
        self.has_source = False

    def digest(self, value: Any, depth: int) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _CHANCE):
            value = None
        if type(value) in _ATOMS and not _is_users_id(value):
            return _hash(repr(value).encode())
        if id(value) not in self._known:
            self.has_source |= _is_users(value)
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
    if not _is_users(cls):
        return [cls.__module__.partition(".")[0], cls.__qualname__]
    # Most special methods of a dataclass are generated, and differ between versions of Python.
    methods = [name for name, value in vars(cls).items() if isinstance(value, types.FunctionType)]
    kept = ("__call__", "__post_init__") if dataclasses.is_dataclass(cls) else methods
    own = {k: x for k, x in vars(cls).items() if k in kept or not k.startswith(("__", "_abc_"))}
    return [cls.__name__, cls.__bases__, own]


def _is_users(value: Any) -> bool:
    if isinstance(value, type):
        return not is_installed(value.__module__)
    return type(value) is types.FunctionType and not _is_installed_file(value.__code__.co_filename)


def _function_parts(function: types.FunctionType) -> list[Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    if not _is_users(function):
        if hasattr(function, "__wrapped__"):  # a library's decorator, such as gin's
            return [function.__wrapped__]
        return [str(function.__module__).partition(".")[0], function.__qualname__, closure]
    text, names = _source(function.__code__), _names(function.__code__)
    scope = {name: x for name, x in function.__globals__.items() if name in names} | closure
    read = {
        name: _as_read(value, names)
        for name, value in scope.items()
        if not re.search(_WRITTEN.format(name), text)
    }
    ids = [each for each in re.findall(r"'([^'\s]+)'", text) if _is_users_id(each)]
    return [text, ids, function.__defaults__, function.__kwdefaults__, read]


def _source(code: types.CodeType) -> str:
    """Python keeps none for `exec` or its own input. There the names and constants stand in."""
    found = _functions("".join(linecache.getlines(code.co_filename)))
    texts = [text for *place, text in found if place == [code.co_name, code.co_firstlineno]]
    constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return "\n".join(texts) or repr((sorted(_names(code)), constants))


@functools.lru_cache(8)
def _functions(text: str) -> list[tuple[str, int, str]]:
    """The name, the first line and the text of each one in a file."""
    found = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
            line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found.append((node.name, line, ast.unparse(node)))
        elif isinstance(node, ast.Lambda):
            found.append(("<lambda>", node.lineno, ast.unparse(node)))
    return found


def _names(code: types.CodeType) -> set[str]:
    """The globals and attributes that it names."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_names, inner))


def _as_read(value: Any, names: set[str]) -> Any:
    """Of `args`, a function that names `args.size` reads the size alone."""
    is_library = isinstance(value, types.ModuleType) and is_installed(value.__name__)
    if is_library or callable(value):
        return value
    return {name: x for name, x in getattr(value, "__dict__", {}).items() if name in names} or value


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
