"""Names runs' environments, so that two runs share a name only if they had the same task."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence

from tfa_ext.reporting import run_settings
from tfa_ext.reporting.stored_runs import StoredRun

_ARGUMENTS = "load_environment.env_kwargs"
_OF_THE_TASK = (
    *(_ARGUMENTS, "load_environment.wrappers", "load_environment.max_episode_steps"),
    *("load_environment.action_repeat", "AtariProtocol.", "train_eval.env_name"),
    *("load_environment.reset_options", "train_eval.eval_env_"),
)
_UNSET = ("None", "False", "()", "[]")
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
    return setting.startswith(_OF_THE_TASK)


def _given(run: StoredRun) -> dict[str, str]:
    """The arguments by their keys, and the other settings of the task that are in use."""
    parts = {}
    for name, text in run.settings.items():
        short = name.partition(".")[2]
        is_id = short == "env_name" and text.startswith("'")
        is_unset = text in _UNSET or (short, text) == ("action_repeat", "1")
        if name.startswith(f"{_ARGUMENTS}["):
            parts[name.removeprefix(_ARGUMENTS)[1:-1].replace("']['", ".")] = text
        elif is_in_the_name(name) and not text.startswith("{"):  # a dict's keys have their own
            parts |= {} if is_id or (is_unset and "[" not in name) else {short: text}
    return parts


def _task(run: StoredRun) -> _Parts:
    of_evaluation = {f"eval {k}": text for k, text in (run.summary.get("eval_task") or {}).items()}
    return (run.summary.get("task") or {}) | of_evaluation


def _differing_unseen(runs: Sequence[StoredRun]) -> list[str]:
    """The keys of the recorded task that differ where no setting does, as after an edit of code."""
    by_settings = collections.defaultdict(list)
    for run in filter(_task, runs):
        by_settings[frozenset(_given(run).items())].append(_task(run))
    return sorted({key for tasks in by_settings.values() for key in _differing(tasks)})


def _differing(parts: Sequence[_Parts]) -> list[str]:
    """A wrapper's argument is compared only among those that have it."""
    values = {key: {each.get(key) for each in parts} for some in parts for key in some}
    for key in [key for key in values if key.startswith("wrappers[")]:
        values[key].discard(None)
    return sorted(key for key in values if len(values[key]) > 1)


def _label(variant: Iterable[tuple[str, str]]) -> str:
    texts = [f"{key}: {run_settings.shown(key, _brief(key, text))}" for key, text in variant]
    return f" {{{', '.join(texts)}}}" if texts else ""


def _brief(key: str, text: str) -> str:
    """Wrappers go by their classes' names alone."""
    return re.sub(r", \{.*?\}|\w+\.|[]['@()]|,(?=\))", "", text) if key == "wrappers" else text
