"""Sends requests to worker processes, and waits for their replies without ever hanging."""

import contextlib
import selectors
import subprocess
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from tfa_ext import errors
from tfa_ext.environments.workers import launch
from tfa_ext.supervision import phases
from tfa_ext.supervision.process import children

_SLICE_SECS = 0.05
_IMPORT_SECS = 120.0  # The least that a worker gets to start Python and import its environment.
_GRACE_SECS = 1.0  # For a worker to close and exit before it is killed.
_STACKS_SECS = 0.2


class _Worker:
    """The trainer's view of one worker process."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices
        self.process, self.channel, self.whereabouts = launch.start()
        self.moves = 0
        self.deadline = phases.Deadline(0)

    def restart_deadline(self) -> None:
        self.moves = self.whereabouts.moves
        self.deadline.seconds = max(phases.stall_timeout(), 0 if self.moves else _IMPORT_SECS)
        self.deadline.reset()

    def culprit(self) -> str:
        """Names the environment that the worker is in, or else all that it holds."""
        if self.whereabouts.index is not None:
            return f"Environment {self.whereabouts.index}"
        first, last = self.indices[0], self.indices[-1]
        held = f"environment {first}" if first == last else f"environments {first} to {last}"
        return f"The worker for {held}"

    def wait(self, seconds: float) -> int | None:
        """Returns the exit status, or None if the worker is still running after `seconds`."""
        try:
            return self.process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            return None


class Processes:
    """Worker processes, one for each list of environment indices. Any failure ends them all."""

    def __init__(self, shares: Sequence[Sequence[int]]) -> None:
        self._workers: list[_Worker] = []
        self.is_busy = False
        self._selector = selectors.DefaultSelector()
        self.dismiss = weakref.finalize(self, _dismiss, self._workers, self._selector)
        try:
            for indices in shares:
                self._workers.append(_Worker(indices))
        except OSError as error:
            self.dismiss()
            raise errors.TrainingError(
                f"A worker could not be started: {error}. Lower load_environment.num_workers."
            ) from error

    def ask(self, command: str, arguments: Sequence[Any], when: str) -> list[Any]:
        self.send(command, arguments)
        return self.receive(when)

    def send(self, command: str, arguments: Sequence[Any]) -> None:
        """Gives each worker its argument, without waiting."""
        with self._ending_on_failure():
            self.is_busy = True
            for worker, argument in zip(self._workers, arguments, strict=True):
                self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
                with contextlib.suppress(ConnectionError):  # Reading will find out why.
                    worker.channel.send((command, argument))

    def receive(self, when: str) -> list[Any]:
        """Waits for each worker's result. Errors say `when`."""
        results: dict[_Worker, Any] = {}
        with self._ending_on_failure():
            for worker in self._workers:
                worker.restart_deadline()
            self._collect(results, when)
        self.is_busy = False
        phases.poll()
        return [results[worker] for worker in self._workers]

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        if not self.dismiss.alive:
            raise errors.TrainingError(
                "This environment's workers ended after an error or an interrupt. Load it again."
            )
        try:
            yield
        except BaseException:
            self.dismiss()
            raise

    def _collect(self, results: dict[_Worker, Any], when: str) -> None:
        busy = list(self._workers)
        next_check = time.monotonic() + _SLICE_SECS
        while busy:
            all_sent = True
            for worker in busy:
                with contextlib.suppress(ConnectionError):  # Reading will find out why.
                    all_sent &= worker.channel.flush()
            ready = [key.data for key, _ in self._selector.select(_SLICE_SECS * all_sent or 0.001)]
            is_time_to_check = time.monotonic() >= next_check
            # A dead worker's socket stays open if a process that it forked still holds it.
            dead = [w for w in busy if w.process.poll() is not None] if is_time_to_check else []
            for worker in dict.fromkeys(ready + dead):
                reply = _receive(worker, when, is_dead=worker in dead)
                if reply is not None:
                    results[worker] = reply[1]
                    busy.remove(worker)
                    self._selector.unregister(worker.channel.socket)
            if is_time_to_check and busy:
                _check_progress(busy, when)
                next_check = time.monotonic() + _SLICE_SECS


def _receive(worker: _Worker, when: str, is_dead: bool) -> tuple[bool, Any] | None:
    """Returns the worker's reply if it is complete and good. Raises if the worker has failed."""
    try:
        reply = worker.channel.receive()
    except ConnectionError:
        reply, is_dead = None, True
    if reply is None and is_dead:
        raise errors.TrainingError(
            f"{worker.culprit()} died {when}: its process {_ending(worker.wait(_GRACE_SECS))}."
        )
    if reply is None or reply[0]:
        return reply
    if isinstance(reply[1], errors.Error):
        raise reply[1]
    raise errors.TrainingError(f"{worker.culprit()} raised an exception {when}:\n{reply[1]}")


def _ending(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    ending = children.describe_exit(code)
    hint = ", which is often the system running out of memory" if "SIGKILL" in ending else ""
    return ending + hint


def _check_progress(busy: Sequence[_Worker], when: str) -> None:
    """Passes the workers' progress on to the watchdog, and raises if one has stalled."""
    for worker in busy:
        if worker.whereabouts.moves != worker.moves:
            worker.restart_deadline()
            phases.poll()
        elif not worker.moves:
            phases.poll()  # Imports have their own, longer deadline.
    slowest = max(busy, key=lambda worker: worker.deadline.elapsed() - worker.deadline.seconds)
    phases.waiting_for(slowest.whereabouts.index)
    phases.check_stop()
    if slowest.deadline.expired():
        children.request_stacks(slowest.process.pid)
        time.sleep(_STACKS_SECS)
        error = errors.TrainingError(
            f"{slowest.culprit()} is stuck {when}: it has made no progress for "
            f"{slowest.deadline.seconds:g} s. If it is only slow, raise "
            "train_eval.stall_timeout_secs."
        )
        launch.kill(slowest.process)
        raise error


def _dismiss(workers: Sequence[_Worker], selector: selectors.BaseSelector) -> None:
    """Gives the workers a moment to close their environments, and then kills what is left."""
    try:
        for worker in workers:
            with contextlib.suppress(ConnectionError):  # It has gone already.
                worker.channel.send(("close", None))
        end = time.monotonic() + _GRACE_SECS
        for worker in workers:
            worker.wait(end - time.monotonic())
    finally:
        selector.close()
        for worker in workers:
            launch.kill(worker.process)
            worker.channel.socket.close()
        for worker in workers:
            worker.wait(_GRACE_SECS)
