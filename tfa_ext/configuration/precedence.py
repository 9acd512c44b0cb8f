"""Which of the bindings of each setting is in force. Later sources win."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfa_ext.configuration import gin_internals, values
from tfa_ext.configuration.names import Key, key_of


class Source(NamedTuple):
    """One file, all of `gin_param`, or one flag."""

    file: Path | None = None
    name: str = ""  # where there is no file
    is_default: bool = False  # then it loses to every other source, whenever it is read
    is_users: bool = True  # False for what the user did not write, such as a preset
    is_received: bool = False  # whether it is the saved configuration in a run folder
    presets: tuple[str, ...] = ()  # the preset that it is, and those that include it


@dataclasses.dataclass(frozen=True)
class Binding:
    key: Key
    value: Any
    origin: str  # the source and the line, for messages
    source: Source
    number: int  # counts the bindings as they are read
    switch: str | None = None  # the setting that made this binding, by being turned off

    def is_later_than(self, other: "Binding") -> bool:
        if self.source.is_default != other.source.is_default:
            return other.source.is_default
        return self.number > other.number


class Table:
    """Keeps gin's own table in step with what wins.

    Attributes:
        aliases: Maps a key to the one that it stands for.
        in_force: The binding that gin has for each key.
        history: Every binding that was made, those that lost included.
    """

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self.aliases = {key_of(name): key_of(target) for name, target in aliases.items()}
        self.in_force: dict[Key, Binding] = {}
        self.history: list[Binding] = []
        self._numbers = itertools.count()

    def find(self, key: Key) -> Binding | None:
        return self.in_force.get(self.aliases.get(key, key))

    def next_number(self) -> int:
        return next(self._numbers)

    def add(
        self, key: Key, value: Any, origin: str, source: Source, number: int | None = None
    ) -> None:
        """`number` is from `next_number`, for a binding that was read earlier."""
        if key in self.aliases and value is None:  # the default of every alias
            return
        number = self.next_number() if number is None else number
        self.history.append(Binding(key, value, origin, source, number))
        self._enforce(self.history[-1])

    def withdraw(self, key: Key) -> None:
        if self.in_force.pop(key, None):
            del gin_internals.BOUND[key[:2]][key[2]]

    def give_place_of(self, old: Binding) -> None:
        """What is now bound to the key of `old` comes where `old` came among the sources."""
        if new := self.in_force.get(old.key):
            source = new.source._replace(is_default=old.source.is_default)
            self._force(dataclasses.replace(new, source=source, number=old.number))

    def redirect(self, alias: str, target: str) -> None:
        """Makes `alias` stand for `target`, and moves what was bound through it."""
        key, after = key_of(alias), key_of(target)
        before, self.aliases[key] = self.aliases.get(key, key), after
        if before != after:
            self.withdraw(before)
            for binding in self.history:
                if self.aliases.get(binding.key, binding.key) in (before, after):
                    self._enforce(binding)

    def settle_switch(self, switch: str, part: str) -> None:
        """The later one wins: a part turns its switch on, and the switch drops an earlier part."""
        off, given = self.in_force.get(key_of(switch)), self.in_force.get(key_of(part))
        if off is None or values.without_macros(off.value) is not False:
            return
        if given and given.is_later_than(off) and values.without_macros(given.value) is not None:
            self._force(dataclasses.replace(given, key=off.key, value=True))
        else:
            self._force(dataclasses.replace(off, key=key_of(part), value=None, switch=switch))

    def _enforce(self, binding: Binding) -> None:
        key = self.aliases.get(binding.key, binding.key)
        if key not in self.in_force or binding.is_later_than(self.in_force[key]):
            self._force(dataclasses.replace(binding, key=key))

    def _force(self, binding: Binding) -> None:
        self.in_force[binding.key] = binding
        gin_internals.BOUND.setdefault(binding.key[:2], {})[binding.key[2]] = binding.value
