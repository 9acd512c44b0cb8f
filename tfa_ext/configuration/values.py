"""The values of settings: as gin holds them, and as text."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from gin import config as gin_config

from tfa_ext.configuration import gin_internals, names, statements
from tfa_ext.errors import ConfigError

OBJECT = "<Python object>"
PLACEHOLDER = "PYTHON_OBJECT"  # the macro that a saved configuration has in its place
Reference: TypeAlias = gin_config.ConfigurableReference


class Verbatim:
    """Gin deep-copies what it injects. This hands over the object itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.description = ""

    def __deepcopy__(self, memo: Any) -> Any:
        return self.value

    def __repr__(self) -> str:
        return f"%{PLACEHOLDER}"


def from_python(value: Any) -> Any:
    """What gin can write in a file stays a plain value. Anything else is passed as it is."""
    if isinstance(value, Verbatim):
        return value
    plain = statements.map_leaves(lambda x: x.item() if isinstance(x, np.generic) else x, value)
    is_literal = not callable(plain) and gin_internals.is_literal(plain)
    return plain if is_literal else Verbatim(value)


def from_statement(value: Any, *, skip_unknown: bool) -> Any:
    """Looks up each `@name` and `%name`, and calls none."""
    delegate = gin_config.ParserDelegate(skip_unknown)

    def look_up(leaf: Any) -> Any:
        try:
            if isinstance(leaf, statements.Reference):
                return delegate.configurable_reference(leaf.name, leaf.is_called)
            return delegate.macro(leaf.name) if isinstance(leaf, statements.Macro) else leaf
        except KeyError as error:
            raise ConfigError(f"{leaf} is ambiguous. {error.args[0]}") from error
        except (ValueError, NameError, AttributeError) as error:
            raise ConfigError(f"{leaf} is not defined. Import or define it first.") from error

    return statements.map_leaves(look_up, value)


def references(value: Any) -> Iterator[Reference]:
    """Every `@name` and `%name` in a value."""
    return (x for x in statements.parts(value) if _is_reference(x))


def check_defined(value: Any, within: tuple[str, ...] = ()) -> None:
    """Refuses an unknown `@name` or `%name`. `within` are the macros that led here."""
    for name in gin_internals.unknown_references(value):
        raise ConfigError(f"@{name} is not defined. Import or define it first.")
    for name, selector in (reference.config_key for reference in references(value)):
        if selector != names.MACRO:
            continue
        macro = gin_internals.BOUND.get((name, selector), {})
        if name == PLACEHOLDER:
            raise ConfigError(
                "The run was given a Python object here. Pass it again, in gin_param."
            )
        if "value" not in macro:
            raise ConfigError(f"%{name} is not defined. Add `{name} = ...`.")
        if name in within:
            raise ConfigError(f"%{name} is defined by itself. Give it a value.")
        check_defined(macro["value"], (*within, name))


def without_macros(value: Any) -> Any:
    def expand(leaf: Any) -> Any:
        is_macro = _is_reference(leaf) and leaf.config_key[1] == names.MACRO
        return without_macros(gin_internals.BOUND[leaf.config_key]["value"]) if is_macro else leaf

    return statements.map_leaves(expand, value)


def text(value: Any) -> str:
    """The same in every process."""
    value = without_macros(value)
    return OBJECT if isinstance(value, Verbatim) else repr(value)


def _is_reference(value: Any) -> bool:
    return isinstance(value, gin_config.ConfigurableReference)
