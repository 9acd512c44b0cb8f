"""Groups the runs that differ only in their seed and environment, and names each group."""

import collections
import dataclasses
from collections.abc import Sequence

from tfa_ext import algorithms, console
from tfa_ext.reporting.stored_runs import StoredRun

# These say where and on what a run trained, or change its results only by rounding.
_NOT_COMPARED = (
    *(".root_dir", ".random_seed", ".env_name", ".env_kwargs", ".memory_limit_gb", ".chunk_size"),
    *(".num_threads", ".num_workers", ".num_devices", ".stall_timeout_secs"),
    *(".checkpoint_interval_secs", ".keep_checkpoints", ".log_interval_steps"),
)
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
    return {name: text for name, text in run.settings.items() if not name.endswith(_NOT_COMPARED)}


def group_runs(runs: Sequence[StoredRun]) -> list[Group]:
    """Only what differs on one environment parts groups, since each has its own defaults."""
    by_title = collections.defaultdict(list)
    for run in runs:
        by_title[_title(run)].append(run)
    groups = []
    for title, alike in by_title.items():
        names = _differing(alike)
        members = collections.defaultdict(list)
        for run in alike:
            members[tuple(run.settings.get(name) for name in names)].append(run)
        for values in sorted(members, key=lambda values: list(map(_order, values))):
            groups.append(Group(_label(title, names, values), members[values]))
    counts = collections.Counter(group.label for group in groups)
    for number, group in enumerate(groups, 1):
        if counts[group.label] > 1:  # what tells them apart was cut from the label
            group.label += f" (group {number})"
        _warn_of_repeats(group)
    return groups


def _title(run: StoredRun) -> str:
    entry = algorithms.TABLE.get(run.summary["algorithm"])
    return entry.title(run.settings) if entry and entry.title else run.summary["algorithm"]


def _differing(runs: Sequence[StoredRun]) -> list[str]:
    """Those with the most values come first. A setting that a run did not use is no difference."""
    values = collections.defaultdict(set)
    for run in runs:
        for name, text in compared_settings(run).items():
            values[name, run.environment].add(text)
    ranked = sorted(values, key=lambda key: (-len(values[key]), key))
    return list(dict.fromkeys(key[0] for key in ranked if len(values[key]) > 1))


def _order(text: str | None) -> tuple[float, str]:
    try:
        return float(text or ""), ""
    except ValueError:
        return -float("inf"), text or ""


def _label(title: str, names: Sequence[str], values: Sequence[str | None]) -> str:
    ends = [name.rpartition(".")[2] for name in names]
    parts = [
        f"{end if ends.count(end) == 1 else name} = {_shorten(value)}"
        for name, end, value in zip(names, ends, values, strict=True)
        if value is not None
    ]
    if len(parts) > _MOST_NAMED:
        more = len(parts) - _MOST_NAMED + 1
        parts[_MOST_NAMED - 1 :] = [f"and {more} other settings"]
    return ", ".join([title, *parts])


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"...{text[-_LONGEST_VALUE:]}"


def _warn_of_repeats(group: Group) -> None:
    first: dict[tuple[str, str], StoredRun] = {}
    for run in group.runs:
        twin = first.setdefault((run.environment, run.seed), run)
        if twin is not run:
            console.warn(
                f"Warning: {twin.name} and {run.name} have the same settings and seed, yet count "
                "as two seeds. Leave one out."
            )
