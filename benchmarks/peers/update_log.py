"""The part of `metrics.jsonl` that the harness needs from a peer."""

import json
import time
from pathlib import Path


def log_update(root_dir: Path, env_steps: int, **more: float) -> None:
    root_dir.mkdir(exist_ok=True)
    record = {"env_steps": env_steps, "wall_secs": time.monotonic(), **more}
    with open(root_dir / "metrics.jsonl", "a") as file:
        file.write(json.dumps(record) + "\n")
