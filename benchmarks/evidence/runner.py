"""Has the sweep's pool train the jobs, and keeps their learning curves."""

import argparse
import functools
import math
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import numpy as np

from evidence.tasks import PEER, Job, Task
from tfa_ext.configuration import files
from tfa_ext.reporting import intervals, run_files
from tfa_ext.supervision.memory import limits
from tfa_ext.sweeps import pool

Curve = dict[str, Any]
_MAX_POINTS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", help="train only what has this in its name")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=limits.cpu_limit(), help="cores to use")
    parser.add_argument("--peers", type=Path, default=harness.PEERS)


def bindings(job: Job) -> list[str]:
    task = job.task
    settings = {
        "random_seed": job.seed,
        "num_threads": task.threads,
        "num_environment_steps": task.steps,
        "eval_interval_steps": task.interval,
        "num_eval_episodes": task.episodes,
    }
    given = [f"train_eval.{name}={value}" for name, value in settings.items() if value is not None]
    return [*job.arm.bindings, *given, f"load_environment.num_threads={task.threads}"]


def peer_command(job: Job, peers: Path) -> list[str]:
    task, script = job.task, harness.HERE / "peers/sb3_zoo.py"
    arguments = (task.name, task.steps, task.interval, task.episodes, job.seed)
    return list(map(str, (harness.install_peers(peers), script, *arguments)))


def steps_to_threshold(curve: Curve, threshold: float) -> float:
    return intervals.steps_to_reach(zip(curve["steps"], curve["return"], strict=True), threshold)


def train(
    jobs: Iterable[Job], results: harness.Results, runs: Path, options: argparse.Namespace
) -> None:
    """A finished job is read from `results`, and an unfinished one resumes from `runs`."""
    folders = {_folder(runs, job): job for job in jobs if job.name not in results}
    if firsts := [first for job in folders.values() if (first := job.starts_from)]:
        train(firsts, harness.Results("started_from", runs), runs, options)

    def keep(folder: Path) -> None:
        job = folders[folder]
        curve = _read_curve(job.task, folder)
        results[job.name] = curve
        reached = steps_to_threshold(curve, job.task.threshold)
        print(f"{job.name}: ends at {curve['return'][-1]}, threshold at {reached}", flush=True)

    (threads,) = {job.task.threads for job in folders.values()} or {1}  # a pool has one count
    size = max(1, options.jobs // threads)
    with pool.Pool(size, limits.memory_limit().usable, threads) as ours:
        for folder, job in folders.items():
            if job.arm.algorithm != PEER:
                ours.add(pool.Job(folder, [*arguments(job), *_start(runs, job)]))
        while ours.is_busy:
            for ended in ours.tick():
                if ended.failure:
                    sys.exit(f"{folders[ended.folder].name} failed: {ended.failure}")
                keep(ended.folder)
            for each in ours.running:
                task = folders[each.folder].task
                can_end_early = task.stops_after or task.stops_at_threshold
                records = run_files.read_metrics(each.folder) if can_end_early else ()
                if any(_is_over(task, record) for record in records):
                    ours.stop(each)
            time.sleep(1)

    def train_peer(folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / run_files.METRICS).unlink(missing_ok=True)  # the peer cannot resume
        subprocess.run([*commands[folder], f"--root_dir={folder}"], check=True)
        keep(folder)

    commands = {
        f: peer_command(j, options.peers) for f, j in folders.items() if j.arm.algorithm == PEER
    }
    with ThreadPoolExecutor(options.jobs) as peers:
        list(peers.map(train_peer, commands))


def arguments(job: Job) -> list[str]:
    """Of the `tfa-ext` command that trains the job."""
    given = [f"--gin_file={name}" for name in job.arm.gin_files]
    return [job.arm.algorithm, *given, *(f"--gin_param={text}" for text in bindings(job))]


def _folder(runs: Path, job: Job) -> Path:
    return runs.absolute() / re.sub(r"[^\w.]+", "-", job.name).lower()


def _start(runs: Path, job: Job) -> list[str]:
    first = job.starts_from
    return [f"--gin_param=train_eval.init_from={str(_folder(runs, first))!r}"] if first else []


def _score(task: Task, record: dict[str, Any]) -> float | None:
    key = run_files.TRAINING_RETURN if task.episodes == 0 else run_files.EVAL_RETURN
    if not run_files.settled([record], key):
        return None
    return (
        _success_rate(task.time_limit, record)
        if task.time_limit
        else record.get(task.metric or key)
    )


def _success_rate(time_limit: int, record: dict[str, Any]) -> float | None:
    """Of the last 100 training episodes, once the failures have had the time to end.

    MiniGrid pays 1 − 0.9 × length / limit for a success. A failure lasts to the limit and pays 0.1
    less than that, so the mean return and the mean length give the share of failures.
    """
    if record["env_steps"] < 2 * _mazes_side_by_side() * time_limit:
        return None
    if_all_succeed = 1 - 0.9 * record["episode_length"] / time_limit
    failures = (if_all_succeed - record[run_files.TRAINING_RETURN]) / 0.1
    if abs(failures - round(failures, 2)) > 1e-3:
        raise RuntimeError(f"The returns do not fit a time limit of {time_limit} steps.")
    return 1 - round(failures, 2)


@functools.cache
def _mazes_side_by_side() -> int:
    preset = files.read_text(files.PRESETS / "rnd/minigrid.gin")
    return int(re.findall(r"num_parallel_environments = (\d+)", preset)[0])


def _is_over(task: Task, record: dict[str, Any]) -> bool:
    if task.stops_after and record["env_steps"] >= task.stops_after:
        return True
    score = _score(task, record)
    return task.stops_at_threshold and score is not None and score >= task.threshold


def _read_curve(task: Task, folder: Path) -> Curve:
    points = []
    for record in run_files.read_metrics(folder):
        if (score := _score(task, record)) is not None:
            points.append((record["env_steps"] + record.get("warm_up_steps", 0), round(score, 3)))
        if _is_over(task, record):
            break
    if not points:
        raise RuntimeError(f"The run in {folder} has no return yet. Give it more steps.")
    steps, returns = zip(*points[:: -(1 + len(points) // _MAX_POINTS)][::-1], strict=True)
    curve: Curve = {"steps": list(steps), "return": list(returns)}
    if "scenes_seen" in record:
        curve["scenes"] = math.ceil(record["scenes_seen"])
    if (folder / run_files.SUMMARY).exists():
        found = run_files.read_json(folder / run_files.SUMMARY)["diagnoses"]
        curve["diagnoses"] = [each["kind"] for each in found]
    return curve | _kl_shares(task, folder) if task.shows_kl else curve


def _kl_shares(task: Task, folder: Path) -> Curve:
    """The median and 99th percentile of KL over target, until the threshold, if all are logged."""
    records = list(run_files.read_metrics(folder))
    if "target_kl" not in records[0] or records[-1]["iterations"] != len(records):
        return {}
    shares = np.array([each["kl"] / each["target_kl"] for each in records])
    solved = (i for i, r in enumerate(records) if (_score(task, r) or -np.inf) >= task.threshold)
    learning = shares[: 1 + next(solved, len(records))]
    return {"kl": [round(float(x), 3) for x in np.quantile(learning, [0.5, 0.99])]}
