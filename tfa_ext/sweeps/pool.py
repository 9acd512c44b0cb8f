"""Runs training commands side by side, each supervised, within its share of cores and memory."""

import collections
import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

from tfa_ext import console
from tfa_ext.supervision.memory import limits
from tfa_ext.supervision.phases import StopRequested
from tfa_ext.supervision.process import children

THREAD_SETTINGS = ("train_eval.num_threads", "load_environment.num_threads")
_TICK_SECS = 0.2
_BOOT = (
    "from tfa_ext.supervision.process import children; "
    "children.die_with_parent(int(sys.argv[1]), starting_thread_lasts=True); "
    "from tfa_ext.cli import main; main(sys.argv[2:])"
)


@dataclasses.dataclass(eq=False)
class Job:
    """`tfa-ext ARGUMENTS --root_dir=FOLDER`. Starting it again resumes it."""

    folder: Path
    arguments: Sequence[str]
    failure: str | None = None  # the cause, once it has ended badly
    shares: int = 1  # of the memory
    was_stopped: bool = False

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")


class Pool(contextlib.ExitStack):
    """Use it from the main thread. On leaving it, every run saves and stops.

    Args:
        size: How many runs go side by side.
        memory_bytes: What they may take together. A run whose plan does not fit in one share
            waits for more.
        threads: Of each run.
        thread_settings: Those that are set to `threads`.
    """

    def __init__(
        self,
        size: int,
        memory_bytes: int,
        threads: int,
        thread_settings: Sequence[str] = THREAD_SETTINGS,
    ) -> None:
        super().__init__()
        self._size, self._memory_bytes, self._threads = size, memory_bytes, threads
        self._thread_settings = thread_settings
        self._waiting: collections.deque[Job] = collections.deque()
        self._started: dict[Job, tuple[subprocess.Popen[bytes], int]] = {}  # and its log's start
        self._relayed: set[str] = set()
        self._signal = 0
        for number, handler in children.handle_stop_signals(self._on_signal).items():
            self.callback(signal.signal, number, handler)
        self.callback(self._stop_all)

    @property
    def running(self) -> list[Job]:
        return list(self._started)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._started)

    @property
    def has_room(self) -> bool:
        """Whether one more job would start at once."""
        return sum(job.shares for job in (*self._waiting, *self._started)) < self._size

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def stop(self, job: Job) -> None:
        """Has a running job save and end, or drops one that is waiting."""
        if job in self._waiting:
            self._waiting.remove(job)
        elif job in self._started and not job.was_stopped:
            # Not SIGINT: after a terminal's Ctrl+C, that would be the second one.
            self._started[job][0].terminate()
        job.was_stopped = True

    def tick(self) -> Iterator[Job]:
        """Starts what fits, waits a moment, and yields the jobs that have ended.

        Raises:
            StopRequested: After Ctrl+C or another stop signal.
        """
        while self._waiting and not self._signal:
            if sum(job.shares for job in (self._waiting[0], *self._started)) > self._size:
                break
            self._start(self._waiting.popleft())
        time.sleep(_TICK_SECS)
        ended = [job for job, (process, _) in self._started.items() if process.poll() is not None]
        if self._signal:  # after the poll, so that a run which got the same signal has not failed
            raise StopRequested(self._signal, f"received {signal.Signals(self._signal).name}")
        for job in ended:
            if self._conclude(job):
                yield job

    def _start(self, job: Job) -> None:
        gibibytes = self._memory_bytes * job.shares / self._size / 2**30
        share = {
            limits.LIMIT_SETTING: round(gibibytes, 2),
            **dict.fromkeys(self._thread_settings, self._threads),
        }
        job.log.parent.mkdir(parents=True, exist_ok=True)
        with job.log.open("ab") as log:
            start = log.tell()
            process = children.start_python(
                _BOOT,
                str(os.getpid()),
                *job.arguments,
                f"--root_dir={job.folder}",
                *(f"--gin_param={name}={value}" for name, value in share.items()),
                default_variables=dict.fromkeys(limits.THREAD_VARIABLES, str(self._threads)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._started[job] = process, start

    def _conclude(self, job: Job) -> bool:
        """Returns False if the job was put back to wait for more memory."""
        process, start = self._started.pop(job)
        output = job.log.read_bytes()[start:].decode(errors="replace")
        for line in re.findall(r"^(?:Warning|Notice): .*", output, re.M):
            gist = re.sub(r"\(.*\)", "", line)  # without the place, which names the trial
            is_of_the_share = line.startswith(f"Notice: {limits.LIMIT_SETTING} was")
            if gist not in self._relayed and not is_of_the_share:
                self._relayed.add(gist)
                console.warn(f"{line} [first in {job.log}]")
        if not process.returncode or job.was_stopped:
            return True
        if limits.DOES_NOT_FIT in output and job.shares < self._size:
            job.shares = min(2 * job.shares, self._size)
            self._waiting.appendleft(job)
            return False
        job.failure = _cause(output, process.returncode)
        return True

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._signal = self._signal or number

    def _stop_all(self) -> None:
        for job in self.running:
            self.stop(job)
        for process, _ in self._started.values():
            process.wait()  # its supervisor has a deadline


def _cause(output: str, exit_status: int) -> str:
    if found := re.findall(r"^(?:Error|Stopped): (.*)", output, re.M):
        return found[-1]
    last_line = output.strip().rpartition("\n")[2]  # of a traceback, the exception
    return f"The run {children.describe_exit(exit_status)}. Its last line was: {last_line}"
