"""Every use of gin's private names. They are why setup.py pins gin's version.

Gin has no public way to copy its state, to say which bindings were used, or to parse a file one
statement at a time.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from gin import config

Table = dict[tuple[str, str], dict[str, Any]]  # arguments by (scope, complete selector)

BOUND: Table = config._CONFIG
USED: Table = config._OPERATIVE_CONFIG
REGISTRY = config._REGISTRY  # configurables by selector
is_literal: Callable[[Any], bool] = config._is_literally_representable

# In our runs it is ours. Elsewhere it stays TF-Agents' own, as programs that bind it expect.
_SHARED_NAME = "DqnAgent"
_is_in_a_run = contextvars.ContextVar("is_in_a_run", default=False)


def copy(table: Table) -> Table:
    return {key: dict(values) for key, values in table.items()}


@contextlib.contextmanager
def starting_from(bound: Table) -> Iterator[None]:
    """Runs the block with these bindings and none marked as used, and then restores gin."""
    stores: tuple[Any, ...] = (BOUND, USED, config._IMPORTS, config._SINGLETONS)
    saved = (copy(BOUND), copy(USED), set(config._IMPORTS), dict(config._SINGLETONS))
    bound = copy(bound)
    try:
        BOUND.clear()
        BOUND.update(bound)
        USED.clear()
        yield
    finally:
        for store, before in zip(stores, saved, strict=True):
            store.clear()
            store.update(before)


@contextlib.contextmanager
def parsing() -> Iterator[Callable[[Any], None]]:
    """The scope of one file. Yields the function that carries out an import statement."""
    with config._parse_scope() as context:
        yield context.process_import
        config._IMPORTS.update(context.imports)


def unknown_references(value: Any) -> list[str]:
    """The `@names` in a value that was parsed with `skip_unknown`, and that gin did not know."""
    parts = config._iterate_flattened_values(value)
    return [x.selector for x in parts if isinstance(x, config._UnknownConfigurableReference)]


def current_line(parser: Any) -> int:
    return parser._current_token.start[0]


@contextlib.contextmanager
def inside_a_run() -> Iterator[None]:
    token = _is_in_a_run.set(True)
    try:
        yield
    finally:
        _is_in_a_run.reset(token)


def before_unknown_names(prepare: Callable[[str], None]) -> None:
    """Calls `prepare(selector)` whenever gin is about to fail to find a configurable."""
    get_match = REGISTRY.get_match

    def prepare_then_match(selector: str, *default: Any) -> Any:
        if not REGISTRY.matching_selectors(selector):
            prepare(selector)
        return get_match(_unshared(selector), *default)

    REGISTRY.get_match = prepare_then_match


def _unshared(selector: str) -> str:
    """Gin would refuse a name that we share with TF-Agents as ambiguous."""
    if selector != _SHARED_NAME:
        return selector
    matches, ours = REGISTRY.matching_selectors(selector), f"tfa_ext.{selector}"
    if len(matches) != 2 or ours not in matches:
        return selector
    return ours if _is_in_a_run.get() else next(name for name in matches if name != ours)
