"""Saves and restores Gymnasium environments that live in this process."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from tfa_ext.environments import copying, habits, rendering, seeding, source
from tfa_ext.environments.definition import Definition
from tfa_ext.environments.in_process import InProcess

OWN, COPY, REPLAY = "its get_state and set_state", "copying it", "replay from its seed"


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
        self.methods = (OWN,) if copying.has_methods(habits.core(self.envs[0])) else (COPY, REPLAY)
        self.method = self.methods[0]
        self._copiers = list(map(copying.Copier, self.envs))
        self._pasts: list[Any] = list(seeds.values())  # a seed, or a pair of a past and an action

    def send(self, actions: np.ndarray) -> None:
        super().send(actions)
        if self.method == REPLAY:
            rows = zip(self._pasts, self._step_types, np.array(actions), strict=True)
            self._pasts = [None if kind == source.LAST else (past, x) for past, kind, x in rows]

    def save(self, row: int) -> Any:
        if self.method == REPLAY:
            return self._pasts[row]
        with source.blaming(self._indices[row], "while its state was being saved"):
            return self._copiers[row].save()

    def load(self, row: int, state: Any, seed: int | None = None) -> None:
        with source.blaming(self._indices[row], "while its state was being restored"):
            if self.method == REPLAY:
                self._replay(row, state)
            else:
                self._copiers[row].load(state)
            for layer in habits.layers(self.envs[row]) if seed is not None else ():
                if isinstance(layer, gymnasium.Env):
                    is_legacy = isinstance(layer.np_random, np.random.RandomState)  # dm_control's
                    kind: Any = np.random.RandomState if is_legacy else np.random.default_rng
                    layer.np_random = kind(seed)
        self._step_types[row] = source.MID

    def screen(self) -> np.ndarray:
        with source.blaming(self._indices[0], "while it was being drawn"):
            return rendering.frame_of(self.envs[0])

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
