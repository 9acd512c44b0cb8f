"""The names of settings: gin's key for each, and what to suggest for one that does not exist."""

import difflib
import inspect
from collections.abc import Iterable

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
    owner = gin_internals.REGISTRY[selector].name
    is_taken = selector in gin_internals.SHADOWED
    return f"{scope}/{selector if is_taken else owner}.{argument}".lstrip("/")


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
    matches = gin_internals.REGISTRY.matching_selectors(owner)
    meant = [each for each in matches if is_ours(each)] or matches
    if any(argument in _parameters(each) for each in meant):
        return f"Gin may not set {argument}. A run gives it, or your own call of {owner} does."
    every = [selector for selector, _ in gin_internals.REGISTRY.items() if is_ours(selector)]
    of_keras = [each for each in matches if each.startswith("tf.")]  # its Adam, beside ours
    own, known = _settings_of(meant), _settings_of({*every, *of_keras})
    elsewhere = sorted(each for each in known if each.endswith(f".{argument}"))
    if own:
        similar = difflib.get_close_matches(argument, [x.rpartition(".")[2] for x in own], 1)
        near = elsewhere or [f"{owner}.{each}" for each in similar]
        cause = ""
    else:
        near = difflib.get_close_matches(written, known, 1, 0.8) or elsewhere
        cause = f"Gin knows no {owner}. If a module defines it, import that first. "
    fix = f"Did you mean {' or '.join(near)}?" if near else "docs/configuration.md lists ours."
    return cause + fix


def _parameters(selector: str) -> list[str]:
    parameters = inspect.signature(gin_internals.REGISTRY[selector].wrapped).parameters.values()
    return [x.name for x in parameters if x.kind != x.VAR_KEYWORD and x.name != "self"]


def _settings_of(selectors: Iterable[str]) -> list[str]:
    """Only what gin would accept."""
    return [
        name_of(("", each.selector, argument))
        for each in map(gin_internals.REGISTRY.__getitem__, selectors)
        for argument in each.allowlist or _parameters(each.selector)
        if argument not in (each.denylist or ())
    ]
