"""A run's records, in `metrics.jsonl` and as TensorBoard events."""

import contextlib
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfa_ext.reporting import events, run_files
from tfa_ext.run_folder import atomic


class Logs(contextlib.ExitStack):
    """Its files are open, so they go wherever their folder does.

    Attributes:
        opened_at: The step of the last line that `open` kept.
    """

    opened_at = 0

    def open(self, root: Path, env_steps: int, amendment: Mapping[str, Any] | None = None) -> None:
        """Keeps the lines up to `env_steps`, and adds any `amendment` to the line of that step."""
        path = root / run_files.METRICS
        self.close()
        with atomic.writing(root):
            with atomic.atomic_file(path) as kept:
                for record in run_files.read_metrics(root, skips_damage=True):
                    if record["env_steps"] == env_steps:
                        record |= amendment or {}
                    if record["env_steps"] <= env_steps:
                        kept.write(line_of(record))
                        self.opened_at = record["env_steps"]
            self._metrics = self.enter_context(path.open("a+b", buffering=0))
            self._events = self.enter_context(events.EventWriter(root, env_steps))
            if amendment:
                self._events.write(amendment)

    def write(self, root: Path, record: Mapping[str, Any]) -> None:
        with atomic.writing(root / run_files.METRICS):
            line = line_of(record)
            while line:
                line = line[self._metrics.write(line) :]
            self._events.write(record)

    def copy_to(self, root: Path) -> None:
        """It works even if their own folder has been deleted."""
        with atomic.atomic_file(root / run_files.METRICS) as copy:
            self._metrics.seek(0)
            shutil.copyfileobj(self._metrics, copy)


def line_of(record: Mapping[str, Any]) -> bytes:
    """Strict JSON has no NaN or infinity, so those become null."""
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(strict, allow_nan=False).encode() + b"\n"
