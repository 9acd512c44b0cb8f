"""A sweep's Optuna study: which trial comes next, and how each one ended."""

import dataclasses
import json
import time
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.sweeps import migrations, objective, storage
from tfa_ext.sweeps.plan import FOLDER_ID, Kind, Plan, Values

DATABASE = "study.db"
_SECS_TO_BEGIN = 10.0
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

    Optuna never reopens a trial that has failed. So a further attempt is another of its trials,
    whose attribute `attempt_at` has the number that the sweep shows.

    Args:
        plan: It must be the one that began the study.
        root: The sweep's folder, already locked.
        url: Of a database, or None for a file in `root`.
        name: Of the study in that database.
        num_trials: How many trials a search has in all. None for a grid.
    """

    def __init__(
        self, plan: Plan, root: Path, url: str | None, name: str, num_trials: int | None
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.plan, self._num_trials = plan, num_trials
        self._storage = storage.open_url(url) if url else storage.open_file(root / DATABASE)
        self._study = self._begin_or_join(name)
        self._check_identity(root, name)
        self._home = self._folder_id(root, name)
        self.plan = dataclasses.replace(plan, kinds=list(map(self._as_it_began, plan.kinds)))
        self._left_over = [
            each
            for each in self._last_attempts()
            if each.user_attrs["home"] == self._home
            and each.state in (TrialState.RUNNING, TrialState.FAIL)
        ]

    def next_trial(self) -> tuple[optuna.Trial, Values] | None:
        """This folder's unfinished and failed trials come first."""
        while trial := self._take_up() or (self._draw() if self._num_trials else self._claim()):
            values = trial.user_attrs["values"]
            # The same settings and seeds would only repeat a trial. In a grid, that comes of two
            # machines reaching for the same one.
            twin = next(x for x in self._last_attempts() if x.user_attrs["values"] == values)
            if number(twin) == number(trial):
                return trial, values
            trial.set_user_attr("values", None)
            if twin.state == TrialState.COMPLETE:
                self._study.tell(trial, twin.value)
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

    def first_seen(self, what: object, value: Any) -> Any:
        """Returns the value that was first given for `what`, by any machine."""
        key = f"first seen {zlib.crc32(json.dumps(what).encode()):08x}"
        if key not in self._study.user_attrs:
            self._study.set_user_attr(key, value)
        return self._study.user_attrs[key]

    def outcomes(self) -> list[Outcome]:
        """Of every machine's trials. The finished come first, from the best down."""
        found = [
            Outcome(
                number(each),
                _STATES[each.state],
                each.user_attrs["values"],
                each.value if each.state == TrialState.COMPLETE else None,
                each.user_attrs.get("scores", {}),
                each.user_attrs.get("cause"),
            )
            for each in self._last_attempts()
        ]
        return sorted(found, key=lambda each: (each.score is None, -(each.score or 0), each.number))

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _last_attempts(self) -> list[FrozenTrial]:
        """In the order of their numbers, and without those that only repeat another."""
        last = {number(each): each for each in self._trials() if each.user_attrs.get("values")}
        return list(last.values())

    def _take_up(self) -> optuna.Trial | None:
        if not self._left_over:
            return None
        trial = self._left_over.pop(0)
        if trial.state == TrialState.RUNNING:
            return optuna.Trial(self._study, trial._trial_id)  # there is no public way back in
        attributes = {"values": trial.user_attrs["values"], "attempt_at": number(trial)}
        return self._add(trial.params, trial.distributions, attributes)

    def _draw(self) -> optuna.Trial | None:
        """The next trial of a search. No other sweep touches it, even before it has a home."""
        assert self._num_trials is not None
        if len(self._draws()) >= self._num_trials:
            return None
        trial = self._study.ask()
        if self._draws().index(trial.number) >= self._num_trials:  # another machine drew the last
            trial.set_user_attr("is_surplus", True)
            self._study.tell(trial, state=TrialState.FAIL)
            return None
        trial.set_user_attr("home", self._home)
        trial.set_user_attr("values", self.plan.suggest(trial))
        return trial

    def _draws(self) -> list[int]:
        uncounted = {"attempt_at", "is_surplus"}
        return [each.number for each in self._trials() if uncounted.isdisjoint(each.user_attrs)]

    def _claim(self) -> optuna.Trial | None:
        """The next trial of a grid."""
        taken = [self.plan.in_effect(each.user_attrs["values"]) for each in self._last_attempts()]
        values = next((each for each in self.plan.grid() if each not in taken), None)
        if values is None:
            return None
        choices = optuna.distributions.CategoricalDistribution
        distributions = {name: choices(self.plan.choices(name)) for name in values}
        return self._add(values, distributions, {"values": values})

    def _add(
        self, params: dict[str, Any], distributions: dict[str, Any], attributes: dict[str, Any]
    ) -> optuna.Trial:
        """One transaction makes the trial and gives it its home."""
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=params,
            distributions=distributions,
            user_attrs={"home": self._home, **attributes},
        )
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        return optuna.Trial(self._study, self._storage.create_new_trial(study_id, template))

    def _begin_or_join(self, name: str) -> optuna.Study:
        """Only one sweep can create the study, and the others wait for its plan."""
        parts: dict[str, Any] = {
            "storage": self._storage,
            "study_name": name,
            "sampler": optuna.samplers.TPESampler(constant_liar=True),
            "pruner": optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
        }
        try:
            study = optuna.create_study(direction="maximize", **parts)
        except optuna.exceptions.DuplicatedStudyError:
            study, give_up_at = optuna.load_study(**parts), time.monotonic() + _SECS_TO_BEGIN
            while "plan" not in study.user_attrs and time.monotonic() < give_up_at:
                time.sleep(0.1)
        if "plan" not in study.user_attrs:
            study.set_user_attr("format_version", migrations.FORMAT_VERSION)
            study.set_user_attr("plan", self.plan.identity())
        return study

    def _check_identity(self, root: Path, name: str) -> None:
        known = self._study.user_attrs
        if known["format_version"] > migrations.FORMAT_VERSION:
            raise ConfigError(f"The study {name!r} was begun by a later release. Upgrade tfa-ext.")
        before = migrations.identity(known["plan"], known["format_version"], self.plan, root)
        now = json.loads(json.dumps(self.plan.identity()))
        changes = [
            f"  {key}: {_only_in(before[key], value)} there, and "
            f"{_only_in(value, before[key])} here.\n"
            for key, value in now.items()
            if before[key] != value
        ]
        if changes:
            raise ConfigError(
                f"The study {name!r} was begun with other settings:\n{''.join(changes)}Go back to "
                "those, or choose a new --root_dir and, with --storage, a new --study."
            )

    def _as_it_began(self, kind: Kind) -> Kind:
        """So that neither an edited preset nor an upgrade reaches the trials that are left."""
        before = self.first_seen([kind.values, kind.environment], kind.defaults)
        kept = {x: text for x, text in before.items() if kind.defaults.get(x, text) != text}
        for name, text in kept.items():
            console.say(f"On {kind.environment} the sweep keeps {name} = {text}, as it began.")
        return kind._replace(kept=kept)

    def _folder_id(self, root: Path, name: str) -> str:
        """Ties the folder to the study, so that no trial resumes the runs of another study's."""
        path, known = root / FOLDER_ID, self._study.user_attrs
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


def number(trial: optuna.Trial | FrozenTrial) -> int:
    """That of its folder, which all attempts at a trial share."""
    return trial.user_attrs.get("attempt_at", trial.number)


def _only_in(ours: Any, theirs: Any) -> Any:
    """What one side of a difference has to itself. Where only the order differs, that is all."""
    if isinstance(ours, dict):
        return {key: value for key, value in ours.items() if theirs.get(key) != value}
    return ours if set(ours) == set(theirs) else [each for each in ours if each not in theirs]
