"""Environments whose states can be saved, and random actions for them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import gin
import numpy as np

from tfa_ext import errors
from tfa_ext.environments import ids, loading, rewinding, source
from tfa_ext.environments.atari.console.settings import why_not_offered
from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.environments.spaces import fields
from tfa_ext.environments.spaces.layout import Layout
from tfa_ext.supervision import phases

_CHECKED_STEPS, _CHECKS = 24, 3
_OVERSHOOT = 1.5  # of a range, so that a third of the random amounts are at its ends


class Simulator(source.Source, Protocol):
    """A `Source` whose rows can go back. No method may come between `send` and `recv`."""

    method: str

    def save(self, row: int) -> Any:
        """The state of a row whose episode goes on, with its random generator."""

    def load(self, row: int, state: Any, seed: int | None = None) -> None:
        """Restores any row's state. With a `seed`, what happens by chance is drawn afresh."""

    def restart(self, row: int, seed: int) -> None:
        """The row's next step starts an episode, whose states can be saved."""

    def screen(self) -> np.ndarray:
        """Row 0's, if it was opened to be filmed."""


class Simulators:
    """Opens simulators of one environment, having checked that a restored state repeats.

    On Atari a lost life has a discount of 0 in them.

    Attributes:
        method: How states are saved, as the end of "States are saved by".
        state_bytes: About the size of one.
    """

    def __init__(self, info: EnvironmentInfo) -> None:
        definition, bound = info.definition, gin.get_bindings(loading.load_environment)
        self._num_threads = loading.count_threads(bound.get("num_threads"))
        if bound.get("num_workers"):
            wanted = "0, since saved states stay in the process that trains"
            raise errors.refuse("load_environment.num_workers", bound["num_workers"], wanted)
        if definition.backend == "envpool":
            wanted = "'gymnasium', since EnvPool cannot save a state"
            raise errors.refuse("load_environment.backend", definition.backend, wanted)
        rules = definition.atari and dataclasses.replace(
            definition.atari, life_loss_ends_return=True
        )
        self.info, self.method, self.state_bytes = info, "the console", 2**11
        self.definition = dataclasses.replace(
            definition, atari=rules, is_for_learning=True, is_saved=True
        )
        self.is_console = bool(
            rules
            and definition.is_native_atari
            and definition.emulator != "ale"
            and not why_not_offered(rules.game, info.layout.leaves[0].shape[:2])
        )
        if not self.is_console:
            self._choose_method()

    @property
    def protocol(self) -> str:
        place = f"states saved by {self.method}"
        return loading.describe_protocol(self.definition, self.info.layout, place)

    def open(self, seeds: Sequence[int], films: bool = False) -> Any:
        """A `Simulator` with a row for each seed."""
        numbered, definition = dict(enumerate(seeds)), self.definition
        if not self.is_console:
            definition = definition.with_rendering() if films else definition
            simulator = rewinding.Rewindable(definition, numbered, phases.poll)
            simulator.method = self.method
            return simulator
        from tfa_ext.environments.atari.on_console import ConsoleSource  # Numba is slow to import.

        assert definition.atari is not None
        how = (min(self._num_threads, len(seeds)), definition.emulator or "console", films)
        return ConsoleSource(definition.atari, self.info.layout, numbered, *how)

    def _choose_method(self) -> None:
        failures: list[str] = []
        while True:
            with contextlib.closing(self.open([1, 2])) as simulator:
                if len(failures) == len(simulator.methods):
                    break
                simulator.method = self.method = simulator.methods[len(failures)]
                try:
                    failure = self._check(simulator)
                except errors.TrainingError as error:
                    failure = str(error).splitlines()[-1]
            if failure is None:
                return
            failures.append(f"  By {self.method}: {failure}\n")
        raise errors.ConfigError(
            f"The states of {self.info.env_id} cannot be saved.\n{''.join(failures)}Give it "
            "`get_state()`, which returns all that decides its future, its random generator "
            "included, and `set_state(state)`. Draw random numbers only from `self.np_random`.",
            ids.SETTING,
        )

    def _check(self, simulator: Any) -> str | None:
        """Row 0 plays on from a saved state, and then both rows must do the same from it."""
        sampler, steps = Sampler(simulator.layout, np.random.default_rng(0)), simulator.reset()
        state, frames = simulator.save(0), [np.repeat(x[:1], 2, 0) for x in steps.frames]
        for _ in range(_CHECKS):
            played, following = list[tuple[np.ndarray, source.Steps]](), (state, frames)
            simulator.load(1, state)
            while len(played) < _CHECKED_STEPS:
                action = np.repeat(sampler.draw(frames)[:1], 2, 0)
                steps = step(simulator, action)
                played.append((action, steps))
                if (steps.step_type == source.LAST).any():
                    break
                frames = steps.frames
                following = (simulator.save(0), frames) if len(played) % 8 == 1 else following
            for row in range(2):
                simulator.load(row, state)
            for number, (action, expected) in enumerate(played, 1):
                pairs = zip(_arrays(step(simulator, action)), _arrays(expected), strict=True)
                if not all((again == first[0]).all() for again, first in pairs):
                    return f"step {number} after restoring differs from what followed the saving."
            state, frames = following
            simulator.load(0, state)
        self.state_bytes = getattr(state, "nbytes", 2**12)
        return None


class Sampler:
    """Draws random actions that any mask allows, as a batch that a `Source` takes.

    Attributes:
        low, high: The bounds of each of an action's E numbers.
        is_amount: Which of them are continuous.
    """

    def __init__(self, layout: Layout, rng: np.random.Generator) -> None:
        parts, self._rng, self.shape = layout.action.parts.values(), rng, layout.action.shape
        self.low, self.high, self.is_amount = (
            np.concatenate([np.broadcast_to(getattr(x, name), x.shape).ravel() for x in parts])
            for name in ("low", "high", "is_continuous")
        )
        self.has_mask = isinstance(layout.leaves[-1], fields.MaskField)
        exact = np.float64 if len(parts) > 1 else np.float32
        self.dtype = np.dtype(exact if self.is_amount.any() else np.int32)

    def draw(
        self, frames: list[np.ndarray], held: np.ndarray | None = None, chance: float = 0.0
    ) -> np.ndarray:
        """With this `chance`, a row repeats its `held` action, if that is still allowed."""
        count, rng = len(frames[0]), self._rng
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        near = np.clip(0, low, high)  # an open range is explored by ±1
        low, high = np.where(low < -1e30, near - 1, low), np.where(high > 1e30, near + 1, high)
        shares = (0.5 + _OVERSHOOT * (rng.random((count, len(low))) - 0.5)).clip(0, 1)
        actions, holds = low + (high - low) * shares, rng.random(count) < chance
        before = actions if held is None else held.reshape(count, -1)
        actions[holds], start = before[holds], 0
        for element in np.flatnonzero(~self.is_amount):
            choices = np.arange(low[element], high[element] + 1)
            merit = 1 + rng.random((count, len(choices)))
            merit += holds[:, None] & (before[:, element, None] == choices)
            if self.has_mask:
                merit *= frames[-1][:, start : start + len(choices)]
            actions[:, element], start = choices[merit.argmax(1)], start + len(choices)
        return actions.astype(self.dtype).reshape(count, *self.shape)


def step(simulator: source.Source, actions: np.ndarray) -> source.Steps:
    simulator.send(actions)
    return simulator.recv()


def play_at_random(
    simulator: source.Source, sampler: Sampler, first: source.Steps, count: int
) -> tuple[list[source.Steps], np.ndarray]:
    """Returns `count` + 1 time steps, and an action for each."""
    played, actions = [first], [sampler.draw(first.frames)]
    for _ in range(count):
        played.append(step(simulator, actions[-1]))
        actions.append(sampler.draw(played[-1].frames))
    return played, np.array(actions)


def _arrays(steps: source.Steps) -> list[np.ndarray]:
    return [*steps[:3], *steps.frames]
