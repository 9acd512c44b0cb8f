"""What the loop tells the other workers. With one worker, all of it does nothing."""

import io
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ext.compute.replicas import Replicas
from tfa_ext.run_folder import npy
from tfa_ext.state import State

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

    def take_chiefs_state(self, variables: State) -> None:
        """Gives every worker the chief's values, a block at a time, so no shared disk is needed."""
        if self.size == 1:
            return
        channel = _FromChief(self.bytes_from_chief)
        if self.is_chief:
            with io.BufferedWriter(channel, npy.BLOCK_BYTES) as sent:
                for name in sorted(variables):
                    npy.write(np.asarray(variables[name].numpy()), sent)
        else:
            received = io.BufferedReader(channel)
            for name in sorted(variables):
                npy.read_into(variables[name], received)

    def bytes_from_chief(self, data: bytes) -> bytes:
        """Gives every worker the chief's `data`."""
        if self.size == 1:
            return data
        size = int(self.total([len(data) * self.is_chief])[0])
        received = io.BytesIO()
        for start in range(0, size, npy.BLOCK_BYTES):
            count = min(npy.BLOCK_BYTES, size - start)
            block = data[start : start + count] if self.is_chief else b""
            words = np.frombuffer(block.ljust(-(-count // 8) * 8, b"\0"), np.int64)
            words = self._replicas.sum_over_workers(tf.constant(words)).numpy()
            if not self.is_chief:
                received.write(words.tobytes()[:count])
        return data if self.is_chief else received.getvalue()

    def chief_is_busy(self) -> None:
        """The chief calls this often during a long job, which keeps the others' deadlines off."""
        if self.size > 1 and time.monotonic() > self._last_sign + _SECS_BETWEEN_SIGNS_OF_LIFE:
            self.total([1.0])
            self._last_sign = time.monotonic()

    def wait_for_chief(self) -> None:
        """Returns when the chief calls it too."""
        while self.total([0.0])[0]:
            pass


class _FromChief(io.RawIOBase):
    """A stream that the chief writes and the other workers read."""

    def __init__(self, share: Callable[[bytes], bytes]) -> None:
        self._share, self._unread = share, io.BytesIO()

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return len(self._share(bytes(data[: npy.BLOCK_BYTES])))

    def readinto(self, buffer: Any) -> int:
        if count := self._unread.readinto(buffer):
            return count
        self._unread = io.BytesIO(self._share(b""))
        return self._unread.readinto(buffer)
