"""Tells a second Ctrl+C from an echo of the first."""

import signal
import time

# `timeout` and other wrappers pass on a signal that the process group has already received.
_ECHO_SECS = 0.05


class InterruptCounter:
    """Counts the interrupts that one process receives."""

    def __init__(self) -> None:
        self._first_at: float | None = None

    def is_second(self, number: int) -> bool:
        """Records a signal, and returns whether it is a deliberate repeat of SIGINT."""
        if number != signal.SIGINT:
            return False
        now = time.monotonic()
        if self._first_at is None:
            self._first_at = now
        return now - self._first_at > _ECHO_SECS
