"""A run's saved configuration, `operative_config.gin`: how it is written, and what it tells."""

import functools
import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tfa_ext.configuration import gin_internals, gin_tf, names, statements, values
from tfa_ext.configuration.statements import Assignment, Macro, Statement
from tfa_ext.run_folder import migrations

PLACEHOLDER = values.PLACEHOLDER
_PRESETS, _OBJECT, _SECTION = "# Presets:", "# Object:", "# Parameters for "
_CHOSEN = "# Chosen:"
_OURS = "tfa_ext."
_LABEL = "the saved configuration"


def write(
    presets_read: Iterable[str], given_objects: Mapping[str, str], given: Iterable[str] | None
) -> str:
    """A gin file that repeats the run. It refuses to, until any Python objects are given again.

    Args:
        presets_read: The names of the presets that the run has read.
        given_objects: What `describe` says of each object, by the name of its setting.
        given: The settings that were not left to the defaults, if that is known.
    """
    lines = [" ".join([_PRESETS, *sorted(presets_read)])]
    lines += [] if given is None else [" ".join([_CHOSEN, *sorted(given)])]
    for name, description in given_objects.items():
        lines += [f"{_OBJECT} {name} is {description}", f"{name} = %{PLACEHOLDER}"]
    text = gin_internals.operative_text(_others_modules())
    return migrations.FORMAT_LINE + "\n".join([*lines, "", text])


def describe(value: Any) -> str:
    """The full name of an object's class or function, and a digest of all that it holds."""
    from tfa_ext.configuration import digests  # It loads Gymnasium, which a report does not need.

    named = value.func if isinstance(value, functools.partial) else value
    owner = named if inspect.isclass(named) or inspect.isroutine(named) else type(named)
    return f"{getattr(owner, '__module__', '')}.{owner.__qualname__} {digests.digest(value)[:8]}"


def is_saved(text: str) -> bool:
    return "train_eval" in _sections(text)


def read(text: str, label: str = _LABEL) -> list[Statement]:
    """Its statements, as this release would have written them."""
    parsed = [_with_short_name(each) for each in statements.parse(text, label)]
    stored = {each.name: repr(each.value) for each in parsed if isinstance(each, Assignment)}
    upgraded = migrations.upgrade_settings(stored, migrations.config_format(text))
    same = {name for name in stored if upgraded.get(name) == stored[name]}
    kept = [each for each in parsed if not isinstance(each, Assignment) or each.name in same]
    changed = "".join(f"{name} = {upgraded[name]}\n" for name in upgraded if name not in same)
    return kept + statements.parse(changed, label, is_file=False)


def settings(text: str, label: str = _LABEL) -> dict[str, str]:
    """The text of each binding's value, by name."""
    return {name: repr(value) for name, value in _values(text, label).items()}


def value_of(name: str, text: str) -> Any:
    """A setting's value, or that of the macro which it names. None if it is not there."""
    return values_of([name], text).get(name)


def values_of(wanted: Iterable[str], text: str) -> dict[str, Any]:
    """As `value_of`, for those of several settings that are there."""
    found = _values(text, _LABEL)
    return {name: _resolved(found[name], dict(found)) for name in wanted if name in found}


def _resolved(value: Any, macros: dict[str, Any]) -> Any:
    while isinstance(value, Macro) and value.name in macros:
        value = macros.pop(value.name)
    return value


def objects(text: str) -> dict[str, str]:
    """What tells apart the Python objects that runs were given, by the name of the setting."""
    pairs = (line.partition(" is ") for line in _comments(text, _OBJECT))
    return {name: description for name, _, description in pairs}


def presets(text: str) -> set[str] | None:
    """The presets that the run has read, if it says."""
    return _listed(text, _PRESETS)


def chosen(text: str) -> set[str] | None:
    """The settings that were not left to the defaults, if it says."""
    return _listed(text, _CHOSEN)


def added_names(text: str) -> set[str]:
    """The settings that someone has added by hand, of configurables that the run never used."""
    parsed = map(_with_short_name, statements.parse(text, _LABEL))
    written = {each.name for each in parsed if isinstance(each, Assignment)}
    known = {"", *_sections(text)}  # a macro has no owner
    return {name for name in written if name.rpartition(".")[0] not in known}


def _listed(text: str, prefix: str) -> set[str] | None:
    lines = _comments(text, prefix)
    return set(lines[0].split()) if lines else None


def _sections(text: str) -> set[str]:
    """The configurables that the run used, each of which has a heading."""
    return {line.removesuffix(":").removeprefix(_OURS) for line in _comments(text, _SECTION)}


def _with_short_name(statement: Statement) -> Statement:
    """Gin writes our package's name only where the process knew another of the same name."""
    if isinstance(statement, Assignment) and statement.name.count(".") == 2:
        return statement._replace(name=statement.name.removeprefix(_OURS))
    return statement


def _values(text: str, label: str) -> dict[str, Any]:
    return {each.name: each.value for each in read(text, label) if isinstance(each, Assignment)}


def _comments(text: str, start: str) -> list[str]:
    return [line.removeprefix(start).strip() for line in text.split("\n") if line.startswith(start)]


def _others_modules() -> set[str]:
    """The importable modules, beside ours, whose configurables the run has used or referred to."""
    used = [key[1] for key, arguments in gin_internals.USED.items() if arguments]
    referred = values.references([*gin_internals.USED.values()])
    selectors = {*used, *(each.configurable.selector for each in referred)}
    theirs = [gin_internals.REGISTRY[each].wrapped for each in selectors if not names.is_ours(each)]
    modules = {getattr(each, "__module__", "") for each in theirs}
    known = {name for name in modules if getattr(sys.modules.get(name), "__spec__", None)}
    of_gin = {gin_tf.CONFIGURABLES for each in selectors if each.startswith("tf.")}
    return of_gin | {name for name in known if name.split(".")[0] not in ("__main__", "gin")}
