"""Finds the user's settings that have no effect on a run, and which of them are a mistake."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tfa_ext.configuration import gin_internals, names, received, successors, values
from tfa_ext.configuration.names import Key, key_of, name_of
from tfa_ext.configuration.precedence import Binding, Table
from tfa_ext.errors import ConfigError

_Owner = tuple[str, str]  # a macro's name and gin's selector for macros, or '' and a selector
_LAZY = (
    "If your code first calls it later in training, bind it in Python with gin.bind_parameter "
    "before the run."
)


class Unused(NamedTuple):
    names: set[str]  # every setting and macro of the user's that has no effect
    refusals: dict[str, str]  # a sentence for each that the command did not itself turn off


def declare(why: str, *settings: str) -> None:
    """Says that settings which gin has handed over have no effect. It does nothing outside a run.

    Args:
        why: The end of the sentence "This run never uses it, since ...".
        *settings: Gin names, such as "DqnAgent.value_range".
    """
    gin_internals.idle_settings().update(dict.fromkeys(settings, why))


def find(
    table: Table, parts: Mapping[str, Collection[str]], not_yet_called: Collection[str]
) -> Unused:
    """Call it once everything that the run needs has been built.

    Args:
        table: The run's bindings.
        parts: For a setting that chooses a part, the starts of the names that go with that choice.
        not_yet_called: The selectors of configurables that the run is sure to call later.
    """
    used = {
        key: binding
        for key, binding in table.in_force.items()
        if _is_used(key) or (not key[0] and key[1] in not_yet_called)
    }
    on_call = _handed_over_uncalled(used.values())
    found = Unused(set(), {})
    for key, binding in table.in_force.items():
        name = name_of(key)
        has_effect = key in used or _owner(key) in on_call
        if not binding.source.is_users or (has_effect and not _why_idle(name)):
            continue
        found.names.add(name)
        choosers = _choosers(binding, table, parts)
        if not any(_turns_off(chooser, binding) for chooser in choosers):
            found.refusals[name] = _refusal(binding, choosers)
    # A switch may have dropped a part of the user's, which is then no longer in force.
    for binding in table.history:
        winner = table.in_force.get(binding.key)
        if binding.source.is_users and winner and winner.switch:
            found.names.add(name_of(binding.key))
    return found


def refuse(refusals: Iterable[str]) -> None:
    if lines := list(refusals):
        raise ConfigError("\n".join(lines))


def _is_used(key: Key) -> bool:
    scope, selector, argument = key
    return any(
        used == selector
        and argument in arguments
        and f"{used_scope}/".startswith(scope and f"{scope}/")
        for (used_scope, used), arguments in gin_internals.USED.items()
    )


def _why_idle(name: str) -> str | None:
    return gin_internals.idle_settings().get(name)


def _handed_over_uncalled(used: Iterable[Binding]) -> set[_Owner]:
    """The user's `@functions` that the run holds and has not called yet, and all that they name."""
    called = {selector for _, selector in gin_internals.USED}
    return _reachable(
        reference
        for binding in used
        for reference in values.references(binding.value)
        if not (reference.configurable.selector in called or names.is_ours(reference.config_key[1]))
    )


def _choosers(
    binding: Binding, table: Table, parts: Mapping[str, Collection[str]]
) -> list[Binding]:
    """The bindings in force that, with another value, would have given `binding` an effect."""
    name = name_of(binding.key)
    keys = [key_of(setting) for setting, starts in parts.items() if name.startswith(tuple(starts))]
    for loser in table.history:
        winner = table.find(loser.key)
        if winner is None or winner.value is loser.value:
            continue
        if _owner(binding.key) in _reachable(values.references(loser.value)):
            keys.append(winner.key)
    return [table.in_force[key] for key in dict.fromkeys(keys) if key in table.in_force]


def _turns_off(chooser: Binding, binding: Binding) -> bool:
    """A source that picks one part and tunes another has made a mistake. A switch is on purpose."""
    if chooser.source[:2] == binding.source[:2]:
        return chooser.switch is not None
    return chooser.is_later_than(binding)


def _reachable(references: Iterable[values.Reference]) -> set[_Owner]:
    """What these refer to, and what the settings of those refer to in turn."""
    found: set[_Owner] = set()
    queue = list(references)
    while queue:
        owner = _owner(queue.pop().config_key)
        if owner not in found:
            found.add(owner)
            bound = [each for key, each in gin_internals.BOUND.items() if _owner(key) == owner]
            queue += values.references(bound)
    return found


def _owner(key: tuple[str, ...]) -> _Owner:
    return (key[0] if key[1] == names.MACRO else "", key[1])


def _refusal(binding: Binding, choosers: list[Binding]) -> str:
    name, (_, selector, argument) = name_of(binding.key), binding.key
    since = f", since {why}" if (why := _why_idle(name)) else ""
    sentences = [f"{binding.origin}: this run never uses {name}{since}."]
    for chooser in choosers:
        choice = f"{name_of(chooser.key)} = {values.text(chooser.value)}"
        choice = f"{chooser.switch} = False" if chooser.switch else choice
        sentences.append(f"{choice} comes from {chooser.origin}.")
    if selector == names.MACRO:
        fix = f"Remove it, or refer to it as %{name}. A setting is written Name.setting."
        return " ".join([*sentences, fix])
    owner = gin_internals.REGISTRY[selector]
    if advice := successors.advice(owner.name, argument):
        return " ".join([*sentences, advice])
    sentences.append("Remove it, or choose the component that it belongs to.")
    is_library = owner.wrapped.__module__.partition(".")[0] in received.LIBRARIES
    return " ".join(sentences if is_library else [*sentences, _LAZY])
