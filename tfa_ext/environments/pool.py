"""Spreads a batch of environments over worker processes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfa_ext import errors
from tfa_ext.environments import crew, footprint, shipping, source
from tfa_ext.environments import layout as layout_lib
from tfa_ext.environments import recipe as recipe_lib

_STARTING = "while starting"


class Pool:
    """A `Source` in which each worker steps a run of consecutive environments."""

    def __init__(
        self, recipe: recipe_lib.Recipe, seeds: Mapping[int, int], num_workers: int
    ) -> None:
        shipment = shipping.Shipment(recipe)
        indices = list(seeds)
        cuts = [len(indices) * worker // num_workers for worker in range(num_workers + 1)]
        self._rows = [slice(start, end) for start, end in zip(cuts, cuts[1:], strict=False)]
        self._nothing = [None] * num_workers
        self._num_steps = 0
        shares = [indices[rows] for rows in self._rows]
        self._crew = crew.Crew(shares)
        orders = [(shipment, {index: seeds[index] for index in share}) for share in shares]
        replies = self._crew.ask("start", orders, _STARTING)
        self.layout: layout_lib.Layout = replies[0][0]
        for share, (layout, used) in zip(shares, replies, strict=True):
            shipping.record_use(used)
            if _outline(layout) != _outline(self.layout):
                self._crew.dismiss()
                raise errors.TrainingError(
                    f"Environment {share[0]} has other spaces than environment {indices[0]}. Every "
                    "copy must have the same observation and action shapes."
                )

    def reset(self) -> source.Steps:
        return _join(self._crew.ask("reset", self._nothing, "in its reset"))

    def step(self, actions: np.ndarray) -> source.Steps:
        self._num_steps += 1
        shares = [actions[rows] for rows in self._rows]
        return _join(self._crew.ask("step", shares, f"at step {self._num_steps}"))

    def close(self) -> None:
        if self._crew.dismiss.alive:
            try:
                for used in self._crew.ask("close", self._nothing, "while it was being closed"):
                    shipping.record_use(used)
            finally:
                self._crew.dismiss()


def measure(recipe: recipe_lib.Recipe, seeds: Mapping[int, int]) -> footprint.Measurement:
    """Runs `footprint.measure` in a worker of its own."""
    order = (shipping.Shipment(recipe), dict(seeds))
    prober = crew.Crew([list(seeds)])
    try:
        [(measurement, used)] = prober.ask("probe", [order], _STARTING)
    finally:
        prober.dismiss()
    shipping.record_use(used)
    return measurement


def _outline(layout: layout_lib.Layout) -> tuple[Any, ...]:
    return layout.structure, layout.action.shape, [leaf.raw_shape for leaf in layout.leaves]


def _join(parts: Sequence[source.Steps]) -> source.Steps:
    step_types, rewards, discounts, frames = zip(*parts, strict=True)
    return source.Steps(
        np.concatenate(step_types),
        np.concatenate(rewards),
        np.concatenate(discounts),
        [np.concatenate(leaf) for leaf in zip(*frames, strict=True)],
    )
