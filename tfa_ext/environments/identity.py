"""Describes a task in a few texts, by which two runs are known to have the same one or not."""

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.envs import registration

from tfa_ext.configuration import digests, gin_internals
from tfa_ext.environments import definition as definition_lib

_DIGITS = 8  # enough to tell tasks apart, and too few to single out a text by trying many
_LONGEST_SHOWN = 8  # numbers in a list


def describe(definition: definition_lib.Definition) -> dict[str, str]:
    """Call it before any copy is made, since making one may change the objects that it reads."""
    origin = definition.origin
    task = {"env_name": definition.name}
    if isinstance(origin, registration.EnvSpec):
        kwargs = {**origin.kwargs, **definition.kwargs}
        limit = definition.max_episode_steps or origin.max_episode_steps
        with definition.blaming(None):
            code = digests.users_entry_point(origin)
        wrappers = [(each.name, each.kwargs) for each in origin.additional_wrappers]
    else:
        kwargs, limit, code, wrappers = definition.kwargs, definition.max_episode_steps, origin, []
    if definition.atari is not None:
        rules = dataclasses.asdict(definition.atari)
        kwargs, limit = rules.pop("other_kwargs"), None
        task |= {f"atari.{name}": str(value) for name, value in rules.items()}
    task |= {f"env_kwargs.{key}": _text(value) for key, value in kwargs.items()}
    task.pop("env_kwargs.render_mode", None)
    task |= {f"reset_options.{key}": _text(x) for key, x in definition.reset_options.items()}
    if limit is not None:
        task["max_episode_steps"] = str(limit)
    if definition.action_repeat > 1:
        task["action_repeat"] = str(definition.action_repeat)
    if wrappers or definition.wrappers:
        task["wrappers"] = _text([*wrappers, *definition.wrappers])
    if code is not None:
        task["code"] = _text(code)
    return task


@contextlib.contextmanager
def noting_bindings(task: dict[str, str]) -> Iterator[None]:
    """Adds to `task` the gin bindings that the user's own code reads in the block."""
    used, earlier = gin_internals.USED, gin_internals.copy(gin_internals.USED)
    used.clear()
    try:
        yield
        task.update(_changed_among(used))
    finally:
        for key, values in earlier.items():
            used[key] = values | used.get(key, {})


def _changed_among(used: Mapping[tuple[str, str], Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    for (scope, selector), values in used.items():
        configurable = gin_internals.REGISTRY[selector]
        if selector.startswith("tfa_ext."):
            continue
        for parameter, value in values.items():
            if not _is_default(configurable.wrapped, parameter, value):
                yield f"{scope}/{configurable.name}.{parameter}".lstrip("/"), _text(value)


def _is_default(function: Any, parameter: str, value: Any) -> bool:
    """A saved configuration binds the defaults too, and must give the same task."""
    found = inspect.signature(function).parameters.get(parameter)
    return found is not None and _text(found.default) == _text(value)


def _text(value: Any) -> str:
    """Numbers are shown. Anything else may hold a password, so only its digest is."""
    if _is_number(value):
        return str(value)
    is_short = isinstance(value, list | tuple) and len(value) <= _LONGEST_SHOWN
    if is_short and all(map(_is_number, value)):
        return f"({', '.join(map(str, value))})"
    return f"#{digests.digest(value)[:_DIGITS]}"


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, numbers.Real)
