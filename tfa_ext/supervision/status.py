"""The block of memory that the training code writes and the monitor reads.

It is private memory in library use, and shared with the supervisor on the command line. Numbers
are single aligned words, so neither side takes a lock and a stuck writer cannot block the reader.
"""

import enum
import mmap
import os
import signal
from pathlib import Path
from typing import Final

# Slots of `Board.slots`. Plain ints, because `poll` indexes with them at every environment step.
MOVED: Final = 0  # set on progress, cleared by the monitor
PRINTED: Final = 1  # set on output, cleared by the monitor
ENVIRONMENT: Final = 2  # index of the environment being waited for, or NOBODY
PHASE_CHANGES: Final = 3
PATIENT: Final = 4  # inside a phase with the long deadline
SHIELDED: Final = 5  # inside a phase that a stop does not cut short
UNDER_WAY: Final = 6  # start-up is over, so there may be work to save
STOP: Final = 7  # 0, a signal number or FOR_MEMORY
STOP_HEARD: Final = 8  # the training code has been told of the stop
STALL_MILLISECONDS: Final = 9
LIMIT_BYTES: Final = 10  # `train_eval.memory_limit_gb`, or 0
PLANNED_BYTES: Final = 11  # the planned peak, or 0
PEAK_BYTES: Final = 12
SUPERVISOR_PID: Final = 13  # 0 in library use
TRAINER_PID: Final = 14  # 0 when nothing is being watched
RETURNED: Final = 15  # the supervised function has returned EXIT_STATUS
EXIT_STATUS: Final = 16
ROLLOUT_STEP: Final = 17  # steps that each environment has taken in this rollout
ROLLOUT_LENGTH: Final = 18  # 0 outside a rollout
COULD_USE_WORKERS: Final = 19  # several environments are stepped in turn, with cores to spare

NOBODY: Final = -1
FOR_MEMORY: Final = -1

DEFAULT_STALL_TIMEOUT_SECS: Final = 120.0
PID_FILE: Final = ".pid"  # in a run folder: the `run_pid` of the last run to lock it
SIZE: Final = 8192
_SLOT_BYTES: Final = 256


class Text(enum.Enum):
    """The text fields, as byte ranges."""

    PHASE = (_SLOT_BYTES, 384)
    STOP_REASON = (384, 2048)
    SUMMARY_PATH = (2048, SIZE)


class Board:
    """Numbers and short texts over `SIZE` bytes of memory."""

    def __init__(self, memory: bytearray | mmap.mmap) -> None:
        self._bytes = memoryview(memory)[:SIZE]
        self.slots = self._bytes[:_SLOT_BYTES].cast("q")

    def reset(self) -> None:
        """Returns to the state at the start of a run."""
        self._bytes[:] = bytes(SIZE)
        self.slots[ENVIRONMENT] = NOBODY
        self.slots[PATIENT] = 1
        self.slots[STALL_MILLISECONDS] = int(DEFAULT_STALL_TIMEOUT_SECS * 1000)
        self.write(Text.PHASE, "start-up")

    def write(self, field: Text, text: str) -> None:
        """Stores `text`, cut to fit."""
        start, end = field.value
        data = text.encode(errors="surrogateescape")[: end - start]
        self._bytes[start:end] = data.ljust(end - start, b"\0")

    def read(self, field: Text) -> str:
        """Returns the stored text."""
        start, end = field.value
        return bytes(self._bytes[start:end]).partition(b"\0")[0].decode(errors="surrogateescape")

    def request_stop(self, cause: int, reason: str) -> None:
        """Makes the next `poll` raise. The first request stands."""
        if not self.slots[STOP]:
            self.write(Text.STOP_REASON, reason)
            self.slots[STOP] = cause

    def request_stop_for_signal(self, number: int) -> None:
        """Requests a stop on behalf of a signal."""
        self.request_stop(counts_as(number), f"received {signal.Signals(number).name}")

    def name_process(self, pid: int) -> str:
        """Returns a process's role in the run, and its id."""
        roles = {
            self.slots[SUPERVISOR_PID]: "the supervisor",
            self.slots[TRAINER_PID]: "the trainer",
        }
        return f"{roles.get(pid, 'a worker')} (pid {pid})"

    @property
    def phase(self) -> str:
        """The innermost open phase, for a message."""
        return self.read(Text.PHASE) or "code between phases"

    @property
    def culprit(self) -> str:
        """A clause that names the environment being waited for, or nothing."""
        index = self.slots[ENVIRONMENT]
        return "" if index == NOBODY else f", waiting for environment {index}"

    @property
    def stall_timeout(self) -> float:
        """Seconds that an ordinary phase may go without progress."""
        return self.slots[STALL_MILLISECONDS] / 1000

    @property
    def limit_gb(self) -> float | None:
        """The run's `train_eval.memory_limit_gb`."""
        return self.slots[LIMIT_BYTES] / 2**30 or None

    @property
    def run_pid(self) -> int:
        """The process at the root of the run: the one that the user started."""
        return self.slots[SUPERVISOR_PID] or os.getpid()


current = Board(bytearray(SIZE))
current.reset()
slots = current.slots  # saves `poll` a look-up


def use(board: Board) -> None:
    """Makes `board` the one that this process writes."""
    global current, slots
    current, slots = board, board.slots


def counts_as(signal_number: int | None) -> int:
    """In an exit status, any stop signal but SIGINT counts as SIGTERM."""
    return signal.SIGINT if signal_number == signal.SIGINT else signal.SIGTERM


def holder(folder: Path) -> str | None:
    """The pid of the last run to lock `folder`, if it can be read."""
    try:
        return (folder / PID_FILE).read_text(errors="replace")
    except OSError:
        return None
