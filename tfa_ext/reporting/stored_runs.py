"""Finds run folders, and reads what a report needs of each."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import run_files

_MOST_POINTS = 200
_SUMMARY_KEYS = {
    *("algorithm", "env_name", "status", "env_steps", "wall_secs"),
    *("eval_return", "best_eval_return", "peak_rss_bytes", "planned_peak_bytes"),
}


@dataclasses.dataclass
class StoredRun:
    name: str
    environment: str
    settings: dict[str, str]
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluation: dict[str, Any]
    routes: bytes | None  # a PNG file

    @property
    def seed(self) -> str:
        return self.settings.get("train_eval.random_seed", "")

    @property
    def is_finished(self) -> bool:
        return self.summary["status"] == "finished"

    def series(self, key: str) -> np.ndarray:
        """Rows of (steps including the warm-up, value), averaged down to a drawable number."""
        rows = np.array(run_files.points(self.metrics, key))
        if len(rows) <= _MOST_POINTS:
            return rows
        return np.array([part.mean(0) for part in np.array_split(rows, _MOST_POINTS)])


def read_runs(roots: Sequence[Path]) -> list[StoredRun]:
    """Leaves out, with a warning, each folder that cannot be read, unless none can."""
    found = (run for root in roots for run in list(_runs_below(root.resolve())) or [root.resolve()])
    read, problems = {}, []
    for folder in dict.fromkeys(found):
        try:
            read[folder] = _read_run(folder)
        except ConfigError as error:
            problems.append(str(error))
    if not read:
        raise ConfigError("\n".join(problems))
    for problem in problems:
        console.warn(f"Warning: a folder is left out. {problem}")
    _name_apart(read)
    return list(read.values())


def _runs_below(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        children.sort()
        if {run_files.SUMMARY, run_files.CONFIG} & set(names):
            children.clear()
            yield Path(folder)


def _name_apart(runs: dict[Path, StoredRun]) -> None:
    """Runs get the shortest ends of their paths that differ, and environments their arguments."""
    longest = max(len(folder.parts) for folder in runs)
    depth = next(n for n in range(1, longest + 1) if len({f.parts[-n:] for f in runs}) == len(runs))
    variants: dict[str, set[str]] = {}
    for folder, run in runs.items():
        run.name = Path(*folder.parts[-depth:]).as_posix()
        variants.setdefault(run.environment, set()).add(_arguments(run))
    for run in runs.values():
        if len(variants[run.environment]) > 1 and _arguments(run) != "None":
            run.environment += f" {_arguments(run)}"


def _arguments(run: StoredRun) -> str:
    return run.settings.get("load_environment.env_kwargs", "None")


def _read_run(root: Path) -> StoredRun:
    summary = run_files.read_json(root / run_files.SUMMARY)
    if missing := _SUMMARY_KEYS - summary.keys():
        raise ConfigError(
            f"{root / run_files.SUMMARY} lacks {min(missing)}. Give the root_dir of a run."
        )
    played, routes = root / run_files.EVALUATION, root / run_files.ROUTES
    try:
        return StoredRun(
            root.name,
            summary["env_name"],
            run_files.read_settings(root),
            summary,
            list(run_files.read_metrics(root)),
            run_files.read_json(played) if played.exists() else {},
            routes.read_bytes() if routes.exists() else None,
        )
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from error
