"""Reads run folders, and groups those that differ only in their seed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import run_files

_PER_RUN = ("train_eval.root_dir", "train_eval.random_seed")
_MOST_POINTS = 200
_SUMMARY_KEYS = {
    *("env_name", "status", "env_steps", "wall_secs", "eval_return", "best_eval_return"),
    *("peak_rss_bytes", "planned_peak_bytes"),
}


@dataclasses.dataclass
class StoredRun:
    name: str
    seed: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluation: dict[str, Any]
    routes: bytes | None  # a PNG file

    def series(self, key: str) -> np.ndarray:
        """Rows of (steps including the warm-up, value), averaged down to a drawable number."""
        rows = np.array(
            [
                (m["env_steps"] + m.get("warm_up_steps", 0), m[key])
                for m in self.metrics
                if isinstance(m.get(key), int | float)
            ]
        )
        if len(rows) <= _MOST_POINTS:
            return rows
        return np.array([part.mean(0) for part in np.array_split(rows, _MOST_POINTS)])


@dataclasses.dataclass
class Group:
    label: str
    settings: dict[str, str]
    runs: list[StoredRun]

    def aligned(self, key: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Steps `[S]` that all seeds cover, and each seed's values there `[seeds, S]`."""
        series = [rows for run in self.runs if len(rows := run.series(key))]
        if not series:
            return None
        start, end = max(rows[0, 0] for rows in series), min(rows[-1, 0] for rows in series)
        steps = np.unique(np.clip(series[0][:, 0], min(start, end), end))
        return steps, np.array([np.interp(steps, *rows.T) for rows in series])


def load_groups(roots: Sequence[Path]) -> list[Group]:
    """Leaves out, with a warning, each folder that cannot be read, unless none can."""
    groups: list[Group] = []
    problems = []
    for root in dict.fromkeys(path.resolve() for path in roots):
        try:
            run, settings = _read_run(root)
        except ConfigError as error:
            problems.append(str(error))
            continue
        shared = {name: value for name, value in settings.items() if name not in _PER_RUN}
        group = next((each for each in groups if each.settings == shared), None)
        if group is None:
            groups.append(group := Group(str(len(groups) + 1), shared, []))
        group.runs.append(run)
    if not groups:
        raise ConfigError("\n".join(problems))
    for problem in problems:
        console.warn(f"Warning: a folder is left out. {problem}")
    for group in groups:
        more = f" and {len(group.runs) - 1} more" if len(group.runs) > 1 else ""
        group.label += f": {group.runs[0].name}{more}"
    return groups


def _read_run(root: Path) -> tuple[StoredRun, dict[str, str]]:
    summary = run_files.read_json(root / run_files.SUMMARY)
    if missing := _SUMMARY_KEYS - summary.keys():
        raise ConfigError(
            f"{root / run_files.SUMMARY} lacks {min(missing)}. Give the root_dir of a run."
        )
    settings = run_files.read_settings(root)
    played, routes = root / run_files.EVALUATION, root / run_files.ROUTES
    try:
        run = StoredRun(
            root.name,
            settings.get("train_eval.random_seed", ""),
            summary,
            list(run_files.read_metrics(root)),
            run_files.read_json(played) if played.exists() else {},
            routes.read_bytes() if routes.exists() else None,
        )
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return run, settings


def differing_settings(groups: Sequence[Group]) -> list[str]:
    names = sorted({name for group in groups for name in group.settings})
    return [name for name in names if len({group.settings.get(name) for group in groups}) > 1]
