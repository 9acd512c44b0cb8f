"""Finds run folders, and reads what a report needs of each."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tfa_ext.configuration import files, saved
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import run_files, run_settings
from tfa_ext.reporting.run_files import EVAL_RETURN, TRAINING_RETURN

_MOST_POINTS = 200
_RETURNS = (EVAL_RETURN, TRAINING_RETURN)
_SUMMARY_KEYS = {
    *("algorithm", "env_name", "status", "env_steps", "wall_secs"),
    *("eval_return", "best_eval_return", "peak_rss_bytes", "planned_peak_bytes"),
}


class Log:
    """What a report keeps of a run's metrics. A curve has rows of (steps, value).

    The steps include the warm-up. Only the scores are kept whole, since a report holds every run.

    Args:
        initial: The evaluation of the untrained policy, with which the curves begin.
        metric: What to score by, if it is no return. A minus in front negates it.
    """

    def __init__(
        self, records: list[dict[str, Any]], initial: Mapping[str, float], metric: str | None
    ) -> None:
        rows, scores = _columns(records), sorted({*_RETURNS, metric or EVAL_RETURN})
        self.keys, self.first_record = set(rows), records[0] if records else {}
        if metric is not None and metric not in _RETURNS:
            records, initial = [_scored(x, metric) for x in records], _scored(initial, metric)
        self.returns = {key: _rows(records, key) for key in scores}
        self.settled = {key: _rows(run_files.settled(records, key), key) for key in scores}
        self.curves = {key: _averaged_down(each) for key, each in (rows | self.returns).items()}
        for key in initial.keys() & self.curves.keys():
            self.curves[key] = np.vstack([(0, initial[key]), self.curves[key]])
        self.secs = {
            key.removeprefix("secs_"): float(each[:, 1].sum())
            for key, each in rows.items()
            if key.startswith("secs_")
        }


@dataclasses.dataclass(eq=False)
class StoredRun:
    name: str
    environment: str
    saved: dict[str, str]  # the text of each binding, as it was last
    settings: dict[str, str]  # as `run_settings.read` gives them
    summary: dict[str, Any]
    log: Log
    evaluation: dict[str, Any]
    routes: bytes | None  # a PNG file
    root: Path
    chosen: set[str] | None  # the settings that were not left to the defaults, if that is known

    @property
    def seed(self) -> str:
        return self.settings.get("train_eval.random_seed", "")

    @property
    def is_finished(self) -> bool:
        return self.summary["status"] == "finished"

    @property
    def actions(self) -> dict[str, Any]:
        """The histograms of its last evaluation, or else of `tfa-ext evaluate`."""
        return self.summary.get("eval_actions") or self.evaluation.get("actions", {})

    def series(self, key: str) -> np.ndarray:
        return self.log.curves.get(key, np.empty((0, 2)))


def read_runs(
    roots: Sequence[Path], pool_objects: bool = False, metric: str | None = None
) -> list[StoredRun]:
    """Each folder once, however often it is named or linked. `run_settings` explains the switch."""
    found: dict[tuple[int, int], Path] = {}
    for root in roots:
        if not (below := dict(_runs_below(root))):
            raise ConfigError(f"There is no run in {root}. Give the root_dir of a run.")
        found |= below
    names = _names_apart(list(found.values()))
    return [_read_run(folder, name, pool_objects, metric) for folder, name in names.items()]


def _runs_below(root: Path) -> Iterator[tuple[tuple[int, int], Path]]:
    """Yields each run's folder after its identity. It follows links, and looks inside runs too."""
    seen = set()
    for place, children, names in os.walk(root, onerror=_refuse, followlinks=True):
        folder, status = Path(place).resolve(), os.stat(place)
        identity = status.st_dev, status.st_ino
        if identity in seen:
            children.clear()
            continue
        seen.add(identity)
        children.sort()
        for path in (folder / name for name in names if not name.startswith(".")):
            if path.is_symlink() and not path.exists():
                raise ConfigError(f"The link {path} leads nowhere. Mend or remove it.")
        if _is_run(folder, names):
            yield identity, folder


def _is_run(folder: Path, names: list[str]) -> bool:
    """One that is only starting has no summary yet, and nothing to report."""
    if run_files.SEARCH in names and run_files.CONFIG not in names:  # a search has no policy
        return False
    has_logged = run_files.METRICS in names and (folder / run_files.METRICS).stat().st_size > 0
    return sum([run_files.CONFIG in names, run_files.SUMMARY in names, has_logged]) >= 2


def _refuse(error: OSError) -> NoReturn:
    raise ConfigError(
        f"Cannot read {error.filename}: {error.strerror}. Give the root_dir of a run."
    ) from error


def _names_apart(folders: list[Path]) -> dict[Path, str]:
    """The shortest ends of the paths that differ."""
    depths = range(1, max(len(folder.parts) for folder in folders) + 1)
    depth = next(n for n in depths if len({f.parts[-n:] for f in folders}) == len(folders))
    return {folder: Path(*folder.parts[-depth:]).as_posix() for folder in folders}


def _read_run(root: Path, name: str, pool_objects: bool, metric: str | None) -> StoredRun:
    played, routes = root / run_files.EVALUATION, root / run_files.ROUTES
    unrecorded_object = "an object" if pool_objects else f"the object of {name}"
    try:
        summary = run_files.read_json(root / run_files.SUMMARY)
        if missing := _SUMMARY_KEYS - summary.keys():
            raise ConfigError(f"Its {run_files.SUMMARY} lacks {min(missing)}.")
        bindings = run_files.read_settings(root)
        return StoredRun(
            name,
            summary["env_name"],
            bindings,
            run_settings.read(root, bindings, summary.get("changes", []), unrecorded_object),
            summary,
            Log(run_files.read_whole_log(root), summary.get("initial_eval", {}), metric),
            run_files.read_json(played) if played.exists() else {},
            routes.read_bytes() if routes.exists() else None,
            root,
            saved.chosen(files.read_text(root / run_files.CONFIG)),
        )
    except (ConfigError, OSError) as error:
        raise ConfigError(
            f"The run in {root} cannot be read. Restore it, or move it out of the folders that "
            f"the report is given.\n{error}"
        ) from error


def _scored(record: Mapping[str, Any], metric: str) -> dict[str, Any]:
    """Episodes that reported no success have had none."""
    value = record.get(metric.removeprefix("-"))
    has_episodes = record.get(run_files.return_beside(metric)) is not None
    if value is None and has_episodes and run_files.is_success(metric):
        value = 0.0
    if value is None:
        return dict(record)
    return {**record, metric: -value if metric.startswith("-") else value}


def _columns(records: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """`_rows` for every key, in one pass."""
    flat: dict[str, list[float]] = collections.defaultdict(list)
    for record in records:
        steps = run_files.steps_of(record)
        for key, value in record.items():
            if isinstance(value, (int, float)):
                flat[key] += steps, value
    return {key: np.array(each, float).reshape(-1, 2) for key, each in flat.items()}


def _rows(records: list[dict[str, Any]], key: str) -> np.ndarray:
    return np.array(run_files.points(records, key), float).reshape(-1, 2)


def _averaged_down(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _MOST_POINTS:
        return rows
    edges = np.linspace(0, len(rows), _MOST_POINTS + 1).astype(int)
    return np.add.reduceat(rows, edges[:-1]) / np.diff(edges)[:, None]
