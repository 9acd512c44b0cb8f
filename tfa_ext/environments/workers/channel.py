"""What joins the trainer to a worker: a socket for messages, and a shared note of its progress."""

import mmap
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")


class Channel:
    """Whole messages over a socket. On a non-blocking socket, no method ever waits."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unsent = bytearray()
        self._incoming = bytearray(_LENGTH.size)
        self._received = 0
        self._has_length = False

    def send(self, message: Any) -> None:
        """Queues a message, and sends as much of it as the socket takes."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(data))
        self._unsent += data
        self.flush()

    def flush(self) -> bool:
        """Sends more of what is queued, and returns whether all of it has gone."""
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            return False
        return True

    def receive(self) -> Any:
        """Returns the next message, or None if it has not fully arrived."""
        while True:
            try:
                count = self.socket.recv_into(memoryview(self._incoming)[self._received :])
            except BlockingIOError:
                return None
            if not count:
                raise ConnectionResetError("The other end has closed.")
            self._received += count
            if self._received < len(self._incoming):
                continue
            data, is_message = self._incoming, self._has_length
            self._incoming = bytearray(_LENGTH.size if is_message else _LENGTH.unpack(data)[0])
            self._received, self._has_length = 0, not is_message
            if is_message:
                return pickle.loads(data)


class Whereabouts:
    """Which environment a worker is in. The trainer can read it even if the worker has died."""

    SIZE = 16

    def __init__(self, memory: mmap.mmap) -> None:
        self._slots = memoryview(memory).cast("q")

    def poll(self, index: int | None) -> None:
        """In the worker: notes that it has moved on to this environment, or to none."""
        self._slots[0] = 0 if index is None else index + 1
        self._slots[1] += 1

    @property
    def index(self) -> int | None:
        slot = self._slots[0]
        return slot - 1 if slot else None

    @property
    def moves(self) -> int:
        """How often the worker has moved on. Zero while it is still importing."""
        return self._slots[1]
