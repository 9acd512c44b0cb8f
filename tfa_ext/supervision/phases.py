"""Names what the run is doing, and tells the watchdog that it is still moving."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator

from tfa_ext.supervision import status
from tfa_ext.supervision.status import ENVIRONMENT, MOVED, NOBODY, STOP

_PATIENT_PHASES = frozenset({"start-up", "compile"})
_SHIELDED_PHASES = frozenset({"save", "close"})
_PHASES_WITH_NOTHING_TO_SAVE = _PATIENT_PHASES | {"reset"}
_LONGEST_GAP_AWAKE_SECS = 1.5


class StopRequested(BaseException):
    """The run should save and end. Like KeyboardInterrupt, it passes `except Exception`.

    `signal_number` is None when the memory guard asked for the stop.
    """

    def __init__(self, signal_number: int | None, reason: str) -> None:
        super().__init__(signal_number, reason)
        self.signal_number = signal_number
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class Deadline:
    """A time limit that counts only time awake. Check it at least once a second.

    A longer gap between two checks means that the machine slept or the process was suspended. It
    counts for a little, so that a deadline that is checked rarely still expires in the end.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.reset()

    def reset(self) -> None:
        """Starts counting again from zero."""
        self._elapsed = 0.0
        self._checked_at = time.monotonic()

    def elapsed(self) -> float:
        """Returns the seconds spent awake since the last reset."""
        now = time.monotonic()
        gap, self._checked_at = now - self._checked_at, now
        self._elapsed += gap if gap <= _LONGEST_GAP_AWAKE_SECS else min(1.0, self.seconds / 10)
        return self._elapsed

    def expired(self) -> bool:
        """Whether the time is up."""
        return self.elapsed() >= self.seconds


@dataclasses.dataclass
class _Ledger:
    """The phases that are open, innermost last, and the time charged to each name."""

    open: list[str] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    settled_at: float = 0.0

    def settle(self) -> None:
        now = time.perf_counter()
        if self.open:
            name = self.open[-1]
            self.seconds[name] = self.seconds.get(name, 0.0) + now - self.settled_at
        self.settled_at = now


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.ledger = _Ledger()


_thread = _PerThread()


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Runs the block as the named phase. Phases nest; entering or leaving one is progress."""
    ledger = _thread.ledger
    ledger.settle()
    depth = len(ledger.open)
    try:
        ledger.open.append(name)
        _publish(ledger.open)
        yield
    finally:
        ledger.settle()
        del ledger.open[depth:]
        _publish(ledger.open)


def phase_seconds() -> dict[str, float]:
    """Returns this thread's time in each phase since the run began, inner phases left out."""
    _thread.ledger.settle()
    return dict(_thread.ledger.seconds)


def restart_phases() -> None:
    """Zeroes `phase_seconds` for a new run, and puts the phases already open on its board."""
    ledger = _thread.ledger
    ledger.settle()
    ledger.seconds.clear()
    if ledger.open:
        _publish(ledger.open)


def poll(environment: int | None = None) -> None:
    """Reports progress, names the environment about to be waited for, and honours a stop."""
    slots = status.slots
    slots[MOVED] = 1
    slots[ENVIRONMENT] = NOBODY if environment is None else environment
    if slots[STOP]:
        check_stop()


def at_rollout_step(step: int, length: int) -> None:
    """Says how far a rollout is, for the heartbeat."""
    slots = status.slots
    slots[status.ROLLOUT_STEP], slots[status.ROLLOUT_LENGTH] = step, length * (step < length)


def suggest_workers() -> None:
    """Has the heartbeat of a slow rollout name `load_environment.num_workers`."""
    status.slots[status.COULD_USE_WORKERS] = 1


def waiting_for(index: int | None) -> None:
    """Names the environment to blame for a stall, without reporting progress."""
    status.slots[ENVIRONMENT] = NOBODY if index is None else index


def check_stop() -> None:
    """Raises StopRequested if a stop is pending, except while saving or closing."""
    slots = status.slots
    cause = slots[STOP]
    if not cause or slots[status.SHIELDED]:
        return
    slots[status.STOP_HEARD] = 1
    reason = status.current.read(status.Text.STOP_REASON)
    raise StopRequested(None if cause == status.FOR_MEMORY else cause, reason)


def stall_timeout() -> float:
    """Returns the seconds that a wait may last: the run's `train_eval.stall_timeout_secs`."""
    return status.current.stall_timeout


def _publish(names: list[str]) -> None:
    slots = status.slots
    slots[MOVED] = 1  # first, so that the old idle time never meets the new, shorter deadline
    slots[ENVIRONMENT] = NOBODY
    slots[status.PATIENT] = not _PATIENT_PHASES.isdisjoint(names)
    slots[status.SHIELDED] = not _SHIELDED_PHASES.isdisjoint(names)
    if not _PHASES_WITH_NOTHING_TO_SAVE.issuperset(names):
        slots[status.UNDER_WAY] = 1
    status.current.write(status.Text.PHASE, names[-1] if names else "")
    slots[status.PHASE_CHANGES] += 1
