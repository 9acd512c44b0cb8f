"""`Dict` and `Tuple` actions, as a nest of the arrays that `Actions` describes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfa_ext.environments import secrets
from tfa_ext.environments.spaces import actions
from tfa_ext.environments.spaces.actions import Actions

Path = tuple[Any, ...]
_MOST_PARTS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class NestedActions:
    """On its way to the environments, a batch is one float64 matrix, with the parts side by side.

    Attributes:
        parts: By the keys that lead to each in the space. They are in the order of `tf.nest`, which
            sorts a dict's keys.
        structure: Dicts and tuples of those paths' positions, under the space's own keys.
    """

    parts: dict[Path, Actions]
    structure: Any

    @property
    def is_continuous(self) -> bool:
        """Whether no part is a choice."""
        return all(part.is_continuous for part in self.parts.values())

    @property
    def has_amounts(self) -> bool:
        return any(part.is_continuous for part in self.parts.values())

    @property
    def num_choices(self) -> int:
        return sum(part.num_choices for part in self.parts.values() if not part.is_continuous)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(math.prod(part.shape) for part in self.parts.values()),)

    def pack(self, values: Sequence[Any], key: Any = str) -> Any:
        """Nests a value for each part. An agent's keys are text."""
        return fill(self.structure, values, key)

    def check(self, nest: Any, num_envs: int) -> np.ndarray:
        columns = []
        for path, part in self.parts.items():
            try:
                value = _follow(nest, path, str)
            except (LookupError, TypeError):
                raise ValueError(f"The actions lack their part {list(path)}.") from None
            columns.append(part.check(value, num_envs).reshape(num_envs, -1))
        return np.concatenate(columns, 1, dtype=np.float64)

    def native(self, batch: np.ndarray) -> Any:
        return self.pack([part.native(own) for part, own in self._cut(batch)], _same)

    def unpack(self, batch: np.ndarray) -> Any:
        return self.pack([own for _, own in self._cut(batch)])

    def split(self, batch: np.ndarray) -> list[Any]:
        rows = zip(*(part.split(own) for part, own in self._cut(batch)), strict=True)
        return [self.pack(row, _same) for row in rows]

    def flat_mask(self, mask: Any, outer: tuple[int, ...] = ()) -> np.ndarray:
        """The discrete parts' masks, in the order of `parts`.

        `mask` is nested as the space is, or is flat and in the space's own order.
        """
        choices = {path: part for path, part in self.parts.items() if not part.is_continuous}
        is_nested = isinstance(mask, Mapping) or (
            isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
        )
        if is_nested:
            own = [_follow(mask, path, _same, absent=True) for path in choices]
            filled = [
                np.ones((*outer, part.num_choices), np.uint8)
                if x is None
                else part.flat_mask(x, outer)
                for x, part in zip(own, choices.values(), strict=True)
            ]
            return np.concatenate(filled, -1)
        flat, paths = np.reshape(mask, (*outer, -1)), list(self.parts)
        given = [paths[i] for i in _positions(self.structure) if paths[i] in choices]
        ends = np.cumsum([choices[path].num_choices for path in given])[:-1]
        pieces = dict(zip(given, np.split(flat, ends, -1), strict=True))
        return np.concatenate([pieces[path] for path in choices], -1)

    def _cut(self, batch: np.ndarray) -> Iterator[tuple[Actions, np.ndarray]]:
        start = 0
        for part in self.parts.values():
            end = start + math.prod(part.shape)
            yield part, batch[:, start:end].reshape(-1, *part.shape).astype(part.dtype)
            start = end


AnyActions = Actions | NestedActions


def describe(space: spaces.Space) -> AnyActions:
    """Returns the description of an action space, or refuses one that no agent can drive."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return actions.describe_actions(space)
    parts: dict[Path, Actions] = {}

    def visit(own: spaces.Space, path: Path) -> Any:
        if isinstance(own, spaces.Dict | spaces.Tuple) and not own.spaces:
            raise actions.unsupported(space, "It has an empty part. Remove that")
        if isinstance(own, spaces.Dict):
            if len(set(map(str, own.spaces))) < len(own.spaces):
                raise actions.unsupported(space, "Two of its keys are the same as text. Rename one")
            secrets.refuse_in_keys(own.spaces)
            found = {key: visit(own[key], (*path, key)) for key in sorted(own.spaces, key=str)}
            return {key: found[key] for key in own.spaces}
        if isinstance(own, spaces.Tuple):
            return tuple(visit(child, (*path, i)) for i, child in enumerate(own.spaces))
        if len(parts) == _MOST_PARTS:
            raise actions.unsupported(space, f"It has over {_MOST_PARTS} parts. Join some")
        parts[path] = actions.describe_actions(own)
        return len(parts) - 1

    structure = visit(space, ())
    return NestedActions(parts, structure)


def allows(space: AnyActions, mask: Any, action: Any) -> bool:
    """Whether a mask allows an action, both as the environment has them."""
    flat, start = space.flat_mask(mask), 0
    for path, part in space.parts.items():
        if not part.is_continuous:
            counts = np.ravel(part.high - part.low + 1)
            chosen = np.ravel(_follow(action, path, _same) - part.low)
            if not flat[start + np.cumsum(counts) - counts + chosen].all():
                return False
            start += part.num_choices
    return True


def _same(key: Any) -> Any:
    return key


def _follow(nest: Any, path: Path, key: Any, absent: bool = False) -> Any:
    """With `absent`, a part that is not there is None."""
    for step in path:
        if isinstance(nest, Mapping):
            nest = nest.get(key(step)) if absent else nest[key(step)]
        elif not (absent and nest is None):
            nest = nest[step]
    return nest


def fill(structure: Any, values: Sequence[Any], key: Any = _same) -> Any:
    """Puts `values` in the place of their positions, in dicts and tuples of those."""
    if isinstance(structure, dict):
        return {key(name): fill(child, values, key) for name, child in structure.items()}
    if isinstance(structure, tuple):
        return tuple(fill(child, values, key) for child in structure)
    return values[structure]


def _positions(structure: Any) -> Iterator[int]:
    if isinstance(structure, int):
        yield structure
        return
    for child in structure.values() if isinstance(structure, dict) else structure:
        yield from _positions(child)
