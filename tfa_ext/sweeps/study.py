"""A sweep's Optuna study: which trial comes next, and how each one ended."""

import contextlib
import json
import sqlite3
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import optuna
import sqlalchemy.exc
from optuna.trial import TrialState

from tfa_ext.errors import ConfigError, TrainingError
from tfa_ext.sweeps import objective
from tfa_ext.sweeps.plan import Plan, Values

DATABASE = "study.db"
_FOLDER_ID = "folder_id"
_FORMAT_VERSION = 1
_STATES = {
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
    TrialState.RUNNING: "running",
}


class Outcome(NamedTuple):
    number: int
    state: str
    values: Values
    score: float | None
    scores: dict[str, float]  # by environment
    cause: str | None


class Study:
    """One machine's hold on the study. Trials belong to the folder whose sweep began them.

    Args:
        plan: It must be the one that began the study.
        root: The sweep's folder, already locked.
        storage: A database URL, or None for a file in `root`.
        name: Of the study in that database.
        num_trials: How many trials a search has in all. None for a grid.
    """

    def __init__(
        self, plan: Plan, root: Path, storage: str | None, name: str, num_trials: int | None
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._plan, self._num_trials = plan, num_trials
        self._study = optuna.create_study(
            storage=_open(storage, root / DATABASE),
            sampler=optuna.samplers.TPESampler(constant_liar=True),
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
            study_name=name,
            direction="maximize",
            load_if_exists=True,
        )
        self._check_identity(name)
        self._home = self._folder_id(root, name)
        self._resumed = [
            optuna.Trial(self._study, each._trial_id)  # Optuna has no public way back into one
            for each in self._trials(TrialState.RUNNING)
            if each.user_attrs.get("home", self._home) == self._home
        ]

    def next_trial(self) -> tuple[optuna.Trial, Values] | None:
        while self._resumed or self._make_next_ready():
            trial = self._resumed.pop(0) if self._resumed else self._study.ask()
            trial.set_user_attr("home", self._home)
            values = self._plan.suggest(trial)
            if "values" in trial.user_attrs:
                return trial, values
            twin = next((each for each in self.outcomes() if each.values == values), None)
            if twin is None and (self._num_trials or "cell" in trial.user_attrs):
                trial.set_user_attr("values", values)
                return trial, values
            # The same settings and seeds would only repeat a trial. In a grid, that comes of
            # two machines reaching for the same one.
            if twin is not None and twin.state == "finished":
                self._study.tell(trial, twin.score)
            else:
                self._study.tell(trial, state=TrialState.FAIL)
        return None

    def finish(self, trial: optuna.Trial, scores: dict[str, float]) -> None:
        trial.set_user_attr("scores", scores)
        self._study.tell(trial, objective.combine(scores))

    def prune(self, trial: optuna.Trial) -> None:
        self._study.tell(trial, state=TrialState.PRUNED)

    def fail(self, trial: optuna.Trial, cause: str) -> None:
        trial.set_user_attr("cause", cause)
        self._study.tell(trial, state=TrialState.FAIL)

    def outcomes(self) -> list[Outcome]:
        """Of every machine's trials. The finished come first, from the best down."""
        found = [
            Outcome(
                each.number,
                _STATES[each.state],
                each.user_attrs["values"],
                each.value if each.state == TrialState.COMPLETE else None,
                each.user_attrs.get("scores", {}),
                each.user_attrs.get("cause"),
            )
            for each in self._trials(*_STATES)
            if "values" in each.user_attrs
        ]
        return sorted(found, key=lambda each: (each.score is None, -(each.score or 0), each.number))

    def _trials(self, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def _make_next_ready(self) -> bool:
        """Returns whether there is a next trial. A grid's are queued one at a time."""
        if self._num_trials is not None:
            return len(self._trials()) < self._num_trials
        if self._trials(TrialState.WAITING):
            return True
        taken = {each.user_attrs.get("cell") for each in self._trials()}
        for cell, values in enumerate(self._plan.grid()):
            if cell not in taken:
                self._study.enqueue_trial(values, {"cell": cell})
                return True
        return False

    def _check_identity(self, name: str) -> None:
        now: dict[str, Any] = json.loads(json.dumps(self._plan.identity()))
        if "plan" not in self._study.user_attrs:
            self._study.set_user_attr("format_version", _FORMAT_VERSION)
            self._study.set_user_attr("plan", now)
        before = self._study.user_attrs["plan"]
        changes = [
            f"  {key}: {before.get(key)} there, and {value} here.\n"
            for key, value in now.items()
            if before.get(key) != value
        ]
        if changes:
            raise ConfigError(
                f"The study {name!r} was begun by another command:\n{''.join(changes)}Repeat that "
                "command, or choose a new --root_dir and, with --storage, a new --study."
            )

    def _folder_id(self, root: Path, name: str) -> str:
        """Ties the folder to the study, so that no trial resumes the runs of another study's."""
        path, known = root / _FOLDER_ID, self._study.user_attrs
        home = path.read_text() if path.exists() else ""
        if f"home {home}" not in known:
            if any(root.glob("trial-*")):
                raise ConfigError(
                    f"{root} holds trials that the study {name!r} does not know. Give the "
                    "--storage and --study that they were begun with, or choose a new --root_dir."
                )
            home = uuid.uuid4().hex
            self._study.set_user_attr(f"home {home}", True)
            path.write_text(home)
        return home


@contextlib.contextmanager
def naming_the_storage() -> Iterator[None]:
    """Turns a database's failure in mid-sweep into an error that says what to do."""
    try:
        yield
    except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        raise TrainingError(
            f"The study's database failed: {_first_line(error)} The runs have saved. Fix that, "
            "then repeat the command."
        ) from error


def _open(url: str | None, file: Path) -> optuna.storages.RDBStorage:
    try:
        if url is not None:
            return optuna.storages.RDBStorage(url, {"pool_pre_ping": True})
        # A path may hold characters that a URL cannot.
        return optuna.storages.RDBStorage("sqlite://", {"creator": lambda: sqlite3.connect(file)})
    except (sqlalchemy.exc.SQLAlchemyError, ImportError, RuntimeError, ValueError) as error:
        fix = "Give a URL such as postgresql://user@host/studies, and install its driver."
        raise ConfigError(
            f"Cannot open {'--storage' if url else file}: {_first_line(error)} "
            + (fix if url else "Restore it, or choose a new --root_dir.")
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().splitlines()[0].rstrip(".") + "."
