"""Measures the search and the policies that learn its routes, and writes docs/search.md's tables.

Give words to run only the jobs whose name has them all. Finished jobs are not run again.
The control tasks need `pip install dm_control==1.0.27 mujoco==3.2.7 shimmy gymnasium-robotics`.

    python benchmarks/saved_states.py search count
    python benchmarks/saved_states.py policy Montezuma 11
"""

import tfa_ext  # selects Keras 2, so it comes before TensorFlow

# isort: split
import argparse
import collections
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
from evidence import judges

from tfa_ext.environments.loading import inspect_environment
from tfa_ext.environments.simulator import Simulators
from tfa_ext.saved_states.search import Search

MILLION, EPISODES, SEEDS = 1_000_000, 100, (11, 12, 13, 14, 15)
MONTEZUMA, SEARCH_STEPS = "ALE/MontezumaRevenge-v5", 3 * MILLION
PAPERS_CAP = 4500  # steps in an Atari episode, as in the RND paper


class Task(NamedTuple):
    name: str
    env_name: str
    steps: int
    search_steps: int  # 0 is RND-PPO alone
    seeds: int
    metric: str = "return"
    has_bonus: bool = False  # beside a search


CONTROL = [
    Task("Sparse swing-up", "shimmy:dm_control/cartpole-swingup_sparse-v0", MILLION, 100_000, 3),
    Task("Large maze", "evidence.large_maze:LargeMaze-v0", MILLION, 200_000, 3, "info/success"),
]
TASKS = [
    Task("Montezuma's Revenge", MONTEZUMA, 8 * MILLION, 1_500_000, 3),
    Task("Montezuma's Revenge, long", MONTEZUMA, 25 * MILLION, 3 * MILLION, 1),
    Task("Venture", "ALE/Venture-v5", 5 * MILLION, MILLION, 2),
    *(
        Task(game, f"ALE/{game.replace(' ', '')}-v5", 4 * MILLION, search_steps, 1)
        for game in ("Private Eye", "Pitfall", "Gravitar")
        for search_steps in (MILLION, 0)
    ),
    *CONTROL,
    *(each._replace(name=f"{each.name}, with the bonus", has_bonus=True) for each in CONTROL),
]


def search(judge: Callable[..., Any], seed: int) -> dict[str, Any]:
    simulators, began = Simulators(inspect_environment(MONTEZUMA)), time.process_time()
    with contextlib.closing(Search(simulators, seed, SEARCH_STEPS, judge)) as searching:
        searching.warm_up()
        while searching.steps < SEARCH_STEPS:
            searching.advance()
        return searching.metrics() | {"cpu_secs": time.process_time() - began}


def policy(task: Task, seed: int, folder: Path) -> dict[str, Any]:
    flags = [f"--env_name={task.env_name}", f"--num_environment_steps={task.steps}"]
    flags += [f"--search_steps={task.search_steps}", f"--random_seed={seed}"]
    flags += ["--nouse_rnd"] * bool(task.search_steps and not task.has_bonus)
    if task.env_name.startswith("ALE/"):
        flags.append(f"--gin_param=train_eval.max_eval_episode_steps={PAPERS_CAP}")
    try:
        run = harness.measure(harness.ours("rnd", *flags), folder)
    except RuntimeError as error:
        if "The search found no reward" not in str(error):
            raise
        return {"search_steps": task.search_steps, "route_return": 0, "score": None}
    played = tfa_ext.evaluate(folder, num_eval_episodes=EPISODES, policy="latest")
    (score,) = played.means[task.metric].values()
    found = {name: run.summary[name] for name in ("env_steps", "search_steps", "wall_secs")}
    route = {name: run.metrics[-1].get(name) for name in ("route_return", "route_length")}
    memory = {name: run.summary[name] for name in ("peak_rss_bytes", "planned_peak_bytes")}
    return found | route | memory | {"score": list(score)}


def name_of(task: Task, seed: int) -> str:
    return f"policy {task.name} {'guided' if task.search_steps else 'alone'} {seed}"


def jobs(runs: Path) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    for name, judge in judges.ALL.items():
        for seed in SEEDS:
            yield f"search {name} {seed}", functools.partial(search, judge, seed)
    for task in TASKS:
        for seed in SEEDS[: task.seeds]:
            folder = runs / "_".join(name_of(task, seed).replace("'", "").split()[1:])
            yield name_of(task, seed), functools.partial(policy, task, seed, folder)


def publish(results: harness.Results) -> None:
    scores = collections.defaultdict(list)
    for name in judges.ALL:
        for found in filter(None, (results.get(f"search {name} {seed}") for seed in SEEDS)):
            scores[name].append(found["best_return"])
    rows = [[name, listed(x), listed([statistics.median(x)])] for name, x in scores.items()]
    header = ["Ranked by", "Best return, from seed 11 on", "Median"]
    harness.publish("search.md", "judges", harness.table(header, rows))
    rows = []
    for task in TASKS:
        if runs := list(filter(None, (results.get(name_of(task, seed)) for seed in SEEDS))):
            routes = [x["route_return"] for x in runs if task.search_steps]
            searched = listed([x["search_steps"] / MILLION for x in runs]) if routes else "none"
            cells = [task.name, f"{task.steps // MILLION}", searched, listed(routes)]
            if trained := [x for x in runs if x["score"]]:
                minutes = np.mean([x["wall_secs"] for x in trained]) / 60
                rows.append([*cells, listed([x["score"][0] for x in trained]), f"{minutes:.0f}"])
            else:
                rows.append([*cells, "none", ""])
    header = ["Task", "Million steps", "Of them searching", "Route", "Policy", "Minutes"]
    harness.publish("search.md", "policies", harness.table(header, rows))


def listed(values: list[float]) -> str:
    return "; ".join(f"{x:,.0f}" if abs(x) >= 10 else f"{x:.2g}" for x in values)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*")
    parser.add_argument("--runs", type=Path, default=harness.ROOT / "runs/saved_states")
    options, results = parser.parse_args(), harness.Results("saved_states")
    for name, job in jobs(options.runs):
        if name not in results and all(word in name for word in options.words):
            results[name] = job()
            print(name, results[name], flush=True)
    publish(results)


if __name__ == "__main__":
    main()
