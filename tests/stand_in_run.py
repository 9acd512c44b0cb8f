"""Stands in for a training command: it writes a run's plain files, at once and without learning.

Its return climbs to `Adam.learning_rate` × 100,000 + its seed, and 1,000 less on Acrobot.
`RndPpoAgent.gamma` chooses a fault. With STAND_IN_GATE set, a run with seed 2 waits halfway until
that file exists. With STAND_IN_DISK_FULL set, it fails there. STAND_IN_CODE is its task's code.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

BOOT = (
    "from tfa_ext.supervision.process import children; "
    "children.die_with_parent(int(sys.argv[1]), starting_thread_lasts=True); "
    "import stand_in_run; stand_in_run.main(*sys.argv[2:])"
)
FAILS, CRASHES, IS_LARGE = 0.1, 0.2, 0.3
ENDLESS_RATE = "0.0005"


def write_run(root, settings, scores, status="finished", key="eval_return"):
    """One record for each 100 steps."""
    settings = {
        "train_eval.algorithm": "'rnd'",
        "train_eval.num_environment_steps": "400",
        "RndBonus.new_parts": "True",
        "train_eval.num_eval_episodes": "5" if key == "eval_return" else "0",
    } | settings
    root.mkdir(parents=True, exist_ok=True)
    records = [
        {"env_steps": 100 * (i + 1), "episodes": 60 * (i + 1), key: score}
        for i, score in enumerate(scores)
    ]
    summary = {
        **{name: settings[f"train_eval.{name}"].strip("'") for name in ("algorithm", "env_name")},
        **dict.fromkeys(("wall_secs", "peak_rss_bytes", "planned_peak_bytes"), 1),
        **dict.fromkeys(("eval_return", "best_eval_return")),
        "status": status,
        "task": {"code": os.environ.get("STAND_IN_CODE")},
        "versions": {"python": "3.11.0"},
        "env_steps": 100 * len(scores),
    }
    for name, text in {
        "operative_config.gin": "".join(f"{k} = {v}\n" for k, v in settings.items()),
        "metrics.jsonl": "".join(json.dumps(record) + "\n" for record in records),
        "summary.json": json.dumps(summary),
    }.items():
        (root / "draft").write_text(text, encoding="utf-8")
        (root / "draft").replace(root / name)


def main(_, *flags):
    given = dict(flag.removeprefix("--gin_param=").lstrip("-").split("=", 1) for flag in flags)
    settings = dict(re.findall(r"^(\S+) = (.*)", Path(given["gin_file"]).read_text(), re.M))
    settings["train_eval.random_seed"] = given["random_seed"]
    settings["train_eval.num_environment_steps"] = "400"
    root, fault = Path(given["root_dir"]), float(settings.get("RndPpoAgent.gamma", 1))
    print(f"Started with {given['train_eval.memory_limit_gb']} GiB", flush=True)
    print(f"Threads: {given.get('train_eval.num_threads')}")
    print(f"Notice: a line of every run ({root}).")
    if fault == FAILS:
        sys.exit("Error: The gradient was not finite.")
    if fault == CRASHES:
        raise KeyError("no such thing")
    if fault == IS_LARGE and float(given["train_eval.memory_limit_gb"]) < 3:
        sys.exit("Error: The run does not fit in memory.")
    top = float(settings.get("Adam.learning_rate", 0)) * 1e5 + int(given["random_seed"])
    scores = [
        top * i / 4 - 1000 * ("Acrobot" in settings["train_eval.env_name"]) for i in (1, 2, 3, 4)
    ]
    write_run(root, settings, scores[:2], "running")
    if given["random_seed"] == "2" and os.environ.get("STAND_IN_DISK_FULL"):
        sys.exit("Error: Cannot write the checkpoint.")
    gate = os.environ.get("STAND_IN_GATE") if given["random_seed"] == "2" else None
    is_endless = settings.get("Adam.learning_rate") == ENDLESS_RATE
    while is_endless or (gate and not os.path.exists(gate)):
        time.sleep(0.05)
    write_run(root, settings, scores)
