"""Times each arm from its launch to its median steps to the threshold, alone on the machine."""

import dataclasses
import math
import time
from pathlib import Path

import harness

from evidence import runner, tables
from evidence.tasks import Job


def table(done: tables.Finished, peers: Path, results: harness.Results) -> str:
    rows = []
    for task, arms in done:
        for arm, curves in arms.items():
            steps, name = tables.median_steps(task, curves), f"{task.name}, {arm}"
            if steps == math.inf:
                continue
            if results.get(name, {}).get("steps") != steps:
                short = dataclasses.replace(task, steps=steps, episodes=0)
                secs = _time(Job(short, arm, task.seeds[0]), peers)
                results[name] = {"steps": steps, "secs": round(secs, 1)}
            rows.append([task.name, arm, f"{steps:,}", results[name]["secs"]])
    return harness.table(["Task", "Agent", "Steps", "Seconds from launch to exit"], rows)


def _time(job: Job, peers: Path) -> float:
    if job.arm.gin_files:
        command = harness.ours(*job.arm.gin_files, *runner.bindings(job))
    else:
        command = runner.peer_command(job, peers)
    started = time.monotonic()
    harness.measure(command)
    return time.monotonic() - started
