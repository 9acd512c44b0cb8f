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
        # A past is a seed, or a pair: an earlier past, and an action or a `_Reseeding`.
        self._pasts: list[Any] = list(seeds.values())

    def send(self, actions: np.ndarray) -> None:
        super().send(actions)
        if self.method == REPLAY:
            for row, action in enumerate(np.array(actions)):
                seed = self._unused_seeds.get(self._indices[row])
                is_reset = self._step_types[row] == source.LAST
                self._pasts[row] = seed if is_reset else (self._pasts[row], action)

    def save(self, row: int) -> Any:
        if self.method == REPLAY:
            return self._pasts[row]
        with source.blaming(self._indices[row], "while its state was being saved"):
            return self._copiers[row].save()

    def load(self, row: int, state: Any, seed: int | None = None) -> None:
        with source.blaming(self._indices[row], "while its state was being restored"):
            if self.method == REPLAY:
                self._replay(row, state if seed is None else (state, _Reseeding(seed)))
            else:
                self._copiers[row].load(state)
                if seed is not None:
                    _reseed(self.envs[row], seed)
        self._step_types[row] = source.MID

    def restart(self, row: int, seed: int) -> None:
        self._step_types[row] = source.LAST
        if self.method == REPLAY:  # a seeded reset can be slow
            self._unused_seeds[self._indices[row]] = seed

    def screen(self) -> np.ndarray:
        with source.blaming(self._indices[0], "while it was being drawn"):
            return rendering.frame_of(self.envs[0])

    def _replay(self, row: int, past: Any) -> None:
        self._pasts[row], events = past, []
        while isinstance(past, tuple):
            past, event = past
            events.append(event)
        seeding.first_reset(self.envs[row], past)
        for event in reversed(events):
            self._poll(self._indices[row])
            if isinstance(event, _Reseeding):
                _reseed(self.envs[row], int(event))
            else:
                self.envs[row].step(self.layout.action.split(np.array([event]))[0])
        self._poll(None)


class _Reseeding(int):
    """A seed that the environment was given within an episode."""


def _reseed(env: gymnasium.Env, seed: int) -> None:
    for layer in habits.layers(env):
        if isinstance(layer, gymnasium.Env):
            is_legacy = isinstance(layer.np_random, np.random.RandomState)  # dm_control's
            kind: Any = np.random.RandomState if is_legacy else np.random.default_rng
            layer.np_random = kind(seed)
