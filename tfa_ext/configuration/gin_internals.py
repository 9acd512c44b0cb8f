"""Every use of gin's private names. They are why setup.py pins gin's version.

Gin has no public way to copy its state, to say which bindings were used, or to carry out a file
one statement at a time.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gin import config, config_parser

Table = dict[tuple[str, str], dict[str, Any]]  # arguments by (scope, complete selector)

BOUND: Table = config._CONFIG
USED: Table = config._OPERATIVE_CONFIG
REGISTRY = config._REGISTRY  # configurables by selector
is_literal: Callable[[Any], bool] = config._is_literally_representable

# Libraries' configurables that share a name with one of ours. In our runs the bare name is ours.
_STOCK_DQN = "tf_agents.agents.dqn.dqn_agent.DqnAgent"
SHADOWED = (_STOCK_DQN, "tf.keras.optimizers.Adam", "tf.keras.optimizers.RMSprop")
# Inside a run: why each of these settings has no effect, though gin has handed it over.
_idle: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("idle", default=None)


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


def operative_text(modules: Iterable[str]) -> str:
    """Gin's operative configuration, which imports `modules` besides those that gin has."""
    before = set(config._IMPORTS)
    nowhere = config_parser.Location(None, 0, None, "")
    # Under dynamic registration gin would name each setting by the file that defines it today.
    names = {each.module for each in before if not each.module.startswith("__gin__.")}
    try:
        config._IMPORTS.clear()
        for name in names.union(modules):
            config._IMPORTS.add(config_parser.ImportStatement(name, False, None, nowhere))
        return config.operative_config_str()
    finally:
        config._IMPORTS.clear()
        config._IMPORTS.update(before)


@contextlib.contextmanager
def inside_a_run() -> Iterator[None]:
    token = _idle.set({})
    try:
        yield
    finally:
        _idle.reset(token)


def idle_settings() -> dict[str, str]:
    """The present run's table, or else one that nothing reads."""
    idle = _idle.get()
    return {} if idle is None else idle


def before_unknown_names(prepare: Callable[[str], None]) -> None:
    """Calls `prepare(selector)` whenever gin is about to fail to find a configurable."""
    get_match = REGISTRY.get_match

    def prepare_then_match(selector: str, *default: Any) -> Any:
        if not REGISTRY.matching_selectors(selector):
            prepare(selector)
        return get_match(_unshared(selector), *default)

    REGISTRY.get_match = prepare_then_match


def _unshared(selector: str) -> str:
    """Gin would refuse a shared name as ambiguous."""
    matches, ours = set(REGISTRY.matching_selectors(selector)), f"tfa_ext.{selector}"
    if matches.difference(SHADOWED) != {ours}:
        return selector
    # Programs that bind DqnAgent outside our runs expect TF-Agents' own.
    return _STOCK_DQN if _STOCK_DQN in matches and _idle.get() is None else ours
