"""Notices that a run is slow, and that it has stalled."""

from collections.abc import Callable

from tfa_ext.supervision import status
from tfa_ext.supervision.phases import Deadline

HEARTBEAT_SECS = 10.0
_LONGEST_HEARTBEAT_SECS = 60.0
_SLACK_SECS = 2.0  # lets a wait with its own deadline raise its more exact error first
_PATIENCE_FACTOR = 5
_MIN_PATIENCE_SECS = 120.0


class Watchdog:
    """Reads progress off the board. Call `check` at least once a second."""

    def __init__(self, run: status.Board, warn: Callable[[str], None]) -> None:
        self._run = run
        self._warn = warn
        self._idle = Deadline(run.stall_timeout)
        self._quiet = Deadline(HEARTBEAT_SECS)
        self._in_phase = Deadline(HEARTBEAT_SECS)
        self._phase_changes = 0
        self._has_suggested_workers = False

    def check(self) -> str | None:
        """Prints a heartbeat if one is due. Returns the error message if the run has stalled."""
        slots = self._run.slots
        self._idle.seconds = self._allowance()  # read before MOVED, which is written before it
        if slots[status.MOVED]:
            slots[status.MOVED] = 0
            self._idle.reset()
        changed_phase = slots[status.PHASE_CHANGES] != self._phase_changes
        if changed_phase:
            self._phase_changes = slots[status.PHASE_CHANGES]
            self._in_phase.reset()
        # Output is visible only under the supervisor. In a library a new phase stands in for it.
        if slots[status.PRINTED] or (changed_phase and not slots[status.SUPERVISOR_PID]):
            slots[status.PRINTED] = 0
            self._quiet = Deadline(HEARTBEAT_SECS)

        idle_secs, phase_secs = self._idle.elapsed(), self._in_phase.elapsed()
        if idle_secs >= self._idle.seconds + _SLACK_SECS:
            self._idle.reset()
            return (
                f"The run stalled in {self._run.phase}: no progress for {idle_secs:.0f} s"
                f"{self._run.culprit}. The stacks above show where. If it is only slow, raise "
                f"train_eval.stall_timeout_secs (now {self._run.stall_timeout:g})."
            )
        if self._quiet.expired():
            self._quiet = Deadline(min(2 * self._quiet.seconds, _LONGEST_HEARTBEAT_SECS))
            self._warn(self._heartbeat(idle_secs, phase_secs))
        return None

    def _allowance(self) -> float:
        slots, timeout = self._run.slots, self._run.stall_timeout
        if slots[status.PATIENT] and slots[status.ENVIRONMENT] == status.NOBODY:
            return max(_PATIENCE_FACTOR * timeout, _MIN_PATIENCE_SECS)
        return timeout

    def _heartbeat(self, idle_secs: float, phase_secs: float) -> str:
        if phase_secs < HEARTBEAT_SECS / 2:
            return f"still running, now in {self._run.phase}"
        line = f"still in {self._run.phase} after {phase_secs:.0f} s"
        # Loading and compiling report no progress while they work, so a short silence is no news.
        is_patient = self._idle.seconds > self._run.stall_timeout
        if idle_secs < (self._idle.seconds / 4 if is_patient else HEARTBEAT_SECS / 2):
            return line + self._rollout_news()
        return (
            f"{line}{self._run.culprit} (no progress for {idle_secs:.0f} s of the "
            f"{self._idle.seconds:g} s allowed)"
        )

    def _rollout_news(self) -> str:
        slots = self._run.slots
        if not (length := slots[status.ROLLOUT_LENGTH]):
            return ""
        news = f", at step {slots[status.ROLLOUT_STEP]:,} of a rollout of {length:,}"
        if slots[status.COULD_USE_WORKERS] and not self._has_suggested_workers:
            self._has_suggested_workers = True
            news += (
                ". The environments take turns on one core. To step them side by side, add "
                "--gin_param=\"load_environment.num_workers='auto'\""
            )
        return news
