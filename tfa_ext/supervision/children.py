"""Ties a child process to its parent's life, and lets the watchdog see its stacks."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil

from tfa_ext.supervision import tree

# SIGURG is ignored by default, so it cannot harm a process that has not registered for it.
_STACKS_SIGNAL: int | None = getattr(signal, "SIGURG", None)
_STDERR = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PARENT_CHECK_SECS = 0.5

STOP_SIGNALS: tuple[int, ...] = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)


def prepare_child(parent_pid: int) -> None:
    """Sets up a worker. Call it first thing in the worker's main thread.

    The worker then dies with its parent, leaves stop signals to the parent (so end it with
    `kill`, not `terminate`), and prints its stacks on request or when it crashes.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    offer_stacks()
    from_main_thread = os.getpid() in tree.children_of_thread(parent_pid, parent_pid)
    die_with_parent(parent_pid, starting_thread_lasts=from_main_thread)


def offer_stacks() -> None:
    """Prints all stacks on `request_stacks` and on a crash. Neither needs the GIL."""
    faulthandler.enable(_STDERR, all_threads=True)
    if sys.platform != "win32" and _STACKS_SIGNAL is not None:
        faulthandler.register(_STACKS_SIGNAL, _STDERR, all_threads=True)


def request_stacks(pid: int) -> None:
    """Asks a process to print its stacks to stderr. One that never offered them is unharmed."""
    if _STACKS_SIGNAL is not None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, _STACKS_SIGNAL)


def offers_stacks(pid: int) -> bool:
    """Whether `request_stacks` may get an answer. Only Linux can rule a process out."""
    if _STACKS_SIGNAL is None or sys.platform != "linux":
        return _STACKS_SIGNAL is not None
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            caught = status.read().partition(b"SigCgt:")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    return not caught or bool(int(caught[0], 16) >> (_STACKS_SIGNAL - 1) & 1)


def die_with_parent(parent_pid: int, *, starting_thread_lasts: bool) -> None:
    """Ends this process when its parent ends, however that happens.

    Linux's parent-death signal fires when the *thread* that started this process ends, so it is
    used only if that thread lasts as long as the parent needs this process.
    """
    if sys.platform == "linux" and starting_thread_lasts and _prctl(_PR_SET_PDEATHSIG, 9):
        if os.getppid() != parent_pid:  # it died before the request
            os._exit(1)
        return
    _die_when_parent_pipe_closes()
    threading.Thread(target=_exit_after, args=(parent_pid,), name="parent", daemon=True).start()


def adopt_orphans(enabled: bool) -> None:
    """On Linux, makes orphaned descendants children of this process, so that it can find them."""
    if sys.platform == "linux":
        _prctl(_PR_SET_CHILD_SUBREAPER, enabled)


def missing_guards() -> list[str]:
    """Describes the guards that this platform lacks."""
    if sys.platform == "linux":
        return []
    missing = [
        "container limits are not read",
        "a process stuck in native code can outlive a parent that is killed",
    ]
    if _STACKS_SIGNAL is None:
        missing.append("a stall report has no stacks from other processes")
    return missing


def _prctl(option: int, value: int) -> bool:
    """Returns whether the kernel accepted the option. Some sandboxes do not."""
    return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0


def _die_when_parent_pipe_closes() -> None:
    """Has Linux send SIGKILL when the pipe that multiprocessing keeps to the parent closes."""
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent is not None:
        import fcntl

        pipe = parent.sentinel
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def _exit_after(parent_pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        if sys.platform == "win32":
            parent.wait()
        else:
            while os.getppid() == parent_pid:
                time.sleep(_PARENT_CHECK_SECS)
    os._exit(1)
