"""The names of settings: gin's key for each, and what to suggest for one that does not exist."""

import difflib
import inspect

from gin import config as gin_config

from tfa_ext.configuration import gin_internals, successors
from tfa_ext.errors import ConfigError

Key = tuple[str, str, str]  # scope, complete selector, argument
MACRO = "gin.macro"  # the selector of every macro, whose name is the scope


def key_of(name: str) -> Key:
    """Of a setting or a macro."""
    if "." not in name:
        return (name, MACRO, "value")
    try:
        return gin_config.ParsedBindingKey.parse(name).scope_selector_arg
    except KeyError as error:  # gin lists the configurables that share the name
        raise ConfigError(f"{name} is ambiguous. {error.args[0]}") from error
    except (ValueError, NameError, AttributeError) as error:
        raise ConfigError(f"{name} is not a setting. {_suggestion(name)}") from error


def name_of(key: Key) -> str:
    scope, selector, argument = key
    if selector == MACRO:
        return scope
    return f"{scope}/{gin_internals.REGISTRY[selector].name}.{argument}".lstrip("/")


def has_owner(name: str) -> bool:
    """Whether gin knows the configurable that `name` is a setting of. It knows every macro's."""
    return "." not in name or bool(gin_internals.REGISTRY.matching_selectors(_selector(name)))


def as_when_saved(name: str) -> str:
    """A saved name was unique then. If another library has taken it too since, it was ours."""
    matches = gin_internals.REGISTRY.matching_selectors(_selector(name)) if "." in name else []
    ours = [each for each in matches if is_ours(each)]
    if len(matches) < 2 or len(ours) != 1:
        return name
    return f"{name.rpartition('/')[0]}/{ours[0]}.{name.rpartition('.')[2]}".lstrip("/")


def is_ours(selector: str) -> bool:
    return selector.startswith("tfa_ext.")


def _selector(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def _suggestion(name: str) -> str:
    written = name.rpartition("/")[2]
    owner, _, argument = written.rpartition(".")
    if fix := successors.advice(owner, argument):
        return fix
    known = [
        f"{configurable.name}.{argument}"
        for _, configurable in gin_internals.REGISTRY.items()
        if is_ours(configurable.selector) or written.startswith(configurable.name)
        for argument in inspect.signature(configurable.wrapped).parameters
        if argument not in (configurable.denylist or ())
    ]
    elsewhere = [each for each in known if each.endswith(f".{argument}")]
    near = difflib.get_close_matches(written, known, 1, 0.8)
    if owner and any(each.startswith(f"{owner}.") for each in known):
        near = elsewhere or near
    near = near or elsewhere or difflib.get_close_matches(written, known, 2)
    return f"Did you mean {' or '.join(near)}?" if near else "docs/configuration.md lists them."
