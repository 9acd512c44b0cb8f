"""Spreads a batch of environments over worker processes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfa_ext import errors
from tfa_ext.environments import definition as definition_lib
from tfa_ext.environments import footprint, source
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.environments.workers import processes, transfer

_STARTING = "while starting"


class Pool:
    """A `Source` in which each worker steps a run of consecutive environments."""

    def __init__(
        self, definition: definition_lib.Definition, seeds: Mapping[int, int], num_workers: int
    ) -> None:
        shipment = transfer.Shipment(definition)
        indices = list(seeds)
        cuts = [len(indices) * worker // num_workers for worker in range(num_workers + 1)]
        self._rows = [slice(start, end) for start, end in zip(cuts, cuts[1:], strict=False)]
        self._nothing = [None] * num_workers
        self._num_steps = 0
        shares = [indices[rows] for rows in self._rows]
        self._processes = processes.Processes(shares)
        orders = [(shipment, {index: seeds[index] for index in share}) for share in shares]
        replies = self._processes.ask("start", orders, _STARTING)
        self.layout: layout_lib.Layout = replies[0][0]
        for share, (layout, used) in zip(shares, replies, strict=True):
            transfer.record_use(used)
            if _outline(layout) != _outline(self.layout):
                self._processes.dismiss()
                raise errors.TrainingError(
                    f"Environment {share[0]} has other spaces than environment {indices[0]}. Every "
                    "copy must have the same observation and action shapes."
                )

    def reset(self) -> source.Steps:
        return _join(self._processes.ask("reset", self._nothing, "in its reset"))

    def step(self, actions: np.ndarray) -> source.Steps:
        self._num_steps += 1
        shares = [actions[rows] for rows in self._rows]
        return _join(self._processes.ask("step", shares, f"at step {self._num_steps}"))

    def close(self) -> None:
        if self._processes.dismiss.alive:
            try:
                for used in self._processes.ask(
                    "close", self._nothing, "while it was being closed"
                ):
                    transfer.record_use(used)
            finally:
                self._processes.dismiss()


def measure(
    definition: definition_lib.Definition, seeds: Mapping[int, int]
) -> footprint.Measurement:
    """Runs `footprint.measure` in a worker of its own."""
    order = (transfer.Shipment(definition), dict(seeds))
    prober = processes.Processes([list(seeds)])
    try:
        [(measurement, used)] = prober.ask("probe", [order], _STARTING)
    finally:
        prober.dismiss()
    transfer.record_use(used)
    return measurement


def _outline(layout: layout_lib.Layout) -> tuple[Any, ...]:
    return layout.structure, layout.action.shape, [leaf.raw_shape for leaf in layout.leaves]


def _join(parts: Sequence[source.Steps]) -> source.Steps:
    step_types, rewards, discounts, frames, endings = zip(*parts, strict=True)
    starts = itertools.accumulate(map(len, step_types), initial=0)
    return source.Steps(
        np.concatenate(step_types),
        np.concatenate(rewards),
        np.concatenate(discounts),
        [np.concatenate(leaf) for leaf in zip(*frames, strict=True)],
        {
            start + row: x
            for own, start in zip(endings, starts, strict=False)
            for row, x in own.items()
        },
    )
