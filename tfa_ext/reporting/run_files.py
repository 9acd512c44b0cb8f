"""The names of a run folder's plain files, and how to read them. Needs no TensorFlow."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tfa_ext import console
from tfa_ext.configuration import files, received, saved
from tfa_ext.errors import ConfigError

SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
CONFIG = received.CONFIG
EVALUATION = "evaluation.json"
ROUTES = "routes.png"
EVAL_RETURN, TRAINING_RETURN = "eval_return", "episode_return"
INFO, EVAL_INFO = "info/", "eval_info/"  # before the keys of the numbers that episodes end with
RECENT_EPISODES = 100  # in a record's `episode_return` and `episode_length`


def read_metrics(root: Path) -> Iterator[dict[str, Any]]:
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
                    console.warn(f"Warning: line {number} of {path} is damaged and is left out.")
            else:
                yield record


def points(records: Iterable[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    """Pairs of (steps including the warm-up, value), for the records that have `key`."""
    return [
        (record["env_steps"] + record.get("warm_up_steps", 0), record[key])
        for record in records
        if isinstance(record.get(key), int | float)
    ]


def settled(records: Iterable[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """Leaves out training returns over too few episodes: the first to end are the lucky ones."""
    least = RECENT_EPISODES if key == TRAINING_RETURN else 0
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
