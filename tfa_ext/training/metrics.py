"""Gathers what happened since the last line of `metrics.jsonl` into the next."""

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from tfa_ext import errors
from tfa_ext.acting.collector import Episode
from tfa_ext.environments.notices import notify
from tfa_ext.reporting.run_files import INFO, RECENT_EPISODES, is_success
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory import usage
from tfa_ext.training.chief import Workers

Record = dict[str, Any]
_SECS_BETWEEN_RESOURCE_READINGS = 0.5
_MOST_INFO_KEYS = 100


class Recorder:
    """Every worker must call `record` at the same point."""

    def __init__(self, counters: Counters, workers: Workers) -> None:
        self._counters, self._workers = counters, workers
        self._episodes: list[Episode] = []
        self._diagnostics: dict[str, list[float]] = collections.defaultdict(list)
        self._info_keys = {key for info in counters.recent_infos for key in info}
        self._read_at = -float("inf")
        self._reading: Record = {}
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = (time.monotonic(), self._counters.env_steps, phases.phase_seconds())

    def add(self, episodes: Sequence[Episode], diagnostics: Mapping[str, float]) -> None:
        """Takes in one iteration."""
        self._episodes += episodes
        for name, value in diagnostics.items():
            self._diagnostics[name].append(value)

    def record(self, graph_traces: int) -> Record:
        counters = self._counters
        self._count_episodes()
        since, steps_before, spent_before = self._since
        self.restart_clock()
        now, _, spent = self._since
        counters.wall_secs += now - since
        record = {
            "env_steps": counters.env_steps,
            "warm_up_steps": counters.warm_up_steps,
            "iterations": counters.iterations,
            "episodes": counters.episodes,
            "wall_secs": counters.wall_secs,
            "steps_per_sec": (counters.env_steps - steps_before) / max(now - since, 1e-9),
            **self._resources(),
            "graph_traces": graph_traces,
            "episode_return": _mean(counters.recent_returns),
            "episode_length": _mean(counters.recent_lengths),
            "best_episode_return": counters.best_episode_return,
            **info_means(INFO, counters.recent_infos),
            **{
                f"secs_{name}": seconds - spent_before.get(name, 0.0)
                for name, seconds in spent.items()
                if seconds > spent_before.get(name, 0.0)
            },
        }
        if taken := sorted(record.keys() & self._diagnostics.keys()):
            raise errors.TrainingError(f"The run logs {taken} itself. Rename your metric.")
        record |= {name: _mean(values) for name, values in self._diagnostics.items()}
        self._diagnostics.clear()
        return record

    def _resources(self) -> Record:
        """What the run holds: memory of all its processes, and the trainer's threads and files."""
        if time.monotonic() > self._read_at + _SECS_BETWEEN_RESOURCE_READINGS:
            self._read_at, process = time.monotonic(), psutil.Process()
            self._reading = {
                "rss_bytes": usage.tree_rss(),
                "threads": process.num_threads(),
                "open_files": process.num_handles() if psutil.WINDOWS else process.num_fds(),
            }
        return self._reading

    def _count_episodes(self) -> None:
        """Moves every worker's new episodes into the window of recent ones."""
        counters, workers = self._counters, self._workers
        returns = [episode.raw_return for episode in self._episodes]
        lengths = [float(episode.length) for episode in self._episodes]
        infos = [self._within_limit(episode.info) for episode in self._episodes[-RECENT_EPISODES:]]
        counters.recent_infos = (counters.recent_infos + infos)[-RECENT_EPISODES:]
        self._episodes.clear()
        best = workers.highest(max(returns, default=None))
        candidates = [best, counters.best_episode_return, *counters.recent_returns]
        counters.best_episode_return = max((x for x in candidates if x is not None), default=None)
        if workers.size > 1:  # workers exchange totals, so each new episode counts as their mean
            count, *totals = workers.total([len(returns), sum(returns), sum(lengths)])
            returns, lengths = ([total / max(count, 1)] * int(count) for total in totals)
        counters.episodes += len(returns)
        counters.recent_returns = (counters.recent_returns + returns)[-RECENT_EPISODES:]
        counters.recent_lengths = (counters.recent_lengths + lengths)[-RECENT_EPISODES:]

    def _within_limit(self, info: Mapping[str, float]) -> dict[str, float]:
        for key in [key for key in info if key not in self._info_keys]:
            if len(self._info_keys) < _MOST_INFO_KEYS:
                self._info_keys.add(key)
            else:
                notify(f"Only the first {_MOST_INFO_KEYS} numbers in `info` are logged.")
        return {key: value for key, value in info.items() if key in self._info_keys}


def info_means(prefix: str, infos: Sequence[Mapping[str, float]]) -> Record:
    """Each number's mean over the episodes that have it in `info_columns`."""
    return {key: float(x[~np.isnan(x)].mean()) for key, x in info_columns(prefix, infos).items()}


def info_columns(prefix: str, infos: Sequence[Mapping[str, float]]) -> dict[str, np.ndarray]:
    """Each number in each episode, with NaN for an episode that did not end with it.

    An outcome is 0 instead, since an episode that did not report it did not reach it.
    That is a success, and any switch if some episodes ended with no numbers, as those that are cut.
    """
    columns = {}
    for key in list(dict.fromkeys(key for info in infos for key in info))[:_MOST_INFO_KEYS]:
        is_switch = {info[key] for info in infos if key in info} <= {0, 1}
        missing = 0.0 if is_success(key) or (is_switch and not all(infos)) else np.nan
        columns[prefix + key] = np.array([info.get(key, missing) for info in infos], float)
    return columns


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
