"""The light process that outlasts the trainer, enforces its deadlines and owns the exit status."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import psutil

from tfa_ext.errors import ConfigError
from tfa_ext.supervision import status
from tfa_ext.supervision.monitor import TICK_SECS, Monitor
from tfa_ext.supervision.phases import Deadline
from tfa_ext.supervision.process import children, trainer, tree
from tfa_ext.supervision.process.signals import InterruptCounter
from tfa_ext.supervision.process.streams import warn_without_waiting as warn

SECS_TO_STOP = 4.3  # with the kill and the clearing up, 5 s in all
_SECS_TO_STOP_IN_START_UP = 0.5
_SECS_TO_EXIT = 2.0
_SECS_TO_DIE = 2.0
_FAST_TICK_SECS = 0.02
_LAST_CHECKPOINT = "The last checkpoint, if any, stands; the same command resumes from it."


class _Abort(NamedTuple):
    """An ending that the trainer did not choose, and so could not record."""

    exit_status: int
    message: str


def run_supervised(target: Callable[..., int], *args: Any) -> int:
    """Runs `target(*args)` in a child process, and returns the exit status for the command.

    That is what `target` returns; or 1 after a stall or a crash; or 128 plus the signal's number
    if it had to be killed after a signal. No descendant is left running.

    Call it from the main thread. `target` must be defined at module level, and `args` must pickle.
    """
    if status.slots[status.SUPERVISOR_PID]:
        raise ConfigError(
            "The script starts a run when it is imported, and the run's processes import it again. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    return _Supervisor().run(target, args)


class _Supervisor:
    """One supervised run."""

    def __init__(self) -> None:
        self._bystanders = set(tree.family(os.getpid()))
        self._signal = 0
        self._stop_deadline = Deadline(SECS_TO_STOP)
        self._end_now = False
        # Counted apart, because one Ctrl+C at a terminal reaches both processes.
        self._own_interrupts = InterruptCounter()
        self._trainer_interrupts = InterruptCounter()
        self._run: status.Board | None = None

    def run(self, target: Callable[..., int], args: tuple[Any, ...]) -> int:
        with contextlib.ExitStack() as stack:
            for number, handler in children.handle_stop_signals(self._on_own_signal).items():
                stack.callback(signal.signal, number, handler)
            children.adopt_orphans(True)
            stack.callback(children.adopt_orphans, False)
            child = trainer.start(target, args)
            self._run = child.run
            try:
                abort = self._watch(child)
            finally:
                self._end_all(child)
            if abort is None:
                return child.run.slots[status.EXIT_STATUS]
            _record(abort, child.run.read(status.Text.SUMMARY_PATH))
            warn(abort.message)
            return abort.exit_status

    def _on_own_signal(self, number: int, _: FrameType | None) -> None:
        self._on_signal(number, self._own_interrupts)

    def _on_signal(self, number: int, interrupts: InterruptCounter) -> None:
        if not self._signal:
            self._signal = number
            self._stop_deadline.reset()
        self._end_now |= interrupts.is_second(number)
        if self._run is not None:
            self._run.request_stop_for_signal(number)

    def _watch(self, child: trainer.Trainer) -> _Abort | None:
        """Returns None once the target has returned, or else why the run ends without that."""
        run, slots = child.run, child.run.slots
        monitor = Monitor(run, warn)
        exit_deadline = Deadline(_SECS_TO_EXIT)
        announced = False
        while child.process.poll() is None:
            if self._signal:
                run.request_stop_for_signal(self._signal)  # it may have come before the board
                if abort := self._overdue(run):
                    return None if slots[status.RETURNED] else abort
                if slots[status.UNDER_WAY] and not announced:
                    announced = True
                    warn("Stopping after a save. Ctrl+C again ends the run at once.")
            if slots[status.RETURNED]:
                if exit_deadline.expired():
                    return None
            else:
                exit_deadline.reset()
                if not self._signal and (failure := monitor.tick()):
                    return _Abort(1, f"Error: {failure} {_LAST_CHECKPOINT}")
            self._wait(child, _FAST_TICK_SECS if self._signal else TICK_SECS)
        return None if slots[status.RETURNED] else _crash(child)

    def _overdue(self, run: status.Board) -> _Abort | None:
        """Decides whether to stop waiting for a trainer that has been asked to stop."""
        exit_status = 128 + status.counts_as(self._signal)
        name = signal.Signals(self._signal).name
        if self._end_now:
            return _Abort(exit_status, f"Ended at once by a second Ctrl+C. {_LAST_CHECKPOINT}")
        if not run.slots[status.UNDER_WAY] and not run.slots[status.STOP_HEARD]:
            if self._stop_deadline.elapsed() >= _SECS_TO_STOP_IN_START_UP:
                return _Abort(
                    exit_status, f"Stopped by {name} during start-up, with nothing to save."
                )
        elif self._stop_deadline.expired():
            return _Abort(
                exit_status,
                f"The run was still in {run.phase} {SECS_TO_STOP:g} s after {name}{run.culprit}, "
                f"so it was killed. {_LAST_CHECKPOINT}",
            )
        return None

    def _wait(self, child: trainer.Trainer, seconds: float) -> None:
        """Sleeps until the trainer gets a signal or ends, or for `seconds`."""
        pipe = child.signals
        if pipe is None or pipe.closed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(seconds)
        elif select.select([pipe], [], [], seconds)[0]:
            numbers = pipe.read(64)
            if not numbers:
                pipe.close()
            for number in numbers:
                if number in children.STOP_SIGNALS:
                    self._on_signal(number, self._trainer_interrupts)

    def _end_all(self, child: trainer.Trainer) -> None:
        """Kills the trainer and all else that the run started, and waits for them to go."""
        deadline = Deadline(_SECS_TO_DIE)
        # Listed before the trainer dies: outside Linux its orphans cannot be found afterwards.
        left = self._descendants()
        while left and not deadline.expired():
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    process.kill()
            time.sleep(0.005)
            child.process.poll()
            left = {each for each in left | self._descendants() if not _reap(each, child)}
        if left:
            pids = ", ".join(str(process.pid) for process in left)
            warn(f"Warning: killed but not yet gone, perhaps stuck in a driver: pid {pids}.")
        if child.signals is not None:
            child.signals.close()

    def _descendants(self) -> set[psutil.Process]:
        found = set()
        for pid in tree.family(os.getpid(), without=self._bystanders)[1:]:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.add(psutil.Process(pid))
        return found


def _reap(process: psutil.Process, child: trainer.Trainer) -> bool:
    """Returns whether a process is gone, collecting it if it was left to this one."""
    if process.pid == child.process.pid:
        return child.process.poll() is not None
    try:
        process.wait(0)
    except psutil.TimeoutExpired:
        return False
    return True


def _crash(child: trainer.Trainer) -> _Abort:
    code = child.process.returncode
    if code >= 0:
        cause = "Something in it ended the process, perhaps an environment or a native library."
    elif sys.platform != "win32" and code == -signal.SIGKILL:
        cause = (
            "The system probably ran out of memory (the OOM killer). Set "
            "train_eval.memory_limit_gb, or lower --num_parallel_environments."
        )
    else:
        cause = "If native code crashed, the stacks above show where."
    what = f"{children.describe_exit(code)} in {child.run.phase}{child.run.culprit}"
    return _Abort(1, f"Error: The trainer {what}. {cause} {_LAST_CHECKPOINT}")


def _record(abort: _Abort, summary_path: str) -> None:
    """Puts the ending in the run's summary, if it has one yet, in one atomic step."""
    path = Path(summary_path)
    if not path.is_file() or status.holder(path.parent) not in (None, str(os.getpid())):
        return  # or the folder was moved, and another run has its path
    partial = path.with_name(f".{path.name}.partial")
    try:
        summary = json.loads(path.read_bytes())
        summary["status"] = "failed" if abort.exit_status == 1 else "interrupted"
        summary["error"] = abort.message.removeprefix("Error: ")
        partial.write_text(json.dumps(summary, indent=2) + "\n")
        partial.replace(path)
    except (OSError, ValueError) as error:
        warn(f"Warning: could not record this in {path}: {error}")
        with contextlib.suppress(OSError):
            partial.unlink()
