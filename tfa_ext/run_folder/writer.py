"""Everything that a run keeps under its `root_dir`."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfa_ext.agents.algorithm import Algorithm
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import run_files
from tfa_ext.reporting.events import EventWriter
from tfa_ext.run_folder import atomic
from tfa_ext.run_folder.checkpoints import FORMAT_VERSION, Checkpoints, Counters, Snapshot
from tfa_ext.run_folder.policy_export import PolicyExporter
from tfa_ext.supervision import phases

_OUR_NAMES = (
    *(run_files.SUMMARY, run_files.METRICS, run_files.CONFIG),
    *("checkpoints", "policy", "best_policy", "train", "eval"),
)


class RunFolder:
    """Reads nothing and writes nothing until asked. The caller holds the folder's lock."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.checkpoints = Checkpoints(root / "checkpoints")

    def earlier_run(self) -> Snapshot | None:
        """Returns the checkpoint to resume from. Refuses a folder with work it cannot resume."""
        if self.checkpoints.exist():
            return self.checkpoints.latest()
        # A run's first write is its first checkpoint, so these are not from a run that died early.
        taken = [
            name
            for name in _OUR_NAMES
            if (path := self.root / name).is_file()
            or (path.is_dir() and any(not p.name.endswith(".partial") for p in path.iterdir()))
        ]
        if taken:
            raise ConfigError(
                f"{self.root} holds {', '.join(taken)}, but no checkpoint to resume from. Nothing "
                "was changed. Choose a new --root_dir.",
                "train_eval.root_dir",
            )
        return None

    @contextlib.contextmanager
    def writer(
        self, algorithm: Algorithm, settings: dict[str, str], keep: int
    ) -> Iterator["RunWriter"]:
        with contextlib.ExitStack() as files:
            yield RunWriter(self, algorithm, settings, keep, files)


class RunWriter:
    """The chief's pen."""

    def __init__(
        self,
        folder: RunFolder,
        algorithm: Algorithm,
        settings: dict[str, str],
        keep: int,
        files: contextlib.ExitStack,
    ) -> None:
        self._root, self._checkpoints = folder.root, folder.checkpoints
        self._variables, self._settings, self._keep = algorithm.state_variables(), settings, keep
        self._exporter = PolicyExporter(algorithm.policy("greedy"))
        self._files = files
        self._logged_steps = 0
        best = self._checkpoints.best()
        self.best_return = best.counters.eval_return if best else None

    def begin(self, counters: Counters, config_text: str) -> None:
        """Makes the folder match `counters`, dropping whatever was logged after them."""
        if not self._checkpoints.exist():
            self._checkpoints.save(self._snapshot(counters), self._keep)
        metrics = self._root / run_files.METRICS
        with atomic.writing(self._root):
            for leftover in self._checkpoints.folder.glob(".*.partial"):
                leftover.unlink()
            atomic.recover_folder(self._root / "best_policy")
            with atomic.atomic_file(metrics) as kept:
                for record in run_files.read_metrics(self._root):
                    if record["env_steps"] <= counters.env_steps:
                        kept.write(_line(record))
                        self._logged_steps = record["env_steps"]
            self._metrics = self._files.enter_context(metrics.open("ab", buffering=0))
            self._events = self._files.enter_context(EventWriter(self._root, counters.env_steps))
        atomic.write_text(self._root / run_files.CONFIG, config_text)
        # The first export traces. Doing it now keeps the save after Ctrl+C quick.
        self._exporter.export(self._root / "policy")

    def log(self, record: Mapping[str, Any]) -> None:
        if record["env_steps"] <= self._logged_steps:  # before this run was resumed
            return
        with atomic.writing(self._root / run_files.METRICS):
            line = _line(record)
            while line:
                line = line[self._metrics.write(line) :]
            self._events.write(record)

    def save(self, counters: Counters) -> None:
        with phases.phase("save"):
            self._checkpoints.save(self._snapshot(counters), self._keep)
            phases.poll()
            self._exporter.export(self._root / "policy")

    def keep_if_best(self, counters: Counters) -> None:
        """Call it right after an evaluation."""
        assert counters.eval_return is not None
        if self.best_return is None or counters.eval_return >= self.best_return:
            with phases.phase("save"):
                self._exporter.export(self._root / "best_policy")
                self._checkpoints.save_best(self._snapshot(counters))
            self.best_return = counters.eval_return

    def summarize(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        content = {
            "format_version": FORMAT_VERSION,
            **summary,
            "best_eval_return": self.best_return,
        }
        atomic.write_text(self._root / run_files.SUMMARY, json.dumps(content, indent=2) + "\n")
        return content

    def _snapshot(self, counters: Counters) -> Snapshot:
        return Snapshot(counters, self._settings, self._variables)


def _line(record: Mapping[str, Any]) -> bytes:
    """Strict JSON has no NaN or infinity, so those become null."""
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(strict, allow_nan=False).encode() + b"\n"
