"""Keeps a closed or blocked output stream from crashing or hanging a supervised run."""

import errno
import io
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO

from tfa_ext import console
from tfa_ext.supervision import status

_BLOCKED_SECS = 0.2
_SIGPIPE = getattr(signal, "SIGPIPE", signal.SIGTERM)


class TrainerStream:
    """Stands in for the trainer's stdout or stderr.

    It tells the watchdog of each write, so that heartbeats fill only silences. When the reader
    has gone, as with `| head`, it discards further output and asks the run to save and stop.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        status.slots[status.PRINTED] = 1
        self._guard(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._guard(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _guard(self, operation: Callable[..., object], *args: str) -> None:
        try:
            operation(*args)
        except OSError as error:
            if not _reader_has_gone(error):
                raise
            _discard_output(self._stream)
            if error.errno != errno.EIO:  # a lost terminal is for SIGHUP, or nohup, to decide
                status.current.request_stop(_SIGPIPE, "the output pipe was closed")


def warn_without_waiting(text: str) -> None:
    """Prints a line for the supervisor, which must go on even if stderr cannot take it."""
    try:
        if _is_writable(sys.stderr):
            console.warn(text)
    except OSError as error:
        if not _reader_has_gone(error) and error.errno != errno.ENOSPC:
            raise
        _discard_output(sys.stderr)


def _is_writable(stream: TextIO) -> bool:
    if sys.platform == "win32":  # it can wait only on sockets
        return True
    try:
        return bool(select.select([], [stream], [], _BLOCKED_SECS)[1])
    except io.UnsupportedOperation:  # not a file, so it cannot block
        return True


def _reader_has_gone(error: OSError) -> bool:
    # EIO comes from a terminal that hung up, and EINVAL from a closed pipe on Windows.
    return error.errno in (errno.EPIPE, errno.EIO, errno.EINVAL)


def _discard_output(stream: TextIO) -> None:
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), stream.fileno())
