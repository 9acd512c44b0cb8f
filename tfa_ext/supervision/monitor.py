"""The watchdog and the memory guard together, as run by the supervisor or by a thread."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

import psutil

from tfa_ext.supervision import status
from tfa_ext.supervision.memory.guard import MemoryGuard
from tfa_ext.supervision.phases import Deadline
from tfa_ext.supervision.process import children, tree
from tfa_ext.supervision.watchdog import Watchdog

TICK_SECS = 0.25
_STACKS_SECS = 2.0  # for all processes together
_SECS_TO_PRINT_STACKS = 0.05


class Monitor:
    """Judges a run from its board. Its host calls `tick` every TICK_SECS and acts on the result."""

    def __init__(self, run: status.Board, warn: Callable[[str], None]) -> None:
        self._run = run
        self._warn = warn
        self._watchdog = Watchdog(run, warn)
        self._memory_guard = MemoryGuard(run, warn)
        if missing := children.missing_guards():
            warn(f"Note: on this platform {'; '.join(missing)}.")

    def tick(self) -> str | None:
        """Returns the error message if the run must be ended by force, having printed stacks."""
        failure = self._watchdog.check() or self._memory_guard.check()
        if failure:
            self._print_stacks()
        return failure

    def _print_stacks(self) -> None:
        deadline = Deadline(_STACKS_SECS)
        for pid in tree.family(self._run.run_pid):
            name = self._run.name_process(pid)
            if pid == os.getpid():
                if pid == self._run.slots[status.TRAINER_PID]:
                    self._warn(f"Stacks of {name}:\n{_other_threads_stacks()}")
            elif _is_suspended(pid):
                self._warn(f"No stacks from {name}: it is suspended.")
            elif children.offers_stacks(pid):
                self._warn(f"Stacks of {name}:")
                children.request_stacks(pid)
                # One at a time, so that they do not interleave.
                while children.stacks_pending(pid) and not deadline.expired():
                    time.sleep(0.01)
                time.sleep(0.005 if deadline.expired() else _SECS_TO_PRINT_STACKS)
        time.sleep(4 * _SECS_TO_PRINT_STACKS)


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except (psutil.NoSuchProcess, psutil.AccessDenied):
        return False


def _other_threads_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n"
        + "".join(traceback.format_stack(frame))
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
