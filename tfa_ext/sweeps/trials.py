"""Takes trials from a study, has a pool train their runs, and tells the study how they went."""

import time
from pathlib import Path
from typing import Any

from tfa_ext import console
from tfa_ext.errors import TrainingError
from tfa_ext.reporting import run_files, tables
from tfa_ext.sweeps import objective
from tfa_ext.sweeps import plan as plans
from tfa_ext.sweeps.plan import Plan, Values
from tfa_ext.sweeps.pool import Job, Pool
from tfa_ext.sweeps.study import Study, number

SETTINGS = "settings.gin"
_LOOK_SECS = 2.0
_HEARTBEAT_SECS = 30.0


class _Trial:
    """One trial under way. Its runs are the keys of `jobs`, in the order of `Plan.runs`."""

    def __init__(self, handle: Any, values: Values, plan: Plan, root: Path) -> None:
        self.handle, self.name = handle, f"Trial {number(handle)}"
        folder = root / f"trial-{number(handle):03d}"
        places = {name: folder / plan.environment_folder(name) for name in plan.environments}
        _write_settings(folder, plan.gin_text(values, plan.environments))
        for name, place in places.items():
            _write_settings(place, plan.gin_text(values, [name]))
        self.jobs, self._metric = {}, plan.objective
        for name, seed in plan.runs:
            flags = (f"--gin_file={places[name] / SETTINGS}", f"--random_seed={seed}")
            job = Job(places[name] / f"seed-{seed}", [plans.algorithm_of(values), *flags])
            self.jobs[job] = name, seed
        self.scores: dict[Job, float] = {}
        stored = handle.study.get_trials(deepcopy=False)[handle.number]
        self._halves = stored.last_step or 0  # of runs, that the pruner has been told of

    def by_environment(self, scores: dict[Job, float]) -> dict[str, float]:
        return objective.by_environment((self.jobs[job][0], x) for job, x in scores.items())

    def should_prune(self) -> bool:
        """Reports each half of a run in turn, so that trials are compared on the same work."""
        jobs = list(self.jobs)
        while self._halves < 2 * len(jobs) - 1:
            index, is_whole = divmod(self._halves, 2)
            job = jobs[index]
            if not all(each in self.scores for each in jobs[:index]):
                break
            halfway = None if is_whole else objective.run_score(job.folder, self._metric, 0.5)
            score = self.scores.get(job) if is_whole else halfway
            if score is None and job not in self.scores:
                break
            self._halves += 1
            if score is not None:
                scores = {each: self.scores[each] for each in jobs[:index]} | {job: score}
                self.handle.report(objective.combine(self.by_environment(scores)), self._halves)
                if self.handle.should_prune():
                    return True
        return False


class Sweep:
    def __init__(self, root: Path, study: Study, pool: Pool, prunes: bool) -> None:
        self._plan, self._root, self._study, self._pool = study.plan, root, study, pool
        self._prunes = prunes
        self._trials: list[_Trial] = []
        self._has_more = True
        self._looked_at = self._spoke_at = time.monotonic()

    def run(self) -> None:
        """Returns when the study has no trial left for this machine."""
        while self._has_more or self._pool.is_busy:
            while self._has_more and self._pool.has_room:
                self._begin_trial()
            for job in self._pool.tick():
                for trial in [each for each in self._trials if job in each.jobs]:
                    self._take(trial, job)
            if self._prunes and time.monotonic() > self._looked_at + _LOOK_SECS:
                self._looked_at = time.monotonic()
                for trial in list(self._trials):
                    self._prune_if_behind(trial)
            if time.monotonic() > self._spoke_at + _HEARTBEAT_SECS:
                self._say(f"Running: {'; '.join(map(self._news, self._pool.running))}.")

    def _begin_trial(self) -> None:
        found = self._study.next_trial()
        if found is None:
            self._has_more = False
            return
        trial = _Trial(*found, self._plan, self._root)
        self._trials.append(trial)
        self._say(f"{trial.name}: {plans.describe(found[1])}")
        for job in trial.jobs:
            if _summary(job.folder).get("status") == "finished":
                self._take(trial, job)
            else:
                self._pool.add(job)
            if trial not in self._trials:
                return

    def _take(self, trial: _Trial, job: Job) -> None:
        """Takes in a run that has ended."""
        name, seed = trial.jobs[job]
        self._check_code(name, job.folder)
        score = None if job.failure else objective.run_score(job.folder, self._plan.objective)
        if score is None:
            cause = job.failure or objective.why_no_score(job.folder, self._plan.objective)
            self._study.fail(trial.handle, f"{name}, seed {seed}: {cause}")
            self._drop(trial, f"failed on {name}, seed {seed}: {cause} Its output is in {job.log}")
            return
        trial.scores[job] = score
        self._say(f"{trial.name}: {name}, seed {seed} scored {tables.number(score)}")
        is_complete = len(trial.scores) == len(trial.jobs)
        if is_complete:
            if self._prunes:
                trial.should_prune()  # too late for this trial, but later ones compare with it
            self._study.finish(trial.handle, trial.by_environment(trial.scores))
            self._trials.remove(trial)
        elif self._prunes:
            self._prune_if_behind(trial)

    def _check_code(self, environment: str, folder: Path) -> None:
        """Each run imports the environment anew. A digest without an "s" was of its bytecode."""
        summary = _summary(folder)
        if code := (summary.get("task") or {}).get("code"):
            python = [] if code.startswith("#s") else summary["versions"]["python"].split(".")[:2]
            if self._study.first_seen(["code", environment, python], code) != code:
                raise TrainingError(
                    f"The code of {environment} has changed since the sweep's first run on it. "
                    f"Restore that code and delete {folder}, or choose a new --root_dir."
                )

    def _prune_if_behind(self, trial: _Trial) -> None:
        if trial.should_prune():
            self._study.prune(trial.handle)
            self._drop(trial, "is pruned: it is not in the better half of the trials so far.")

    def _drop(self, trial: _Trial, why: str) -> None:
        self._trials.remove(trial)
        for job in trial.jobs:
            self._pool.stop(job)
        self._say(f"{trial.name} {why}")

    def _news(self, job: Job) -> str:
        steps = max((each["env_steps"] for each in run_files.read_metrics(job.folder)), default=0)
        return f"{job.folder.relative_to(self._root).as_posix()} at {steps:,} steps"

    def _say(self, text: str) -> None:
        self._spoke_at = time.monotonic()
        console.say(text)


def _write_settings(folder: Path, text: str) -> None:
    folder.mkdir(exist_ok=True)
    (folder / SETTINGS).write_text(text, encoding="utf-8")


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / run_files.SUMMARY
    return run_files.read_json(path) if path.exists() else {}
