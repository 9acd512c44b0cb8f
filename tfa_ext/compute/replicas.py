"""Data parallelism on `tf.distribute`: the devices of this process, and the other processes."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ext.supervision import phases

_SECS_BETWEEN_STOP_CHECKS = 0.5


class Replicas:
    """The strategy in whose scope this is made. Its methods run in cross-replica context.

    Each worker owns an equal, consecutive share of the environments. Within a worker, every chunk
    of samples is split over the local devices.
    """

    def __init__(self) -> None:
        self.strategy = tf.distribute.get_strategy()
        self.is_distributed = tf.distribute.has_strategy()
        self.num_local = len(self.strategy.extended.worker_devices) if self.is_distributed else 1
        self.num_workers = self.strategy.num_replicas_in_sync // self.num_local
        self.worker_index = 0
        if self.num_workers > 1:
            resolver = self.strategy.cluster_resolver
            has_chief = "chief" in resolver.cluster_spec().jobs
            self.worker_index = resolver.task_id + (has_chief and resolver.task_type != "chief")
        self._all_reduce = tf.function(self._reduce_over_workers, autograph=False)

    def on_each_device(self, function: Callable[[int], Any]) -> list[Any]:
        """Returns `function(local device index)` from each local device."""
        if self.num_local == 1:
            return [function(0)]

        def run() -> Any:
            context = tf.distribute.get_replica_context()
            return function(
                int(tf.get_static_value(context.replica_id_in_sync_group)) % self.num_local
            )

        return list(self.strategy.experimental_local_results(self.strategy.run(run)))

    def as_one(self, update: Callable[..., dict[str, tf.Tensor]], *batches: Any) -> Any:
        """Runs `update(*batches)` once, also where each replica calls this with its own share."""
        context = tf.distribute.get_replica_context()
        if context is None or not self.is_distributed:
            return update(*batches)

        def join(value: Any) -> Any:
            parts = self.strategy.experimental_local_results(value)
            return parts[0] if value is None or parts[0].shape.rank == 0 else tf.concat(parts, 0)

        metrics = context.merge_call(
            lambda _, x: update(*tf.nest.map_structure(join, x)), (batches,)
        )
        # Learner adds up what the replicas return.
        return {name: x / context.num_replicas_in_sync for name, x in metrics.items()}

    def sum_over_workers(self, nest: Any) -> Any:
        """All-reduces a nest of tensors. Every worker must call it at the same point."""
        if self.num_workers == 1:
            return nest
        with phases.phase("all-reduce"):
            if not tf.executing_eagerly():
                return self._all_reduce(nest)
            return _stoppably(lambda: self._all_reduce(nest))

    def join_workers(self, rows: tf.Tensor) -> tf.Tensor:
        """From this worker's `[B, T]` to all workers' `[workers × B, T]`."""
        if self.num_workers == 1:
            return rows
        size, after = rows.shape[0], self.num_workers - 1 - self.worker_index
        padded = tf.pad(
            tf.cast(rows, tf.float32), [[self.worker_index * size, after * size], [0, 0]]
        )
        return tf.cast(self.sum_over_workers(padded), rows.dtype)

    def join_arrays(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From this worker's `[T, B, ...]` to all workers' `[T, workers × B, ...]`, bit for bit."""
        if self.num_workers == 1:
            return arrays
        words = {}
        for name, array in arrays.items():
            words[name] = np.zeros((self.num_workers, -(-array.nbytes // 8)), np.int64)
            own = words[name][self.worker_index].view(np.uint8)
            own[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        summed = self.sum_over_workers(tf.nest.map_structure(tf.constant, words))
        return {
            name: np.concatenate(
                [
                    np.frombuffer(row, x.dtype, x.size).reshape(x.shape)
                    for row in summed[name].numpy()
                ],
                1,
            )
            for name, x in arrays.items()
        }

    def own_share(self, rows: tf.Tensor) -> tf.Tensor:
        """From all workers' `[workers × B, ...]` to this worker's `[B, ...]`."""
        return (
            rows if self.num_workers == 1 else tf.split(rows, self.num_workers)[self.worker_index]
        )

    def _reduce_over_workers(self, nest: Any) -> Any:
        """Sends one message per dtype."""
        leaves = tf.nest.flatten(nest)
        for dtype in sorted({leaf.dtype for leaf in leaves}, key=lambda d: d.name):
            places = [i for i, leaf in enumerate(leaves) if leaf.dtype == dtype]
            message = tf.concat([tf.reshape(leaves[i], [-1]) for i in places], 0)

            def first_device_only(context: Any, message: tf.Tensor = message) -> tf.Tensor:
                is_first = context.replica_id_in_sync_group % self.num_local == 0
                return message if is_first else tf.zeros_like(message)

            shares = self.strategy.experimental_distribute_values_from_function(first_device_only)
            total = self.strategy.reduce(
                "SUM", self.strategy.run(tf.identity, (shares,)), axis=None
            )
            parts = tf.split(total, [leaves[i].shape.num_elements() for i in places])
            for i, part in zip(places, parts, strict=True):
                leaves[i] = tf.reshape(part, leaves[i].shape)
        return tf.nest.pack_sequence_as(nest, leaves)


def _stoppably(wait: Callable[[], Any]) -> Any:
    """Runs a wait that no signal can end in a thread, which a stop leaves behind."""
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(wait())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="all-reduce", daemon=True).start()
    while not concurrent.futures.wait([result], _SECS_BETWEEN_STOP_CHECKS).done:
        phases.check_stop()
    return result.result()
