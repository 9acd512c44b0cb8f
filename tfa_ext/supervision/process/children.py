"""Sets up child processes: their signals, their stacks, and their death with the parent."""

import contextlib
import ctypes
import faulthandler
import multiprocessing.spawn
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import psutil

from tfa_ext.supervision.process import tree

# SIGURG is ignored by default, so it cannot harm a process that has not registered for it.
_STACKS_SIGNAL: int | None = getattr(signal, "SIGURG", None)
_STDERR = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PARENT_CHECK_SECS = 0.5


def _signals(*names: str) -> tuple[int, ...]:
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


_WARNINGS = _signals("SIGUSR1", "SIGUSR2", "SIGXCPU")  # that a scheduler's time is nearly up
STOP_SIGNALS = _signals("SIGINT", "SIGTERM", "SIGHUP") + _WARNINGS


def prepare_child(parent_pid: int) -> None:
    """Sets up a worker. Call it first thing in the worker's main thread.

    The worker then dies with its parent, leaves stop signals to the parent (so end it with
    `kill`, not `terminate`), and prints its stacks on request or when it crashes.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    release_stop_signals()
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
    return _STACKS_SIGNAL is not None and _has_stacks_signal(pid, b"SigCgt:") is not False


def stacks_pending(pid: int) -> bool:
    """Whether a process is known not to have acted on `request_stacks` yet."""
    return _has_stacks_signal(pid, b"ShdPnd:") is True


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """Children started in this block get no stop signal until they are ready for it.

    Without it, Ctrl+C makes a child that is still importing print a KeyboardInterrupt traceback.
    """
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def release_stop_signals() -> None:
    """Ends the effect of `stop_signals_held` in the child."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Installs `handler` for the stop signals, and returns the handlers that it replaced."""
    replaced = {}
    for number in STOP_SIGNALS:
        before = signal.getsignal(number)
        under_nohup = before == signal.SIG_IGN and number not in (signal.SIGINT, signal.SIGTERM)
        is_taken = number in _WARNINGS and before != signal.SIG_DFL
        if before is not None and not (under_nohup or is_taken):  # None, a C handler, cannot return
            replaced[number] = signal.signal(number, handler)
    return replaced


def start_python(
    code: str, *args: str, default_variables: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[bytes]":
    """Runs `code` in a new interpreter with this one's flags and `sys.path`.

    `options` go to Popen. The code finds `os` and `sys` imported, and `args` in `sys.argv[1:]`.
    """
    interpreter = multiprocessing.spawn.get_command_line()[:-3]  # without its own `-c` program
    preamble = "import os, sys; sys.path[:] = os.environ.pop('TFA_EXT_PATH').split(os.pathsep); "
    path = os.pathsep.join(map(str, sys.path))
    environment = {**(default_variables or {}), **os.environ, "TFA_EXT_PATH": path}
    if sys.platform == "win32":
        # A virtual environment's python.exe is a launcher, with another process id than the child.
        interpreter[0], environment["__PYVENV_LAUNCHER__"] = sys._base_executable, sys.executable
    command = [*map(os.fsdecode, interpreter), "-c", preamble + code, *args]
    return subprocess.Popen(command, env=environment, **options)


def describe_exit(returncode: int) -> str:
    """Returns how a process ended, such as `was killed by SIGSEGV`."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {int(member): member.name for member in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"


def die_with_parent(parent_pid: int, *, starting_thread_lasts: bool) -> None:
    """Ends this process when its parent ends, however that happens.

    Linux's parent-death signal fires when the *thread* that started this process ends, so it is
    used only if that thread lasts as long as the parent needs this process. Otherwise a thread
    keeps watch, which needs the GIL.
    """
    if (
        sys.platform == "linux"
        and starting_thread_lasts
        and _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    ):
        if os.getppid() != parent_pid:  # it died before the request
            os._exit(1)
        return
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


def _has_stacks_signal(pid: int, key: bytes) -> bool | None:
    """Looks in one of the signal sets that Linux shows for a process. None if there is none."""
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            words = status.read().partition(key)[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    if not words or _STACKS_SIGNAL is None:
        return None
    return bool(int(words[0], 16) >> (_STACKS_SIGNAL - 1) & 1)


def _prctl(option: int, value: int) -> bool:
    """Returns whether the kernel accepted the option. Some sandboxes do not."""
    return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0


def _exit_after(parent_pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        if sys.platform == "win32":
            parent.wait()
        else:
            while os.getppid() == parent_pid:
                time.sleep(_PARENT_CHECK_SECS)
    os._exit(1)
