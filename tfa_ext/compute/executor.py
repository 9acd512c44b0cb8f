"""Runs an update as a few compiled pieces, one chunk of samples at a time.

An update is written once, with `repeat` for its loops. Called eagerly, Python drives the pieces and
so can handle a signal between any two. Called under `tf.function`, the same code is one graph.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import xla_cache
from tfa_ext.acting.frames import beside_rollout
from tfa_ext.compute.placement import Placement
from tfa_ext.compute.replicas import Replicas
from tfa_ext.compute.sizes import Sizes, rounded_up
from tfa_ext.supervision import phases

Size: TypeAlias = int | tf.Tensor
Metrics = dict[str, tf.Tensor]

NO_ROW = -1
"""Pads a list of rows. It must get zero weight."""


def repeat(
    count: Size,
    body: Callable[[tf.Tensor, Any], Any],
    state: Any,
    start: int = 0,
    until: Callable[[Any], tf.Tensor] | None = None,
) -> Any:
    """Returns `state` after `state = body(i, state)` for each i from `start` to `count`.

    It ends early once `until(state)` holds, which it must not at first.
    """
    if tf.executing_eagerly():
        for i in range(start, int(count)):
            state = body(tf.constant(i), state)
            if until and until(state):
                break
        return state
    if isinstance(count, int) and count <= start + 1:
        return body(tf.constant(start), state) if count > start else state
    loop = tf.while_loop(
        lambda i, state: (i < count) & ~until(state) if until else i < count,
        lambda i, state: (i + 1, body(i, state)),
        (tf.constant(start), state),
        parallel_iterations=1,  # more would hold several chunks in memory at once
    )
    return loop[1]


def in_python(
    function: Callable[..., list[np.ndarray]], arguments: Any, returned: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Calls `function` on eager tensors, now or whenever the graph that is being built runs."""
    if tf.executing_eagerly():
        return [tf.constant(result) for result in function(*arguments)]
    results = tf.py_function(
        lambda *leaves: function(*tf.nest.pack_sequence_as(arguments, leaves, True)),
        tf.nest.flatten(arguments, expand_composites=True),
        [spec.dtype for spec in returned],
    )
    return [tf.ensure_shape(results[i], spec.shape) for i, spec in enumerate(returned)]


def dim(tensor: tf.Tensor, axis: int) -> Size:
    """The size of an axis: an int where it is known, else a tensor."""
    size = tensor.shape[axis]
    return tf.shape(tensor)[axis] if size is None else size


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def fetched(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Brings numbers back from a device in one piece."""
    tensors = {name: tf.cast(x, tf.float32) for name, x in metrics.items() if tf.is_tensor(x)}
    values = tf.stack(list(tensors.values())).numpy().tolist()
    numbers = {**metrics, **dict(zip(tensors, values, strict=True))}
    return {name: float(value) for name, value in numbers.items()}


def add(*nests: Any) -> Any:
    return tf.nest.map_structure(lambda *terms: tf.add_n(terms), *nests)


def weighted_sums(terms: Metrics, weights: tf.Tensor) -> Metrics:
    """Sums that add across chunks and workers, and the `weight` to divide them by."""
    tf.debugging.assert_shapes([(x, ("N",)) for x in (weights, *terms.values())])
    sums = {name: tf.reduce_sum(weights * term) for name, term in terms.items()}
    return sums | {"weight": tf.reduce_sum(weights)}


def means(sums: Metrics) -> Metrics:
    """Undoes `weighted_sums`."""
    return {k: tf.math.divide_no_nan(v, sums["weight"]) for k, v in sums.items() if k != "weight"}


class Executor:
    """Compiles pieces, and spreads rows of a rollout over chunks, devices and workers."""

    def __init__(self, placement: Placement | None = None) -> None:
        self.placement, self.replicas = placement or Placement(), Replicas()
        self.sizes = Sizes()
        self._functions: dict[Any, Any] = {}
        self._chunk_runners: dict[Any, Any] = {}
        self._is_in_stage = False  # one that is too long for one call
        self._sent: tuple[Any, Any] = (None, None)

    def put(self, rollout: Trajectory) -> Trajectory:
        """The rollout on the device that learns from it. Each crosses once, with its own dtypes."""
        if not self.placement.is_accelerator or rollout is self._sent[1]:
            return rollout
        if rollout is self._sent[0]:
            return self._sent[1]
        self._sent = (None, None)  # so that the device never holds two
        with tf.device(self.placement.device):
            copy = tf.nest.map_structure(tf.identity, rollout, expand_composites=True)
        if tf.executing_eagerly():
            self._sent = (rollout, copy)
        return copy

    def call(self, piece: Callable[..., Any], *args: Any, use_xla: bool = False) -> Any:
        """Runs `piece(*args)` as a graph, or inlines it if a graph is being built.

        Once rollouts vary in length, one graph takes all new sizes. XLA would compile each.
        """
        if not tf.executing_eagerly():
            return piece(*args)
        loose = self.sizes.loosen(piece, args)
        key = (piece, use_xla and self.placement.compiles_steps and loose is None)
        if key not in self._functions:
            # TensorFlow counts traces per code object, and would warn of retracing without a copy.
            own = functools.partial(piece)
            self._functions[key] = tf.function(own, autograph=False, jit_compile=key[1])
            if key[1]:
                xla_cache.share_program(self._functions[key].get_concrete_function(*args))
        if loose is not None:
            self._functions[key].get_concrete_function(*loose)  # the call below then finds it
        phases.poll()
        with tf.device(self.placement.device if key[1] else ""):  # a program has one device
            return self._functions[key](*args)

    def fused(self, stage: Callable[..., Any], samples: Trajectory | tf.Tensor, *args: Any) -> Any:
        """Runs `stage(samples, *args)` as one XLA call, or as one for each chunk if it is long.

        `samples` is a trajectory, or rows of one.
        """
        if not (tf.executing_eagerly() and self.placement.compiles_networks):
            return stage(samples, *args)
        rows = samples.step_type if isinstance(samples, Trajectory) else samples
        if rows.shape.num_elements() < self.placement.most_fused:
            return self.call(stage, samples, *args, use_xla=True)
        was_in_stage, self._is_in_stage = self._is_in_stage, True
        try:
            return stage(samples, *args)
        finally:
            self._is_in_stage = was_in_stage

    def sum(self, piece: Callable[..., Any], rows: tf.Tensor, *args: Any) -> Any:
        """Adds up `piece(chunk of rows, *args)` over all chunks and workers.

        `rows` is `[N]`, or `[N, T]` for whole sequences, which are never split.
        """
        chunks = self.call(self._split, rows, self.placement.chunk_size)
        run = self._per_chunk(piece, _add_devices)
        total = repeat(
            dim(chunks, 0),
            lambda i, sums: self.call(add, sums, run(chunks, i, args)),
            run(chunks, tf.constant(0), args),
            start=1,
        )
        return self.replicas.sum_over_workers(total)

    def map(self, piece: Callable[..., Any], rows: tf.Tensor, *args: Any) -> tf.Tensor:
        """Joins the float32 results of `piece(chunk of rows, *args)`: `[N, ...]`."""
        chunks = self.call(self._split, rows, self.placement.chunk_size)
        run = self._per_chunk(piece, _join_devices)
        if tf.executing_eagerly():
            parts = [run(chunks, tf.constant(i), args) for i in range(len(chunks))]
            with beside_rollout():
                return tf.concat(parts, 0)[: len(rows)]
        results = repeat(
            dim(chunks, 0),
            lambda i, done: done.write(i, run(chunks, i, args)),
            tf.TensorArray(tf.float32, dim(chunks, 0)),
        ).stack()
        inner = [dim(results, axis) for axis in range(2, results.shape.rank)]
        return tf.reshape(results, [-1, *inner])[: dim(rows, 0)]

    def trace_count(self) -> int:
        """How many graphs have been built. It must stop growing after the first update."""
        return sum(f.experimental_get_tracing_count() for f in self._functions.values())

    def _split(self, rows: tf.Tensor, chunk_size: int) -> tf.Tensor:
        """To `[chunks, devices, n, ...]`. Equal sizes keep to one compiled shape."""
        count, devices = dim(rows, 0), self.replicas.num_local
        inner = [dim(rows, axis) for axis in range(1, rows.shape.rank)]
        most = ceil_div(chunk_size, inner[0]) if inner else chunk_size
        num_chunks = ceil_div(count, most * devices)
        size = ceil_div(count, num_chunks * devices)
        if tf.is_tensor(count) and not inner:
            size = tf.minimum(rounded_up(size), most)
        padding = [[0, num_chunks * devices * size - count]] + [[0, 0]] * len(inner)
        padded = tf.pad(rows, padding, constant_values=NO_ROW)
        return tf.reshape(padded, [num_chunks, devices, size, *inner])

    def _per_chunk(self, piece: Callable[..., Any], merge: Callable[[list[Any]], Any]) -> Any:
        """The function that runs `piece` on chunk i. It is kept, so that it is compiled once."""

        def run(chunks: tf.Tensor, i: tf.Tensor, args: Any) -> Any:
            chunk = chunks[i]
            return merge(self.replicas.on_each_device(lambda device: piece(chunk[device], *args)))

        run.__name__ = piece.__name__
        placement = self.placement
        use_xla = self._is_in_stage or (placement.is_accelerator and placement.compiles_networks)
        kept = self._chunk_runners.setdefault(piece, run)
        return functools.partial(self.call, kept, use_xla=use_xla)


def _add_devices(results: list[Any]) -> Any:
    return add(*results)


def _join_devices(results: list[tf.Tensor]) -> tf.Tensor:
    with beside_rollout():
        return tf.concat(results, 0)
