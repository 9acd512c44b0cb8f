"""Trains jobs side by side, one thread each, and keeps their learning curves."""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness

import tfa_ext
from evidence.tasks import Job, Task
from tfa_ext.reporting import run_files
from tfa_ext.supervision.memory import limits

Curve = dict[str, Any]
_MAX_POINTS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", help="train only what has this in its name")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=limits.cpu_limit(), help="runs side by side")
    parser.add_argument("--peers", type=Path, default=harness.PEERS)


def bindings(job: Job) -> list[str]:
    task = job.task
    settings = {
        "random_seed": job.seed,
        "num_threads": 1,  # the thread count changes rounding, and so a seed's result
        "num_environment_steps": task.steps,
        "eval_interval_steps": task.interval,
        "num_eval_episodes": task.episodes,
    }
    given = [f"train_eval.{name}={value}" for name, value in settings.items() if value is not None]
    return [*job.arm.bindings, *given, "load_environment.num_threads=1"]


def peer_command(job: Job, peers: Path) -> list[str]:
    task, script = job.task, harness.HERE / "peers/sb3_zoo.py"
    arguments = (task.name, task.steps, task.interval, task.episodes, job.seed)
    return list(map(str, (harness.install_peers(peers), script, *arguments)))


def steps_to_threshold(curve: Curve, threshold: float) -> int | None:
    points = zip(curve["steps"], curve["return"], strict=True)
    return next((steps for steps, score in points if score >= threshold), None)


class Runner:
    """A finished job is read from its results, and an unfinished one resumes from `runs`."""

    def __init__(self, runs: Path, peers: Path, side_by_side: int) -> None:
        self._runs, self._peers, self._side_by_side = runs, peers, side_by_side
        self._lock = threading.Lock()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["evidence.preload"])
        # The fork server does not inherit the script's place on the import path.
        paths = [str(harness.HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"

    def run(self, jobs: Iterable[Job], results: harness.Results) -> None:
        def run_one(job: Job) -> None:
            curve = self._train(job)
            with self._lock:
                results[job.name] = curve
                reached = steps_to_threshold(curve, job.task.threshold)
                print(
                    f"{job.name}: ends at {curve['return'][-1]}, threshold at {reached}", flush=True
                )

        with ThreadPoolExecutor(self._side_by_side) as pool:
            list(pool.map(run_one, [job for job in jobs if job.name not in results]))

    def _train(self, job: Job) -> Curve:
        folder = self._runs / re.sub(r"[^\w.]+", "-", job.name).lower()
        folder.parent.mkdir(parents=True, exist_ok=True)
        if job.arm.gin_files:
            child = self._context.Process(target=_train_ours, args=(job, folder))
            child.start()
            child.join()
            if child.exitcode:
                raise RuntimeError(f"{job.name} failed:\n{harness.end_of_log(folder)}")
        else:
            with self._lock:
                command = peer_command(job, self._peers)
            (folder / run_files.METRICS).unlink(missing_ok=True)  # the peer cannot resume
            subprocess.run([*command, f"--root_dir={folder}"], check=True)
        return _read_curve(job.task, folder) | (_replay(job, folder) if job.task.replays else {})


def _train_ours(job: Job, folder: Path) -> None:
    with open(f"{folder}.log", "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    tfa_ext.train_eval(
        folder,
        gin_file=job.arm.gin_files,
        gin_param=bindings(job),
        callbacks=[lambda record, _: _is_over(job.task, record)],
    )


def _replay(job: Job, folder: Path) -> Curve:
    flags = ["--policy=latest", f"--num_eval_episodes={job.task.replays}"]
    subprocess.run([sys.executable, "-m", "tfa_ext", "evaluate", folder, *flags], check=True)
    played = run_files.read_json(folder / run_files.EVALUATION)
    return {"rooms": played["rooms"], "scores": played["returns"]}


def _score(task: Task, record: dict[str, Any]) -> float | None:
    if task.episodes != 0:
        return record.get("eval_return")
    # The first episodes to end are the lucky ones.
    return record["episode_return"] if record["episodes"] >= run_files.RECENT_EPISODES else None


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
    return {"steps": list(steps), "return": list(returns)}
