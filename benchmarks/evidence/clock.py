"""Times each arm from its launch to its median steps to the threshold, alone on the machine."""

import dataclasses
import math
import statistics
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
    rows = []
    for name, job in jobs.items():
        secs = results[name]["secs"]
        figures = f"{job.task.steps:,}", statistics.median(secs), ", ".join(map(str, secs))
        rows.append([job.task.name, job.arm_name, *figures])
    return harness.table(["Task", "Agent", "Steps", "Median seconds", "By run"], rows)


def _time(job: Job, peers: Path) -> float:
    if job.arm.algorithm != PEER:
        command = [sys.executable, "-m", "tfa_ext", *runner.arguments(job)]
    else:
        command = runner.peer_command(job, peers)
    started = time.monotonic()
    harness.measure(command)
    return time.monotonic() - started
