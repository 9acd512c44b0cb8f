"""A run's gin bindings: where each came from, and whether it was used."""

import contextlib
import difflib
import inspect
import os
import sys
import tokenize
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import gin
import numpy as np
from gin import config as gin_config
from gin import config_parser

from tfa_ext import console
from tfa_ext.configuration import files, gin_internals, saved, successors
from tfa_ext.errors import ConfigError

_Key = tuple[str, str, str]  # scope, complete selector, argument
_OBJECT = "<Python object>"
_PLACEHOLDER = "PYTHON_OBJECT"
_EARLIER = "bound in gin before the run"


class _Verbatim:
    """Gin deep-copies what it injects. This hands over the object itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: Any) -> Any:
        return self.value


class Bindings:
    """Adds to gin's configuration. Later bindings replace earlier ones.

    `aliases` maps a name to the one that it stands for.
    """

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = {_key(name): _key(target) for name, target in aliases.items()}
        self._through_alias: dict[_Key, tuple[Any, str, Path | None]] = {}
        self._origins: dict[_Key, str] = {}
        self._defaults: set[_Key] = set()
        self._reading_defaults = False
        self._files: dict[_Key, Path] = {}  # the file that made each binding, if one did
        self._unasked: set[_Key] = set()  # above the defaults, though the user did not set them
        self._saved_files: set[Path] = set()
        self._presets: set[str] = set()
        self.has_read_a_file = False
        for (scope, selector), values in list(gin_internals.BOUND.items()):
            for argument in list(values):
                self._set((scope, selector, argument), _bindable(values.pop(argument)), _EARLIER)

    def read_file(self, name: str | os.PathLike[str], chain: tuple[Path, ...] = ()) -> None:
        path = files.find(name, chain[-1] if chain else None)
        if path in chain:
            raise ConfigError(f"{files.label(path)} includes itself. Remove that include.")
        text, label = files.read_text(path), files.label(path)
        self.has_read_a_file |= not self._reading_defaults
        if files.is_preset(path):
            self._presets.add(label)
        elif saved.is_saved(text):
            self._saved_files.add(path)
            self._keep_switches(text, label)
        self._read(text, label, (*chain, path))

    def read_text(self, text: str, origin: str) -> None:
        self._read(text, origin, ())

    def read_defaults(self, preset: str) -> None:
        """Reads a preset as if it had come first."""
        with self._beneath():
            self.read_file(files.PRESETS / preset)

    def inherit(self, text: str, path: Path, not_inherited: Collection[str]) -> None:
        """Takes a resumed run's saved values for whatever is not bound.

        They also replace those of any preset that the run has read before, which a release may have
        changed since.
        """
        for key in [key for key in self._origins if self._is_from_earlier_preset(key, text)]:
            self._unbind(key)
        self._presets |= saved.presets(text) or set()
        self._saved_files.add(path)
        left_out = [key for key in map(_key, not_inherited) if key not in self._origins]
        with self._beneath():
            self._keep_switches(text, str(path))
            self._read(text, str(path), (path,), is_inherited=True)
        for key in left_out:
            self._unbind(key)

    def inherit_switches(self, text: str, origin: str) -> None:
        """Takes only what decides how another run's weights read an observation."""
        for name, value in saved.switches(text).items():
            key = _key(name)
            if key not in self._origins or files.is_preset(self._files.get(key, Path())):
                self._set(key, value == "True", origin)
                self._unasked.add(key)

    def contradicts(self, name: str, saved_text: str) -> bool:
        """Whether the user has set `name` to something else than a saved configuration has."""
        key = _key(name)
        if key not in self._origins:
            return False
        if saved.presets(saved_text) is not None and self._is_from_earlier_preset(key, saved_text):
            return False
        theirs = saved.settings(saved_text).get(name, "")
        theirs = saved.settings(saved_text).get(theirs.removeprefix("%"), theirs)  # a macro
        return self.text(name).replace(_OBJECT, f"%{_PLACEHOLDER}") != theirs

    def saved_file_of(self, name: str) -> Path | None:
        """The saved configuration that bound `name`, if one did."""
        path = self._files.get(_key(name))
        return path if path in self._saved_files else None

    def given(self) -> set[str]:
        """The names that the user has bound."""
        return {_name(key) for key in self._origins.keys() - self._defaults - self._unasked}

    def usual_name(self, name: str) -> str:
        """How `operative_values` names a setting or a macro, without any scope of a setting."""
        if "." not in name:
            return name
        key = ("", *_key(name)[1:])
        return _name(self._aliases.get(key, key))

    def bind(self, name: str, value: Any, origin: str) -> None:
        """Binds any Python object."""
        with _blaming(origin):
            key = _key(name)
        self._set(key, _bindable(value), origin)

    def redirect(self, alias: str, target: str) -> None:
        """Makes `alias` stand for `target`, and moves what was bound through it."""
        key = _key(alias)
        before, self._aliases[key] = self._aliases.get(key), _key(target)
        if before and before != self._aliases[key] and key in self._through_alias:
            self._unbind(before)
            self._set(key, *self._through_alias[key])

    def record(self, name: str, value: Any) -> None:
        """Puts a value that the run chose for itself into the saved configuration."""
        scope, selector, argument = _key(name)
        gin_internals.USED.setdefault((scope, selector), {})[argument] = value

    def get(self, name: str, default: Any = None) -> Any:
        scope, selector, argument = _key(name)
        value = gin_internals.BOUND.get((scope, selector), {}).get(argument, default)
        return value.value if isinstance(value, _Verbatim) else value

    def text(self, name: str) -> str:
        """A setting as `operative_values` shows it, even before anything has used it."""
        scope, selector, argument = _key(name)
        parameters = inspect.signature(gin_internals.REGISTRY[selector].wrapped).parameters
        default = parameters[argument].default
        return _text(gin_internals.BOUND.get((scope, selector), {}).get(argument, default))

    def explain(self, error: ConfigError) -> ConfigError:
        """Returns `error` with the place that set each setting it names."""
        # Gin and Keras both raise an error anew, `from None`, with their own call stack added.
        while isinstance(error.__context__, ConfigError) and error.__cause__ is None:
            error = error.__context__
        lines = [str(error)]
        for name in error.settings:
            with contextlib.suppress(ConfigError):  # an argument that gin cannot set
                key = _key(name)
                if origin := self._origins.get(self._aliases.get(key, key)):
                    lines.append(f"{name} comes from {origin}.")
        return ConfigError("\n".join(lines), *error.settings)

    def unused(self) -> list[str]:
        """The user's bindings that nothing has asked gin for, each as a sentence's end."""
        return [
            f"{_name(key)} ({origin}). {successors.advice(*key[1:]) or ''}".rstrip()
            for key, origin in self._origins.items()
            if key not in self._defaults | self._unasked
            and not files.is_preset(self._files.get(key, Path()))
            and not _is_used(key)
        ]

    def operative_values(self) -> dict[str, str]:
        """The text of every setting in force, defaults included, by name."""
        return {
            _name((scope, selector, argument)): _text(value)
            for (scope, selector), values in gin_internals.USED.items()
            for argument, value in values.items()
        }

    def operative_text(self) -> str:
        """A gin file that repeats the run. It refuses to, until any Python objects are given."""
        for scope, selector, argument in self._aliases:
            gin_internals.USED.get((scope, selector), {}).pop(argument, None)
        objects = [name for name, text in self.operative_values().items() if text == _OBJECT]
        notes = [f"{name} = %{_PLACEHOLDER}\n" for name in objects]
        imports = [f"import {module}\n" for module in sorted(_users_modules())]
        text = gin.operative_config_str()
        imports = [line for line in imports if line not in text]
        return "".join([saved.presets_line(self._presets), *imports, *notes, "\n", text])

    @contextlib.contextmanager
    def _beneath(self) -> Iterator[None]:
        before, self._reading_defaults = self._reading_defaults, True
        try:
            yield
        finally:
            self._reading_defaults = before

    def _keep_switches(self, text: str, origin: str) -> None:
        """So that no default preset turns on what the saved run was trained without."""
        for name, value in saved.switches(text).items():
            if _key(name) not in self._origins:
                self._set(_key(name), value == "True", origin)
                self._defaults.discard(_key(name))
                self._unasked.add(_key(name))

    def _is_from_earlier_preset(self, key: _Key, saved_text: str) -> bool:
        path, earlier = self._files.get(key, Path()), saved.presets(saved_text)
        return files.is_preset(path) and (earlier is None or files.label(path) in earlier)

    def _unbind(self, key: _Key) -> None:
        if self._origins.pop(key, None):
            del gin_internals.BOUND[key[:2]][key[2]]
            self._files.pop(key, None)

    def _set(self, key: _Key, value: Any, origin: str, file: Path | None = None) -> None:
        if key in self._aliases:
            if value is None:
                return
            self._through_alias[key] = (value, origin, file)
        key = self._aliases.get(key, key)
        if not self._reading_defaults:
            self._defaults.discard(key)
        elif key in self._origins and key not in self._defaults:
            return
        else:
            self._defaults.add(key)
        gin_internals.BOUND.setdefault(key[:2], {})[key[2]] = value
        self._origins[key] = origin
        self._files[key] = file or Path()

    def _read(
        self, text: str, label: str, chain: tuple[Path, ...], is_inherited: bool = False
    ) -> None:
        def place(line: int) -> str:
            return f"{label}, line {line}" if chain else label

        with gin_internals.parsing() as run_import:
            for statement in _statements(text, place, is_inherited):
                origin = place(statement.location.line_num)
                with _blaming(origin):
                    if isinstance(statement, config_parser.IncludeStatement):
                        self.read_file(statement.filename, chain)
                    elif isinstance(statement, config_parser.ImportStatement):
                        if chain and chain[-1] in self._saved_files:
                            saved.announce_import(statement.module, origin)
                        run_import(statement)
                    elif isinstance(statement, config_parser.BindingStatement):
                        scope, selector, argument, value, _ = statement
                        if not argument:
                            scope = f"{scope}/{selector}".lstrip("/")
                            selector, argument = "gin.macro", "value"
                        try:
                            key = _key((scope, selector, argument))
                        except ConfigError:
                            if not is_inherited:
                                raise
                            console.warn(
                                f"Notice: {origin}: {selector}.{argument} no longer exists."
                            )
                        else:
                            self._set(key, value, origin, chain[-1] if chain else None)

    def check_macros(self) -> None:
        """Refuses a `%name` or `@name` that nothing defines, which gin would only notice on use."""
        for (scope, selector, argument), origin in self._origins.items():
            value = gin_internals.BOUND[scope, selector][argument]
            for name in gin_internals.unknown_references(value):
                raise ConfigError(f"{origin}: @{name} is not defined. Import or define it first.")
            for reference in gin_config.iterate_references(value):
                key = reference.config_key
                if key[1] == "gin.macro" and key not in gin_internals.BOUND:
                    name = "/".join(reference.scopes)
                    fix = f"Add `{name} = ...`."
                    if name == _PLACEHOLDER:
                        fix = "The run was given a Python object here. Pass it again, in gin_param."
                    raise ConfigError(f"{origin}: %{name} is not defined. {fix}")


@contextlib.contextmanager
def run_bindings(aliases: Mapping[str, str]) -> Iterator[Bindings]:
    """Starts from gin's present state and restores it after, so a notebook cell can run twice."""
    with gin_internals.starting_from(gin_internals.BOUND), gin_internals.inside_a_run():
        bindings = Bindings(aliases)
        try:
            yield bindings
        except ConfigError as error:
            raise bindings.explain(error).with_traceback(error.__traceback__) from error.__cause__


def _statements(text: str, place: Callable[[int], str], skip_unknown: bool) -> Iterator[Any]:
    parser = None
    try:
        parser = config_parser.ConfigParser(text, gin_config.ParserDelegate(skip_unknown))
        yield from parser
    except (SyntaxError, ValueError, tokenize.TokenError) as error:
        line = getattr(error, "lineno", None) or (
            gin_internals.current_line(parser) if parser else 1
        )
        source = "".join(text.split("\n")[line - 1 : line]).strip()
        cause = str(getattr(error, "msg", error)).splitlines()[0].rstrip(".")
        raise ConfigError(
            f"{place(line)}: cannot read `{source}`: {cause}. Write `Name.setting = value`, with "
            "the value as in Python: strings in straight quotes, True or False, 0.001 or 1e-3."
        ) from error


@contextlib.contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{origin}: {error}. Install it, or put it on PYTHONPATH.") from error
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from error


def _key(name: str | _Key) -> _Key:
    try:
        return gin_config.ParsedBindingKey.parse(name).scope_selector_arg
    except (ValueError, KeyError) as error:
        written = name if isinstance(name, str) else f"{name[1]}.{name[2]}"
        if isinstance(error, KeyError):  # gin lists the configurables that share the name
            raise ConfigError(f"{written} is ambiguous. {error.args[0]}") from error
        raise ConfigError(f"{written} is not a setting. {_suggestion(written)}") from error


def _suggestion(written: str) -> str:
    owner, _, argument = written.rpartition(".")
    if fix := successors.advice(owner, argument):
        return fix
    known = [
        f"{configurable.name}.{argument}"
        for _, configurable in gin_internals.REGISTRY.items()
        if configurable.selector.startswith("tfa_ext") or written.startswith(configurable.name)
        for argument in inspect.signature(configurable.wrapped).parameters
        if argument not in (configurable.denylist or ())
    ]
    elsewhere = [name for name in known if name.endswith(f".{argument}")]
    near = difflib.get_close_matches(written, known, 1, 0.8)
    if owner and any(name.startswith(f"{owner}.") for name in known):
        near = elsewhere or near
    near = near or elsewhere or difflib.get_close_matches(written, known, 2)
    return f"Did you mean {' or '.join(near)}?" if near else "docs/configuration.md lists them."


def _name(key: _Key) -> str:
    scope, selector, argument = key
    if selector == "gin.macro":
        return scope
    return f"{scope}/{gin_internals.REGISTRY[selector].name}.{argument}".lstrip("/")


def _bindable(value: Any) -> Any:
    """What gin can write in a file stays a plain value. Anything else is passed as it is."""
    if isinstance(value, _Verbatim):
        return value
    plain = _map_leaves(lambda x: x.item() if isinstance(x, np.generic) else x, value)
    is_literal = not callable(plain) and gin_internals.is_literal(plain)
    return plain if is_literal else _Verbatim(value)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map_leaves(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, each) for each in value)
    return function(value)


def _without_macro(value: Any) -> Any:
    if isinstance(value, gin_config.ConfigurableReference) and value.config_key[1] == "gin.macro":
        return _map_leaves(_without_macro, gin_internals.BOUND[value.config_key]["value"])
    return value


def _text(value: Any) -> str:
    return _OBJECT if isinstance(value, _Verbatim) else repr(_map_leaves(_without_macro, value))


def _users_modules() -> set[str]:
    """The importable modules, beside ours, whose configurables the run refers to."""
    references = gin_config.iterate_references([*gin_internals.USED.values()])
    modules = {getattr(each.configurable.wrapped, "__module__", "") for each in references}
    known = {name for name in modules if getattr(sys.modules.get(name), "__spec__", None)}
    return {name for name in known if name.split(".")[0] not in ("__main__", "gin", "tfa_ext")}


def _is_used(key: _Key) -> bool:
    scope, selector, argument = key
    return any(
        used == selector
        and argument in values
        and f"{used_scope}/".startswith(scope and f"{scope}/")
        for (used_scope, used), values in gin_internals.USED.items()
    )
