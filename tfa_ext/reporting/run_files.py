"""The names of a run folder's plain files, and how to read them. Needs no TensorFlow."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfa_ext import console
from tfa_ext.configuration import files
from tfa_ext.errors import ConfigError

SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
CONFIG = "operative_config.gin"
EVALUATION = "evaluation.json"
RECENT_EPISODES = 100  # in a record's `episode_return` and `episode_length`


def read_metrics(root: Path) -> Iterator[dict[str, Any]]:
    """Yields each logged record. A last line that a crash tore is left out."""
    path = root / METRICS
    if not path.exists():
        return
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                record = json.loads(line)
                int(record["env_steps"])
            except (ValueError, KeyError, TypeError):
                console.warn(f"Warning: line {number} of {path} is damaged and is left out.")
            else:
                yield record


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Give the root_dir of a run.") from error


def read_settings(root: Path) -> dict[str, str]:
    """The text of each binding in the saved configuration, which is in gin's own plain layout."""
    text = re.sub(r"(\\)?\n +", " ", files.read_text(root / CONFIG))
    return {name: value.strip() for name, value in re.findall(r"^([\w./]+) = (.*)", text, re.M)}
