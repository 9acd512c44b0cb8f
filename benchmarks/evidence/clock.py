"""Times each arm from its launch to its median steps to the threshold, alone on the machine."""

import dataclasses
import math
import sys
import time
from pathlib import Path

import harness

from evidence import runner, tables
from evidence.tasks import PEER, Job


def table(done: tables.Finished, peers: Path, results: harness.Results, repeats: int) -> str:
    jobs = {
        f"{task.name}, {arm}": Job(
            dataclasses.replace(task, steps=steps, episodes=0), arm, task.seeds[0]
        )
        for task, arms in done
        for arm, curves in arms.items()
        if (steps := tables.median_steps(task, curves)) != math.inf
    }
    for name, job in jobs.items():
        if results.get(name, {}).get("steps") != job.task.steps:
            results[name] = {"steps": job.task.steps, "secs": []}
    # The arms take turns, so that a slow spell of the machine falls on all of them.
    for turn in range(repeats):
        for name, job in jobs.items():
            secs = results[name]["secs"]
            if len(secs) == turn:
                results[name] |= {"secs": [*secs, round(_time(job, peers), 1)]}
    rows = {task.name: {"Seconds": task.name} for task, _ in done}
    for name, job in jobs.items():
        rows[job.task.name][job.arm_name] = ", ".join(map(str, results[name]["secs"]))
    return harness.table_of(list(rows.values()))


def _time(job: Job, peers: Path) -> float:
    if job.arm.algorithm != PEER:
        command = [sys.executable, "-m", "tfa_ext", *runner.arguments(job)]
    else:
        command = runner.peer_command(job, peers)
    started = time.monotonic()
    harness.measure(command)
    return time.monotonic() - started
