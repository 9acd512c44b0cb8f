"""Saves and restores Gymnasium environments that live in this process."""

import io
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from tfa_ext.environments import habits, seeding, source
from tfa_ext.environments.definition import Definition
from tfa_ext.environments.in_process import InProcess

OWN, COPY, REPLAY = "its get_state and set_state", "copying it", "replay from its seed"
_NOT_STATE = ("spec", "_cached_spec", "_ezpickle_args", "_ezpickle_kwargs", "mujoco_renderer")
_CODE = (type, types.FunctionType, types.ModuleType)


class Rewindable(InProcess):
    """A `Simulator`. A saved state never leaves the process.

    Attributes:
        methods: The ways of saving that are worth trying, fastest first.
        method: The one in use.
    """

    def __init__(
        self, definition: Definition, seeds: Mapping[int, int], poll: Callable[[int | None], None]
    ) -> None:
        super().__init__(definition, seeds, poll)
        self.methods = (OWN,) if _has_methods(habits.core(self.envs[0])) else (COPY, REPLAY)
        self.method = self.methods[0]
        self._parts = [list({id(x): x for x in _parts(env)}.values()) for env in self.envs]
        self._code: dict[int, Any] = {}  # the functions and classes that states refer to
        self._pasts: list[Any] = list(seeds.values())  # a seed, or a pair of a past and an action

    def send(self, actions: np.ndarray) -> None:
        super().send(actions)
        if self.method == REPLAY:
            rows = zip(self._pasts, self._step_types, np.array(actions), strict=True)
            self._pasts = [None if kind == source.LAST else (past, x) for past, kind, x in rows]

    def save(self, row: int) -> Any:
        if self.method == REPLAY:
            return self._pasts[row]
        file, parts = io.BytesIO(), self._parts[row]
        places = {id(part): place for place, part in enumerate(parts)}

        def name(value: Any) -> Any:
            if isinstance(value, _CODE) and value.__module__ == "__main__" or _is_local(value):
                self._code[id(value)] = value
                return "code", id(value)
            return ("part", places[id(value)]) if id(value) in places else None

        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = name  # type: ignore[method-assign, assignment]
        with source.blaming(self._indices[row], "while its state was being saved"):
            pickler.dump([part.get_state() if _has_methods(part) else _own(part) for part in parts])
        return file.getvalue()

    def load(self, row: int, state: Any, seed: int | None = None) -> None:
        env = self.envs[row]
        with source.blaming(self._indices[row], "while its state was being restored"):
            (self._replay if self.method == REPLAY else self._restore)(row, state)
            for part in habits.layers(env) if seed is not None else ():
                if isinstance(part, gymnasium.Env):
                    part.np_random = np.random.default_rng(seed)
        self._step_types[row] = source.MID

    def _restore(self, row: int, state: bytes) -> None:
        parts, unpickler = self._parts[row], pickle.Unpickler(io.BytesIO(state))
        named: dict[str, Any] = {"code": self._code, "part": parts}
        unpickler.persistent_load = lambda x: named[x[0]][x[1]]  # type: ignore[method-assign, assignment]
        for part, saved in zip(parts, unpickler.load(), strict=True):
            if _has_methods(part):
                part.set_state(saved)
            else:
                for name in _own(part).keys() - saved.keys():
                    delattr(part, name)
                vars(part).update(saved)

    def _replay(self, row: int, past: Any) -> None:
        self._pasts[row], actions = past, []
        while isinstance(past, tuple):
            past, action = past
            actions.append(action)
        seeding.first_reset(self.envs[row], past)
        for action in self.layout.action.split(np.array(actions[::-1])) if actions else ():
            self._poll(self._indices[row])
            self.envs[row].step(action)
        self._poll(None)


def _parts(env: Any) -> Iterator[Any]:
    """The wrappers, the environment, and any that it holds. Each is restored in its place."""
    yield env
    if not _has_methods(env):
        for inner in vars(env).values():
            if isinstance(inner, gymnasium.Env) or inner is habits.core(env):
                yield from _parts(inner) if isinstance(inner, gymnasium.Env) else [inner]


def _has_methods(part: Any) -> bool:
    """Every `PyEnvironment` inherits a pair that only raises."""
    found = [getattr(type(part), name, None) for name in ("get_state", "set_state")]
    return all(x and not x.__module__.startswith("tf_agents.") for x in found)


def _is_local(value: Any) -> bool:
    return isinstance(value, _CODE) and "<" in getattr(value, "__qualname__", "<")


def _own(part: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if name not in _NOT_STATE}
