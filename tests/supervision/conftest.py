"""Fixtures for the supervision tests."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import tfa_ext
from tfa_ext.supervision import status

PATIENCE_SECS = 60  # only a broken test waits this long


class Run:
    """One of `supervised_targets`, in a process group of its own."""

    def __init__(self, mode, target, folder, stdout):
        self.folder = folder
        self.trainer_pid = None
        self._family = []
        (folder / "tmp").mkdir()
        script = Path(__file__).with_name("supervised_targets.py")
        paths = {"PYTHONPATH": str(Path(tfa_ext.__file__).parents[1]), "TMPDIR": f"{folder}/tmp"}
        with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
            self.process = subprocess.Popen(
                [sys.executable, script, mode, target, folder],
                stdout=stdout or out,
                stderr=err,
                env=os.environ | paths,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # undoes nohup
            )
        self.pid = self.process.pid

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def saved(self):
        return (self.folder / "saved").exists()

    def until(self, condition):
        give_up_at = time.monotonic() + PATIENCE_SECS
        while not condition():
            assert time.monotonic() < give_up_at, self.err
            time.sleep(0.02)

    def ready(self):
        self.until(lambda: "ready" in self.out and self.out.endswith("\n"))
        self.trainer_pid = int(self.out.split()[1])
        self._family = psutil.Process(self.pid).children(recursive=True)
        return self

    def send(self, number, to="group"):
        os.kill(
            {"group": -self.pid, "supervisor": self.pid, "trainer": self.trainer_pid}[to], number
        )

    def wait(self):
        return self.process.wait(PATIENCE_SECS)

    def survivors(self):
        alive = []
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


@pytest.fixture
def start(tmp_path):
    """Starts a target, and kills whatever is left of it after the test."""
    if sys.platform != "linux":
        pytest.skip("tests guards that only Linux has")
    runs = []

    def start_run(target, mode="supervised", stdout=None):
        runs.append(Run(mode, target, tmp_path, stdout))
        return runs[-1]

    yield start_run
    for run in runs:
        if run.process.poll() is None or run.survivors():
            os.killpg(run.pid, signal.SIGKILL)
        run.wait()


@pytest.fixture
def run_board():
    """A fresh board in place of this process's own."""
    before = status.current
    status.use(status.Board(bytearray(status.SIZE)))
    status.current.reset()
    yield status.current
    status.use(before)


@pytest.fixture
def clock(monkeypatch):
    """Stops `time.monotonic` for this thread. Call the result to move it on."""
    real, thread, now = time.monotonic, threading.get_ident(), [10_000.0]
    monkeypatch.setattr(
        time, "monotonic", lambda: now[0] if threading.get_ident() == thread else real()
    )

    def advance(seconds):
        now[0] += seconds

    return advance
