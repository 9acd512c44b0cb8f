"""Holds what a run folder's saved configuration has bound to the rules of `received`."""

from pathlib import Path
from typing import Any

from tfa_ext.configuration import names, received, statements, values
from tfa_ext.configuration.bindings import Bindings, blaming
from tfa_ext.configuration.precedence import Binding
from tfa_ext.errors import ConfigError

_OF_GIN = ("gin.constant", "gin.macro", "gin.singleton")


def check(bindings: Bindings) -> None:
    """Call it before gin hands any of them over, since it calls each `@name()` as it does."""
    for binding in bindings.table.in_force.values():
        if binding.source.is_received and binding.source.file is not None:
            with blaming(binding.origin):
                _check(binding, binding.source.file.parent, bindings.named_packages)


def _check(binding: Binding, folder: Path, named: set[str]) -> None:
    _, selector, argument = binding.key
    for reference in values.references(binding.value):
        target = reference.configurable
        if not (names.is_ours(target.selector) or target.selector in _OF_GIN):
            received.check_callable(f"@{reference.selector}", target.wrapped, named)
    if selector == names.MACRO:
        return  # its text is checked where it is used
    value = values.without_macros(binding.value)
    if argument not in ("env_kwargs", "eval_env_kwargs") and any(
        map(_is_keras_recipe, statements.parts(value))
    ):
        raise ConfigError(
            "A run folder may not name a class for Keras to import. Delete that line."
        )
    if not names.is_ours(selector):
        return
    if argument in ("env_name", "eval_env_name") and isinstance(value, str) and ":" in value:
        received.check_import(value.rpartition(":")[0], folder)
    if argument == "wrappers" and isinstance(value, list | tuple):
        for entry in value:
            name = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(name, str):
                received.check_wrapper(name, folder, named)


def _is_keras_recipe(value: Any) -> bool:
    return isinstance(value, dict) and "class_name" in value
