"""Everything that a run keeps under its `root_dir`."""

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import events, run_files
from tfa_ext.run_folder import atomic
from tfa_ext.run_folder.checkpoints import FORMAT_VERSION, Checkpoints, Counters, Snapshot
from tfa_ext.run_folder.lock import HeldFolder
from tfa_ext.run_folder.policy_export import PolicyExporter
from tfa_ext.run_folder.replay_files import ReplayFiles
from tfa_ext.state import State
from tfa_ext.supervision import phases

_OUR_NAMES = (
    *(run_files.SUMMARY, run_files.METRICS, run_files.CONFIG),
    *("checkpoints", "policy", "best_policy", "train", "eval"),
)


def earlier_run(checkpoints: Checkpoints) -> Snapshot | None:
    """Returns the checkpoint to resume from. Refuses a folder with work that it cannot resume."""
    if checkpoints.exist():
        return checkpoints.latest()
    # A run's first write is its first checkpoint, so these are not from a run that died early.
    root = checkpoints.folder.parent
    taken = [
        name
        for name in _OUR_NAMES
        if (path := root / name).is_file()
        or (path.is_dir() and any(not p.name.endswith(".partial") for p in path.iterdir()))
    ]
    if taken:
        raise ConfigError(
            f"{root} holds {', '.join(taken)}, but no checkpoint to resume from. Nothing was "
            "changed. Choose a new --root_dir.",
            "train_eval.root_dir",
        )
    return None


class RunWriter(contextlib.ExitStack):
    """Makes the chief's every write, to wherever its folder is by then."""

    def __init__(
        self,
        folder: HeldFolder,
        checkpoints: Checkpoints,
        exporter: PolicyExporter,
        variables: State,
        settings: dict[str, str],
        keep: int,
        replay: ReplayFiles | None = None,
    ) -> None:
        super().__init__()
        self._replay = replay
        self._folder, self._checkpoints, self._exporter = folder, checkpoints, exporter
        self._variables, self._settings, self._keep = variables, settings, keep
        self._logged_steps = 0
        self._files = self.enter_context(contextlib.ExitStack())
        self._held_open: set[str] = set()
        best = checkpoints.best()
        self.best_return = best.counters.eval_return if best else None

    @property
    def root(self) -> Path:
        return self._folder.path

    def begin(self, counters: Counters, config_text: str) -> None:
        """Makes the folder match `counters`, dropping whatever was logged after them."""
        self._counters, self._config_text = counters, config_text
        if not self._checkpoints.exist():
            self._save_checkpoint()
        if self._replay:
            self._replay.begin(self.root)
        metrics = self.root / run_files.METRICS
        with atomic.writing(self.root):
            for leftover in self._checkpoints.folder.glob(".*.partial"):
                leftover.unlink()
            atomic.recover_folder(self.root / "best_policy")
            with atomic.atomic_file(metrics) as kept:
                for record in run_files.read_metrics(self.root):
                    if record["env_steps"] <= counters.env_steps:
                        kept.write(_line(record))
                        self._logged_steps = record["env_steps"]
            self._metrics = self._files.enter_context(metrics.open("a+b", buffering=0))
            writer = events.EventWriter(self.root, counters.env_steps)
            self._events = self._files.enter_context(writer)
            with atomic.atomic_file(self.root / events.SETTINGS_FILE) as file:
                file.write(events.settings_events(self._settings))
        atomic.write_text(self.root / run_files.CONFIG, config_text)
        # The first export traces. Doing it now keeps the save after Ctrl+C quick.
        self._write(lambda: self._exporter.export(self.root / "policy"))

    def log(self, record: Mapping[str, Any]) -> None:
        """Its files are open, so they go wherever the folder does."""
        if record["env_steps"] <= self._logged_steps:  # before this run was resumed
            return
        with atomic.writing(self.root / run_files.METRICS):
            line = _line(record)
            while line:
                line = line[self._metrics.write(line) :]
            self._events.write(record)

    def save(self) -> None:
        with phases.phase("save"):
            if replay := self._replay:
                self._write(lambda: replay.save(self.root, self._save_checkpoint))
            else:
                self._write(self._save_checkpoint)
            phases.poll()
            self._write(lambda: self._exporter.export(self.root / "policy"))

    def keep_up(self) -> None:
        """Call it after each rollout. It writes the new steps of a replay buffer."""
        if (replay := self._replay) and replay.is_behind:
            with phases.phase("save"):
                self._write(lambda: replay.catch_up(self.root))

    def keep_if_best(self) -> None:
        """Call it right after an evaluation."""
        score = self._counters.eval_return
        assert score is not None
        if self.best_return is None or score >= self.best_return:
            with phases.phase("save"):
                self._write(lambda: self._exporter.export(self.root / "best_policy"))
                self._write(lambda: self._checkpoints.save_best(self._snapshot()))
            self.best_return = score

    def summarize(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        content = {
            "format_version": FORMAT_VERSION,
            **summary,
            "best_eval_return": self.best_return,
        }
        text = json.dumps(content, indent=2) + "\n"
        self._write(lambda: atomic.write_text(self.root / run_files.SUMMARY, text))
        return content

    def _write(self, write: Callable[[], None]) -> None:
        self._follow()
        with self._unless_held_open():
            try:
                write()
            except atomic.WriteError:
                if not self._follow():  # else the folder went in the middle of the write
                    raise
                write()

    def _follow(self) -> bool:
        """Returns whether the folder has changed its place."""
        before, is_whole = self.root, self._folder.follow()
        self._checkpoints.folder = self.root / "checkpoints"
        if not is_whole:
            self._checkpoints, self.best_return = Checkpoints(self._checkpoints.folder), None
            with atomic.atomic_file(self.root / run_files.METRICS) as copy:
                self._metrics.seek(0)
                shutil.copyfileobj(self._metrics, copy)
            self._files.close()
            self.begin(self._counters, self._config_text)
        return self.root != before

    @contextlib.contextmanager
    def _unless_held_open(self) -> Iterator[None]:
        try:
            yield
        except atomic.HeldOpen as error:
            if str(error) not in self._held_open:
                self._held_open.add(str(error))
                console.warn(f"Warning: {error} Until then it stays as it is, and the run goes on.")

    def _save_checkpoint(self) -> None:
        self._checkpoints.save(self._snapshot(), self._keep)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._counters, self._settings, self._variables)


def _line(record: Mapping[str, Any]) -> bytes:
    """Strict JSON has no NaN or infinity, so those become null."""
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(strict, allow_nan=False).encode() + b"\n"
