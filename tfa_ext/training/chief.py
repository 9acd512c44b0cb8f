"""What the loop tells the other workers. With one worker, all of it does nothing."""

import io
import time
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfa_ext.compute.replicas import Replicas
from tfa_ext.run_folder import checkpoints
from tfa_ext.run_folder.checkpoints import Snapshot

_SECS_BETWEEN_SIGNS_OF_LIFE = 0.5


class Workers:
    """Every worker must make the same calls in the same order."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        with strategy.scope():
            self._replicas = replicas = Replicas()
        self.size = replicas.num_workers
        self.index = replicas.worker_index
        self.is_chief = self.index == 0
        self._last_sign = 0.0

    def total(self, values: Sequence[float]) -> list[float]:
        """Adds each value up over the workers."""
        if self.size == 1:
            return list(values)
        return self._replicas.sum_over_workers(tf.constant(values, tf.float64)).numpy().tolist()

    def highest(self, value: float | None) -> float | None:
        """The highest value that any worker has."""
        slots = np.zeros((2, self.size))
        if value is not None:
            slots[:, self.index] = value, 1
        values, is_given = np.reshape(self.total(slots.ravel().tolist()), slots.shape)
        return max(values[is_given > 0].tolist(), default=None)

    def from_chief(self, snapshot: Snapshot | None) -> Snapshot:
        """Gives every worker the chief's snapshot, so that no shared disk is needed."""
        if self.size == 1 and snapshot is not None:
            return snapshot
        buffer = io.BytesIO()
        if snapshot is not None:
            checkpoints.serialize(snapshot, buffer)
        return checkpoints.deserialize(io.BytesIO(self.bytes_from_chief(buffer.getvalue())))

    def bytes_from_chief(self, data: bytes) -> bytes:
        """Gives every worker the chief's `data`."""
        data = data if self.is_chief else b""
        size = int(self.total([len(data)])[0])
        if self.size == 1 or not size:
            return data
        words = np.frombuffer(data.ljust(-(-size // 8) * 8, b"\0"), np.int64)
        return self._replicas.sum_over_workers(tf.constant(words)).numpy().tobytes()[:size]

    def chief_is_busy(self) -> None:
        """The chief calls this often during a long job, which keeps the others' deadlines off."""
        if self.size > 1 and time.monotonic() > self._last_sign + _SECS_BETWEEN_SIGNS_OF_LIFE:
            self.total([1.0])
            self._last_sign = time.monotonic()

    def wait_for_chief(self) -> None:
        """Returns when the chief calls it too."""
        while self.total([0.0])[0]:
            pass
