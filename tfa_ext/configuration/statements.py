"""Gin text as data, read by gin's own parser. Reading imports nothing and calls nothing."""

import dataclasses
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from tfa_ext.configuration import files
from tfa_ext.errors import ConfigError

_UNDECODED = "\ufffd"
_SYNTAX = (
    "Write `Name.setting = value`, with the value as in Python: strings in straight quotes, "
    "True or False, 0.001 or 1e-3."
)
_ENCODING = "It has a character that is not in UTF-8. Save the file as UTF-8."


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@name` or `@name()`."""

    name: str
    is_called: bool

    def __repr__(self) -> str:
        return f"@{self.name}{'()' * self.is_called}"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%name`."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


class Assignment(NamedTuple):
    name: str  # of a setting or a macro, as it is written
    value: Any
    origin: str

    @property
    def text(self) -> str:
        return f"{self.name} = {self.value!r}"


class Import(NamedTuple):
    statement: config_parser.ImportStatement
    origin: str

    @property
    def text(self) -> str:
        return self.statement.format()


class Include(NamedTuple):
    name: str
    origin: str

    @property
    def text(self) -> str:
        return f"include {self.name!r}"


Statement = Assignment | Import | Include


class _Inert(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def parse(text: str, label: str, *, is_file: bool = True) -> list[Statement]:
    """Each statement's origin is `label`, with the line if the text is a file's."""

    def place(line: int) -> str:
        return f"{label}, line {line}" if is_file else label

    parser = None
    try:
        parser = config_parser.ConfigParser(text, _Inert())
        parsed = [each for each in parser if not isinstance(each, config_parser.BlockDeclaration)]
    except (SyntaxError, ValueError, TypeError, tokenize.TokenError) as error:
        line = getattr(error, "lineno", None) or (parser.current_token.start[0] if parser else 1)
        source = "".join(text.split("\n")[line - 1 : line]).strip()
        cause = str(getattr(error, "msg", error)).splitlines()[0].rstrip(".")
        fix = _ENCODING if _UNDECODED in source.partition("#")[0] else _SYNTAX
        raise ConfigError(f"{place(line)}: cannot read `{source}`: {cause}. {fix}") from error
    found = [_statement(each, place(each.location.line_num)) for each in parsed]
    for statement in found:
        if _UNDECODED in statement.text:
            raise ConfigError(f"{statement.origin}: cannot read `{statement.text}`. {_ENCODING}")
    return found


def expanded(path: Path, chain: tuple[Path, ...] = ()) -> list[Statement]:
    """A file's statements, with those of each included file in its place. Presets stay included."""
    label = files.label(path)
    if files.is_preset(path):
        return [Include(label, label)]
    refuse_cycle(path, chain)
    found: list[Statement] = []
    for statement in parse(files.read_text(path), label):
        if isinstance(statement, Include):
            found += expanded(files.find(statement.name, path), (*chain, path))
        else:
            found.append(statement)
    return found


def refuse_cycle(path: Path, chain: tuple[Path, ...]) -> None:
    if path in chain:
        raise ConfigError(f"{files.label(path)} includes itself. Remove that include.")


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to all that is in a value's dicts, lists and tuples, keys included."""
    if type(value) is dict:
        return {map_leaves(function, key): map_leaves(function, x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, each) for each in value)
    return function(value)


def parts(value: Any) -> Iterator[Any]:
    """A value, and all that its dicts, lists and tuples hold at any depth, keys included."""
    yield value
    if type(value) in (dict, list, tuple):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from parts(each)


def _statement(parsed: Any, origin: str) -> Statement:
    if isinstance(parsed, config_parser.IncludeStatement):
        return Include(parsed.filename, origin)
    if isinstance(parsed, config_parser.ImportStatement):
        return Import(parsed, origin)
    name = f"{parsed.scope}/{parsed.selector}.{parsed.arg_name}".strip("/.")
    return Assignment(name, parsed.value, origin)
