"""Spreads a batch of environments over worker processes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfa_ext import errors
from tfa_ext.environments import definition as definition_lib
from tfa_ext.environments import footprint, guards, source
from tfa_ext.environments.spaces import fields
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
        try:
            for share, (layout, used) in zip(shares, replies, strict=True):
                transfer.record_use(used)
                self._check_is_alike(layout, share)
        except errors.Error:
            self._processes.dismiss()
            raise

    def reset(self) -> source.Steps:
        return _join(self._processes.ask("reset", self._nothing, "in its reset"))

    def send(self, actions: np.ndarray) -> None:
        self._processes.send("step", [actions[rows] for rows in self._rows])

    def recv(self) -> source.Steps:
        self._num_steps += 1
        return _join(self._processes.receive(f"at step {self._num_steps}"))

    def close(self) -> None:
        try:
            if self._processes.dismiss.alive and not self._processes.is_busy:
                for used in self._processes.ask("close", self._nothing, source.CLOSING):
                    transfer.record_use(used)
        finally:
            self._processes.dismiss()

    def _check_is_alike(self, layout: layout_lib.Layout, share: Sequence[int]) -> None:
        """Each worker compares only its own environments."""
        if _outline(layout) != _outline(self.layout):
            raise errors.TrainingError(
                f"Environment {share[0]} has other spaces than the first. Every copy must have the "
                "same observation and action shapes."
            )
        try:
            for path, text in layout.texts.items():
                guards.check_text(path, self.layout.texts[path], [text])
        except fields.BadValue as bad:
            raise source.bad_data(bad, share, 0) from None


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
