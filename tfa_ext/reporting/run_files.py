"""The names of a run folder's plain files, and how to read them. Needs no TensorFlow."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfa_ext import console

SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
CONFIG = "operative_config.gin"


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
