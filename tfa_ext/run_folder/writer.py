"""Everything that a run keeps under its `root_dir`."""

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfa_ext import console
from tfa_ext.errors import ConfigError, TrainingError
from tfa_ext.reporting import events, run_files
from tfa_ext.run_folder import atomic, migrations, replay_files, restoring
from tfa_ext.run_folder.checkpoints import (
    BEST,
    Checkpoints,
    Counters,
    DamagedCheckpoint,
    Snapshot,
    deserialize,
    serialize,
)
from tfa_ext.run_folder.history import Difference, History
from tfa_ext.run_folder.lock import HeldFolder
from tfa_ext.run_folder.logs import Logs
from tfa_ext.run_folder.policy_export import PolicyExporter
from tfa_ext.run_folder.replay_files import ReplayFiles
from tfa_ext.state import State, unchanged
from tfa_ext.supervision import phases

EARLIER = "earlier"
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
        history: History,
        keep: int,
        replay: ReplayFiles | None = None,
    ) -> None:
        super().__init__()
        self._replay = replay
        self._folder, self._checkpoints, self._exporter = folder, checkpoints, exporter
        self._variables, self._history, self._keep = variables, history, keep
        self._logs = self.enter_context(Logs())
        self._out_of_date: dict[str, str] = {}  # what is held open, with the error's message
        self._nominee_file = self.enter_context(contextlib.ExitStack())
        self._is_best_damaged = False
        try:
            best = checkpoints.best()
        except DamagedCheckpoint:
            console.warn(
                f"Warning: {checkpoints.folder / BEST} is damaged, so the best starts anew."
            )
            best, self._is_best_damaged = None, True
        self.best_return = best.counters.eval_return if best else None
        self._best_setup = best.history.setup if best else history.setup

    @property
    def root(self) -> Path:
        return self._folder.path

    def begin(self, counters: Counters, config_text: str) -> None:
        """Drops whatever was logged after `counters`. `config_text` waits for `adopt`."""
        self._counters, self._config_text = counters, config_text
        if not self._checkpoints.exist():
            self._save_checkpoint()
        with atomic.writing(self.root):
            for leftover in self._checkpoints.folder.glob(".*.partial"):
                leftover.unlink()
            atomic.recover_folder(self.root / "best_policy")
        self._logs.open(self.root, counters.env_steps)
        if not (self.root / run_files.CONFIG).exists():
            self._write_settings()
        # The first export traces. Doing it now keeps the save after Ctrl+C quick.
        self._export("policy")

    def adopt(self, difference: Difference) -> None:
        """Call it when the history has taken in the run's setup, and before any save."""
        names = [replay_files.FOLDER] if self._replay and difference.of_the_task else []
        since_best = Difference(self._best_setup, self._history.setup)
        if difference.of_the_scores or since_best.of_the_scores or self._is_best_damaged:
            names += ["best_policy", f"checkpoints/{BEST}", run_files.EVALUATION, run_files.ROUTES]
            self.best_return = None
        self._write(EARLIER, lambda: self._set_aside(names))
        self._write(run_files.CONFIG, self._write_settings)
        if replay := self._replay:
            self._write(replay_files.FOLDER, lambda: replay.begin(self.root))

    def log(self, record: Mapping[str, Any]) -> None:
        """If the run was resumed at this step's line, that line takes the record's evaluation."""
        if (steps := record["env_steps"]) != self._logs.opened_at:
            self._logs.write(self.root, record)
            return
        evaluation = {k: x for k, x in record.items() if k == "env_steps" or events.is_of_eval(k)}
        self._write(run_files.METRICS, lambda: self._logs.open(self.root, steps, evaluation))

    def save(self) -> None:
        with phases.phase("save"):
            if replay := self._replay:
                self._write("checkpoints", lambda: replay.save(self.root, self._save_checkpoint))
            else:
                self._write("checkpoints", self._save_checkpoint)
            phases.poll()
            self._export("policy")

    def keep_up(self) -> None:
        """Call it after each rollout. It writes the new steps of a replay buffer."""
        if (replay := self._replay) and replay.is_behind:
            with phases.phase("save"):
                self._write(replay_files.FOLDER, lambda: replay.catch_up(self.root))

    def nominate(self) -> None:
        """Keeps the present state for `promote`, in a file without a name."""
        self._nominee_file.close()
        self._follow()
        with phases.phase("save"), atomic.writing(self.root):
            file = self._nominee_file.enter_context(tempfile.TemporaryFile(dir=self.root))  # noqa: SIM115
            serialize(self._snapshot(), file)
            self._nominee = deserialize(file)

    def promote(self, score: float) -> None:
        """Makes the state that was nominated last the best."""
        counters = self._nominee.counters
        counters.eval_return, counters.eval_env_steps = score, counters.env_steps
        with phases.phase("save"):
            with self._weights_of(self._nominee):
                self._export("best_policy")
            self._write(BEST, lambda: self._checkpoints.save_best(self._nominee))
        self.best_return = score

    def weights_of_best(self) -> contextlib.AbstractContextManager[None]:
        """In this block the policies are the best's, or the nominee's if the folder has lost it."""
        self._follow()
        return self._weights_of(self._checkpoints.best() or self._nominee)

    def summarize(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        content = {
            "format_version": migrations.FORMAT_VERSION,
            **summary,
            "best_eval_return": self.best_return,
            "task": self._history.setup.task,
            "eval_task": self._history.setup.eval_task,
            "changes": self._history.changes,
        }
        text, name = json.dumps(content, indent=2) + "\n", run_files.SUMMARY
        self._write(name, lambda: atomic.write_text(self.root / name, text))
        return content

    def finished_summary(self) -> dict[str, Any] | None:
        """The stored summary, if it is whole and says that the run finished where it stands."""
        try:
            summary = run_files.read_json(self.root / run_files.SUMMARY)
        except ConfigError:
            return None
        ending = (summary.get("status"), summary.get("env_steps"))
        return summary if ending == ("finished", self._counters.env_steps) else None

    def check_up_to_date(self) -> None:
        """Raises if another program has kept a policy or a checkpoint from being replaced."""
        stale = {name: x for name, x in self._out_of_date.items() if name != run_files.SUMMARY}
        if stale:
            raise TrainingError(
                f"The run has finished, but its {' and '.join(stale)} could not be "
                f"brought up to date. {' '.join(stale.values())}"
            )

    @contextlib.contextmanager
    def _weights_of(self, snapshot: Snapshot) -> Iterator[None]:
        self._follow()  # now, or a rescued folder would begin with these weights
        snapshot.upgrade(self._variables)
        read = set(map(id, self._exporter.variables))
        weights = {name: each for name, each in self._variables.items() if id(each) in read}
        with unchanged(weights):
            restoring.assign(snapshot.arrays, weights)
            yield

    def _export(self, name: str) -> None:
        self._write(name, lambda: self._exporter.export(self.root / name))

    def _write_settings(self) -> None:
        with atomic.atomic_file(self.root / events.SETTINGS_FILE) as file:
            file.write(events.settings_events(self._history.setup.settings))
        atomic.write_text(self.root / run_files.CONFIG, self._config_text)

    def _set_aside(self, names: list[str]) -> None:
        """Moves them to a new folder, beside the configuration that they belong to."""
        names = [name for name in names if (self.root / name).exists()]
        if not names:
            return
        stem = f"until-{self._counters.env_steps}"
        stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        place = next(path for each in stems if not (path := self.root / EARLIER / each).exists())
        with atomic.writing(place):
            (place / "checkpoints").mkdir(parents=True)
            shutil.copyfile(self.root / run_files.CONFIG, place / run_files.CONFIG)
            for name in names:
                (self.root / name).rename(place / name)
        console.say(f"The run goes on without its {', '.join(names)}, which it moved to {place}.")

    def _write(self, name: str, write: Callable[[], None]) -> None:
        self._follow()
        try:
            try:
                write()
            except atomic.WriteError:
                if not self._follow():  # else the folder went in the middle of the write
                    raise
                write()
        except atomic.HeldOpen as error:
            if name not in self._out_of_date:
                console.warn(f"Warning: {error} Until then it stays as it is, and the run goes on.")
            self._out_of_date[name] = str(error)
        else:
            self._out_of_date.pop(name, None)

    def _follow(self) -> bool:
        """Returns whether the folder has changed its place."""
        before, is_whole = self.root, self._folder.follow()
        self._checkpoints.folder = self.root / "checkpoints"
        if not is_whole:
            self._checkpoints, self.best_return = Checkpoints(self._checkpoints.folder), None
            self._logs.copy_to(self.root)
            self.begin(self._counters, self._config_text)
        return self.root != before

    def _save_checkpoint(self) -> None:
        self._checkpoints.save(self._snapshot(), self._keep)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._counters, self._history, self._variables)
