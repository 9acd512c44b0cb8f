"""Trains presets on several seeds and tabulates the scores. Repeat the command to resume.

python benchmarks/learning.py [--only WORD]                 the table in docs/results.md
python benchmarks/learning.py --gin_file=mine.gin --algorithm=rnd --seeds 1 2 3
"""

import argparse
import re
from pathlib import Path
from typing import Any, NamedTuple

import harness


class Task(NamedTuple):
    command: list[str]
    threshold: float
    seeds: tuple[int, ...] = (1, 2, 3)


def preset(name: str, threshold: float, *arguments: str, seeds: range = range(1, 4)) -> Task:
    # A hundred episodes, except where both the task and the greedy policy are deterministic.
    episodes = [] if "deep_sea" in name else ["--num_eval_episodes=100"]
    return Task(harness.ours(name, *episodes, *arguments), threshold, tuple(seeds))


TASKS = {
    "RND-PPO, CartPole-v1": preset("rnd/cartpole.gin", 475),
    "RND-PPO, Pendulum-v1": preset("rnd/continuous.gin", -250),
    "RND-PPO, Deep Sea 20": preset("rnd/deep_sea.gin", 0.9, seeds=range(1, 6)),
    "PPO, Deep Sea 20": preset("rnd/deep_sea.gin", 0.9, "--nouse_rnd", seeds=range(1, 6)),
    "ACKTR, CartPole-v1": preset("acktr/cartpole.gin", 475, seeds=range(4, 7)),
    "ACKTR, Acrobot-v1": preset("acktr/acrobot.gin", -100),
    "ACKTR, Pendulum-v1": preset("acktr/continuous.gin", -250, seeds=range(4, 7)),
}


def run(name: str, task: Task, seed: int, runs: Path) -> dict[str, Any]:
    folder = runs / re.sub(r"\W+", "-", f"{name} {seed}").lower()
    # One thread, since the thread count changes rounding and so a seed's result.
    flags = [f"--random_seed={seed}", "--gin_param=train_eval.num_threads=1"]
    result = harness.measure([*task.command, *flags], folder)
    curve = [
        [m["env_steps"] + m["warm_up_steps"], round(m["eval_return"], 3)]
        for m in result.metrics
        if "eval_return" in m
    ]
    return {"steps_and_eval_return": curve}


def row(name: str, task: Task, results: harness.Results) -> list[Any]:
    curves = [results[f"{name}, seed {seed}"]["steps_and_eval_return"] for seed in task.seeds]
    reached = [
        next((f"{s / 1e3:.0f}k" for s, r in c if r >= task.threshold), "never") for c in curves
    ]
    finals = ", ".join(f"{curve[-1][1]:.3g}" for curve in curves)
    seeds = ", ".join(map(str, task.seeds))
    return [name, seeds, f"{curves[0][-1][0]:,}", finals, task.threshold, ", ".join(reached)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the tasks whose name has this")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--gin_file", help="your own configuration, in place of the presets")
    parser.add_argument("--algorithm", default="rnd")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--threshold", type=float, default=0.0)
    options = parser.parse_args()
    tasks, results = TASKS, harness.Results("learning")
    if options.gin_file:
        command = harness.ours(options.algorithm, f"--gin_file={options.gin_file}")
        tasks = {options.gin_file: Task(command, options.threshold, tuple(options.seeds))}
        results = harness.Results("learning", options.runs)

    rows = []
    for name, task in tasks.items():
        for seed in task.seeds:
            if options.only in name and f"{name}, seed {seed}" not in results:
                results[f"{name}, seed {seed}"] = run(name, task, seed, options.runs)
        if all(f"{name}, seed {seed}" in results for seed in task.seeds):
            rows.append(row(name, task, results))
    header = [
        "Agent and task",
        "Seeds",
        "Steps",
        "Final evaluation, by seed",
        "Threshold",
        "First reached at",
    ]
    if options.gin_file:
        print(harness.table(header, rows))
    else:
        harness.publish("results.md", "learning", harness.table(header, rows))


if __name__ == "__main__":
    main()
