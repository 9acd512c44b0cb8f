"""The names of a run folder's plain files, and how to read them. Needs no TensorFlow."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tfa_ext import console
from tfa_ext.configuration import files, received, saved
from tfa_ext.errors import ConfigError, refuse

SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
CONFIG = received.CONFIG
EVALUATION = "evaluation.json"
ROUTES = "routes.png"
SEARCH, ROUTE = "search.npz", "route.npz"
ROUTE_SUCCESS, ROUTE_PARTS = "route_success", "route_success/"  # the second is before a number
EVAL_RETURN, TRAINING_RETURN = "eval_return", "episode_return"
INFO, EVAL_INFO = "info/", "eval_info/"  # before the keys of the numbers that episodes end with
SUCCESS = ("is_success", "success")  # such keys
RECENT_EPISODES = 100  # in a record's `episode_return` and `episode_length`


def is_success(key: str) -> bool:
    return key.rpartition("/")[2] in SUCCESS


def return_beside(metric: str) -> str:
    """The return of the episodes that a score is of."""
    return EVAL_RETURN if metric.removeprefix("-").startswith("eval_") else TRAINING_RETURN


def output_path(setting: str, given: str | os.PathLike[str] | None, suffix: str) -> Path | None:
    """Refuses a file that could not be written, before any work is done for it."""
    if given is None:
        return None
    path = Path(given).expanduser().absolute()
    if path.suffix != suffix or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise refuse(setting, str(path), f"a {suffix} file in a folder that you can write to")
    return path


def read_metrics(root: Path, skips_damage: bool = False) -> Iterator[dict[str, Any]]:
    """Yields each logged record. A last line that a crash tore is left out."""
    path = root / METRICS
    if not path.exists():
        return
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                int(record["env_steps"])
            except (ValueError, KeyError, TypeError):
                if line.strip() and line.endswith(b"\n"):
                    if not skips_damage:
                        problem = (
                            f"Line {number} of {path} is damaged. Restore or delete that line."
                        )
                        raise ConfigError(problem) from None
                    console.warn(f"Warning: line {number} of {path} is damaged and is left out.")
            else:
                yield record


def read_whole_log(root: Path) -> list[dict[str, Any]]:
    """The records to score a run by. Refuses a log that lacks what a finished run ended with."""
    summary = read_json(root / SUMMARY) if (root / SUMMARY).exists() else {}
    records = list(read_metrics(root))
    if summary.get("status") != "finished":
        return records
    scores = {record["env_steps"]: record.get(EVAL_RETURN) for record in records}
    steps = summary.get("eval_env_steps")
    episodes = max((record.get("episodes", 0) for record in records), default=0)
    has_other_score = steps is not None and scores.get(steps) != summary[EVAL_RETURN]
    if has_other_score or episodes < summary.get("episodes", 0):
        raise ConfigError(
            f"{root / METRICS} does not end as {SUMMARY} says that the run did. Restore it."
        )
    return records


def steps_of(record: dict[str, Any]) -> int:
    """With the warm-up."""
    return record["env_steps"] + record.get("warm_up_steps", 0)


def points(records: Iterable[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    """Pairs of (steps, value), for the records that have `key`."""
    return [
        (steps_of(record), record[key])
        for record in records
        if isinstance(record.get(key), int | float)
    ]


def settled(records: Iterable[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """Leaves out training scores over too few episodes: the first to end are the lucky ones."""
    least = RECENT_EPISODES if return_beside(key) == TRAINING_RETURN else 0
    return [record for record in records if record.get("episodes", 0) >= least]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Give the root_dir of a run.") from error


def read_settings(root: Path) -> dict[str, str]:
    """The text of each binding in the saved configuration, and of those that its format implies."""
    return saved.settings(files.read_text(root / CONFIG), str(root / CONFIG))


def check_is_run(root: Path) -> None:
    if not received.is_run_folder(root):
        raise ConfigError(f"{root} has no {CONFIG} or no checkpoints. Give the root_dir of a run.")
