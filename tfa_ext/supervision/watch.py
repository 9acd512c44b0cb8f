"""Puts a run under the watchdog and the memory guard, in a script or under the supervisor."""

import _thread
import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tfa_ext import console
from tfa_ext.errors import TrainingError, check_float
from tfa_ext.supervision import phases, status
from tfa_ext.supervision.memory import limits
from tfa_ext.supervision.monitor import TICK_SECS, Monitor
from tfa_ext.supervision.process import children
from tfa_ext.supervision.process.signals import InterruptCounter
from tfa_ext.supervision.status import DEFAULT_STALL_TIMEOUT_SECS

_SECS_TO_HEAR_STOP = 3.0
_LONGEST_TIMEOUT_SECS = 1e12  # keeps the milliseconds within a slot of the board


class Watching:
    """Adjusts the watch that is in force."""

    def configure(
        self,
        *,
        stall_timeout_secs: float | None = None,
        memory_limit_gb: float | None = None,
        planned_peak_bytes: int | None = None,
    ) -> None:
        """Changes the settings that are given, and leaves the others.

        The memory guard starts once it has the planned peak, or else when start-up is over. It
        takes growth up to that peak for granted.
        """
        slots = status.slots
        slots[status.MOVED] = 1
        if stall_timeout_secs is not None:
            seconds = check_float(
                "train_eval.stall_timeout_secs", stall_timeout_secs, low_open=True
            )
            slots[status.STALL_MILLISECONDS] = math.ceil(min(seconds, _LONGEST_TIMEOUT_SECS) * 1000)
        if memory_limit_gb is not None:
            slots[status.LIMIT_BYTES] = limits.limit_in_bytes(memory_limit_gb)
        if planned_peak_bytes is not None:
            slots[status.PLANNED_BYTES] = int(planned_peak_bytes)

    def on_abort(self, summary_path: str | os.PathLike[str]) -> None:
        """Names the JSON file where the supervisor sets "status" and "error" after a kill."""
        status.current.write(status.Text.SUMMARY_PATH, os.path.abspath(summary_path))


@contextlib.contextmanager
def watch(
    stall_timeout_secs: float = DEFAULT_STALL_TIMEOUT_SECS, memory_limit_gb: float | None = None
) -> Iterator[Watching]:
    """Supervises the block.

    Under the command line's supervisor this only passes on the settings. Otherwise a thread does
    the watching, and on the main thread SIGINT and SIGTERM request a stop until the block ends.

    Raises:
        TrainingError: in the block, when it stalls.
        KeyboardInterrupt: in the block, on a second SIGINT or when a stop goes unheard.
    """
    with contextlib.ExitStack() as stack:
        if not status.slots[status.TRAINER_PID]:  # neither supervised nor inside another watch
            stack.enter_context(_InProcessHost())
        phases.restart_phases()
        watching = Watching()
        watching.configure(stall_timeout_secs=stall_timeout_secs, memory_limit_gb=memory_limit_gb)
        stack.callback(status.current.write, status.Text.SUMMARY_PATH, "")
        yield watching


class _InProcessHost:
    """Runs the monitor in a thread, and turns its verdicts into exceptions in the calling one."""

    def __init__(self) -> None:
        self._run = status.current
        self._training_thread = threading.get_ident()
        self._thread = threading.Thread(target=self._keep_watch, name="monitor", daemon=True)
        self._finished = threading.Event()
        self._replaced_handlers: dict[int, Any] = {}
        self._interrupts = InterruptCounter()
        self._to_raise: BaseException | None = None
        self._signal = 0

    def __enter__(self) -> None:
        self._run.reset()
        self._run.slots[status.TRAINER_PID] = os.getpid()
        self._thread.start()
        if threading.current_thread() is threading.main_thread():
            self._replaced_handlers = children.handle_stop_signals(self._on_signal)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        slots = self._run.slots
        try:
            self._finished.set()
            self._thread.join()
        finally:
            for number, handler in self._replaced_handlers.items():
                signal.signal(number, handler)
            heard, peak = slots[status.STOP_HEARD], slots[status.PEAK_BYTES]
            self._run.reset()
            slots[status.PEAK_BYTES] = peak
        if self._signal and not heard and error_type is None:
            signal.raise_signal(self._signal)  # too late for this run, so it is the caller's

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._run.slots[status.TRAINER_PID]:  # a fork inherited this handler
            signal.signal(number, self._replaced_handlers[number])
            signal.raise_signal(number)
            return
        error, self._to_raise = self._to_raise, None
        if error is not None:
            raise error
        self._signal = number
        self._run.request_stop_for_signal(number)
        if self._interrupts.is_second(number):
            raise KeyboardInterrupt

    def _keep_watch(self) -> None:
        monitor = Monitor(self._run, console.warn)
        slots = self._run.slots
        unheard = phases.Deadline(_SECS_TO_HEAR_STOP)
        while not self._finished.wait(TICK_SECS):
            if failure := monitor.tick():
                console.warn(failure)  # in case native code never lets the exception through
                self._fail(failure)
            if not self._signal or slots[status.STOP_HEARD] or slots[status.SHIELDED]:
                unheard.reset()
            elif unheard.expired():
                unheard.reset()
                self._raise_in_main_thread(KeyboardInterrupt())

    def _fail(self, message: str) -> None:
        if self._finished.is_set():
            return
        if signal.SIGINT in self._replaced_handlers:
            self._raise_in_main_thread(TrainingError(message))
            return

        # Another thread can be sent only a class, which it raises at its next bytecode.
        class Stalled(TrainingError):
            def __init__(self, *_: object) -> None:
                super().__init__(message)

        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._training_thread), ctypes.py_object(Stalled)
        )

    def _raise_in_main_thread(self, error: BaseException) -> None:
        """Goes through the signal handler, because a signal also ends a blocking system call."""
        self._to_raise = error
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:
            signal.pthread_kill(self._training_thread, signal.SIGINT)
