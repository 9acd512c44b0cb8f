"""Names runs' environments, so that two runs share a name only if they had the same task."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from tfa_ext.reporting import run_settings
from tfa_ext.reporting.stored_runs import StoredRun

_ARGUMENTS = "load_environment.env_kwargs"
_MAKER = "train_eval.env_name"
_RULES = (
    "load_environment.wrappers",
    "load_environment.max_episode_steps",
    "load_environment.action_repeat",
    "AtariProtocol.",
)
_Parts = Mapping[str, str]


def name_apart(runs: Sequence[StoredRun]) -> None:
    """Adds to each environment's id the keys in which it differs from others of that id."""
    by_id = collections.defaultdict(list)
    for run in runs:
        by_id[run.environment].append(run)
    for alike in by_id.values():
        unseen = _differing_unseen(alike)
        parts = [
            _given(run) | {key: _task(run).get(key, "unknown") for key in unseen} for run in alike
        ]
        keys = _differing(parts)
        variants = [tuple((key, each[key]) for key in keys if key in each) for each in parts]
        labels = {variant: _label(variant) for variant in variants}
        counts = collections.Counter(labels.values())
        for run, variant in zip(alike, variants, strict=True):
            run.environment += labels[variant]
            if counts[labels[variant]] > 1:  # what tells them apart is hidden
                run.environment += f" (task {list(labels).index(variant) + 1})"


def is_in_the_name(setting: str) -> bool:
    return setting.partition("[")[0] in (_ARGUMENTS, _MAKER)


def _given(run: StoredRun) -> dict[str, str]:
    """The arguments by their keys, and any Python objects that made the environment."""
    parts = {}
    for name, text in run.settings.items():
        if name.startswith(f"{_ARGUMENTS}["):
            parts[name.removeprefix(_ARGUMENTS)[1:-1].replace("']['", ".")] = text
        elif name in (_ARGUMENTS, _MAKER) and not text.startswith(("None", "{", "'")):
            parts[name.rpartition(".")[2]] = text
    return parts


def _task(run: StoredRun) -> _Parts:
    return run.summary.get("task") or {}


def _differing_unseen(runs: Sequence[StoredRun]) -> list[str]:
    """The keys of the recorded task that differ where no setting does, as after an edit of code."""
    by_settings = collections.defaultdict(list)
    for run in filter(_task, runs):
        seen = {k: v for k, v in run.settings.items() if k.startswith(_RULES) or k in _task(run)}
        by_settings[frozenset((seen | _given(run)).items())].append(_task(run))
    return sorted({key for tasks in by_settings.values() for key in _differing(tasks)})


def _differing(parts: Sequence[_Parts]) -> list[str]:
    keys = sorted({key for each in parts for key in each})
    return [key for key in keys if len({each.get(key) for each in parts}) > 1]


def _label(variant: Iterable[tuple[str, str]]) -> str:
    texts = [f"{key}: {run_settings.shown(key, text)}" for key, text in variant]
    return f" {{{', '.join(texts)}}}" if texts else ""
