"""Groups the runs that differ only in their seed and environment, and names each group."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfa_ext import algorithms, console
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import run_settings, tasks
from tfa_ext.reporting.run_files import ROUTE_SUCCESS
from tfa_ext.reporting.run_settings import BUDGET, NOT_COMPARED
from tfa_ext.reporting.stored_runs import Log, StoredRun

_WHICH_AGENT = ("train_eval.agent", "Agent.bonus")
_SAVED = " with saved states"
_MOST_NAMED = 3
_LONGEST_VALUE = 40


@dataclasses.dataclass
class Group:
    label: str
    runs: list[StoredRun]

    def on(self, environment: str) -> list[StoredRun]:
        return [run for run in self.runs if run.environment == environment]


def environments(groups: Sequence[Group]) -> list[str]:
    return sorted({run.environment for group in groups for run in group.runs})


def compared_settings(run: StoredRun) -> dict[str, str]:
    return {
        name: text
        for name, text in run.settings.items()
        if not NOT_COMPARED.fullmatch(name) and not tasks.is_in_the_name(name)
    }


def group_runs(runs: Sequence[StoredRun], titles: Mapping[Path, str] = {}) -> list[Group]:
    """Each distinct run is in one group, once. `titles` names those in a folder, or below it."""
    for folder in titles:
        if not any(run.root.is_relative_to(folder) for run in runs):
            raise ConfigError(f"No run of the report is in {folder}. Give that folder too.")
    tasks.name_apart(runs)
    by_title = collections.defaultdict(list)
    for run in _distinct(runs):
        above = [folder for folder in run.root.parents if folder in titles]
        given = titles.get(run.root) or (titles[above[0]] if above else "")
        by_title[given, _title(run)].append(run)
    groups = []
    for (given, own), alike in by_title.items():
        has_several = sum(each == given for each, _ in by_title) > 1
        title = own if not given else f"{given}: {own}" if has_several else given
        title += _SAVED * (own.endswith(_SAVED) and not title.endswith(_SAVED))
        names = _differing(alike)
        members, defaults = collections.defaultdict(list), _defaults(alike, names)
        for run in alike:
            texts = [(run.settings.get(x), defaults.get((x, run.environment))) for x in names]
            members[tuple(None if text == usual else text for text, usual in texts)].append(run)
        for values in sorted(members, key=lambda values: list(map(_order, values))):
            groups.append(Group(_label(title, names, values), members[values]))
    counts = collections.Counter(group.label for group in groups)
    for number, group in enumerate(groups, 1):
        if counts[group.label] > 1:  # what tells them apart was cut from the label
            group.label += f" (group {number})"
    return groups


def _title(run: StoredRun) -> str:
    entry = algorithms.TABLE.get(run.summary["algorithm"])
    title = entry.title(run.saved) if entry and entry.title else run.summary["algorithm"]
    return title + _SAVED * (ROUTE_SUCCESS in run.log.keys)


def _differing(runs: Sequence[StoredRun]) -> list[str]:
    """Those with the most values come first. A setting that a run did not use is no difference.

    Each environment has its own defaults, so only another agent differs across environments.
    """
    values = collections.defaultdict(set)
    for run in runs:
        for name, text in compared_settings(run).items():
            values[name, "" if name.endswith(_WHICH_AGENT) else run.environment].add(text)
    ranked = sorted(values, key=lambda key: (-len(values[key]), key))
    return list(dict.fromkeys(key[0] for key in ranked if len(values[key]) > 1))


def _defaults(runs: Sequence[StoredRun], names: Sequence[str]) -> dict[tuple[str, str], str]:
    """Each setting's default on each environment, where the runs that left it open agree on one."""
    found = collections.defaultdict(set)
    for run, name in itertools.product(runs, names):
        is_open = run.chosen is not None and name.partition("[")[0] not in run.chosen
        if is_open and name in run.settings:
            found[name, run.environment].add(run.settings[name])
    return {key: texts.pop() for key, texts in found.items() if len(texts) == 1}


def _order(text: str | None) -> tuple[float, str]:
    try:
        return float(text or ""), ""
    except ValueError:
        return -float("inf"), text or ""


def _label(title: str, names: Sequence[str], values: Sequence[str | None]) -> str:
    ends = [name.rpartition(".")[2] for name in names]
    parts = [
        f"{end if ends.count(end) == 1 else name} = {_shorten(run_settings.shown(name, value))}"
        for name, end, value in zip(names, ends, values, strict=True)
        if value is not None
    ]
    if len(parts) > _MOST_NAMED:
        more = len(parts) - _MOST_NAMED + 1
        parts[_MOST_NAMED - 1 :] = [f"and {more} other settings"]
    return ", ".join([title, *parts])


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"...{text[-_LONGEST_VALUE:]}"


def _distinct(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Of a run and its copies or repeats, keeps the one that got furthest."""
    kept = set()
    twins: dict[object, list[StoredRun]] = collections.defaultdict(list)
    for run in sorted(runs, key=lambda run: (-run.summary["env_steps"], not run.is_finished)):
        settings = frozenset(item for item in compared_settings(run).items() if item[0] != BUDGET)
        alike = twins[run.environment, run.seed, settings]
        if same := next((each for each in alike if _is_same_run(each, run)), None):
            console.say(f"{run.name} is the same run as {same.name}, which counts for both.")
        else:
            alike.append(run)
            kept.add(run)
    return [run for run in runs if run in kept]


def _is_same_run(one: StoredRun, other: StoredRun) -> bool:
    """Both have one seed and the same settings, except perhaps the budget."""
    first = one.log.first_record
    is_copy = "wall_secs" in first and first == other.log.first_record
    has_same_budget = one.settings.get(BUDGET) == other.settings.get(BUDGET)
    return is_copy or (has_same_budget and _returns_agree(one.log, other.log))


def _returns_agree(one: Log, other: Log) -> bool:
    pairs = zip(one.returns.values(), other.returns.values(), strict=True)
    return all(np.array_equal(x[: len(y)], y[: len(x)]) for x, y in pairs)
