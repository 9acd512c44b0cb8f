"""Where a step of CartPole and a step of Montezuma's Revenge go, for the tables in docs/speed.md.

Run it on an idle machine. Times are those of the trainer's own thread, on one core.
"""

import collections
import os
import tempfile
import time
from typing import Any

import harness

from tfa_ext.cli import process

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
process.load_package()

# isort: split
from ale_py.vector_env import AtariVectorEnv  # noqa: E402
from gymnasium.wrappers import TimeLimit  # noqa: E402

import tfa_ext  # noqa: E402
from tfa_ext.acting.actor import Actor  # noqa: E402
from tfa_ext.acting.collector import Collector  # noqa: E402
from tfa_ext.agents.on_policy import OnPolicy  # noqa: E402
from tfa_ext.compute.executor import Executor  # noqa: E402
from tfa_ext.environments.atari.console.batch import Batch  # noqa: E402
from tfa_ext.exploration.count import Count  # noqa: E402

SPENT: dict[str, float] = collections.defaultdict(float)
CLOCKS = {
    "environment": [(TimeLimit, "step"), (TimeLimit, "reset")]
    + [(each, method) for each in (AtariVectorEnv, Batch) for method in ("send", "recv")],
    "policy": [(Actor, "decide")],
    "collection": [(Collector, "collect")],
    "count": [(Count, "weigh")],
    "passes": [(Executor, "call")],
    "update": [(OnPolicy, "learn")],
}
MONTEZUMA = {"env_name": "ALE/MontezumaRevenge-v5", "num_environment_steps": 30_720}
RUNS = {
    "CartPole": {
        "gin_file": "rnd/cartpole.gin",
        "gin_param": "RndPpoAgent.num_minibatches = 4",
        "use_rnd": False,
        "num_epochs": 4,
        "num_parallel_environments": 8,
        "num_environment_steps": 204_800,
    },
    "Montezuma's Revenge": MONTEZUMA,
    "The same on ALE": MONTEZUMA | {"gin_param": "load_environment.backend = 'ale'"},
}


def add_clock(owner: type, method: str, name: str) -> None:
    inner = getattr(owner, method)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        start, wall = time.thread_time(), time.perf_counter()
        result = inner(*arguments, **keywords)
        SPENT[name] += time.thread_time() - start
        SPENT[f"{name} wall"] += time.perf_counter() - wall
        return result

    setattr(owner, method, timed)


def microseconds(options: dict[str, Any]) -> dict[str, float]:
    readings: list[dict[str, float]] = []

    def read(record: dict[str, Any], _: Any) -> None:
        clocks = {"own": time.thread_time(), "all": time.perf_counter()}
        readings.append(SPENT | clocks | {"steps": record["env_steps"]})

    with tempfile.TemporaryDirectory() as root:
        tfa_ext.train_eval(root, num_eval_episodes=0, callbacks=[read], **options)
    first, last = readings[1], readings[-1]
    spent = collections.defaultdict(float, {k: last[k] - first.get(k, 0) for k in last})
    ours = {
        "Ours: checking, copying and storing": spent["collection"]
        - spent["environment"]
        - spent["policy"],
        "Ours: the count": spent["count"],
        "Ours: the rest of the update": spent["update"] - spent["count"] - spent["passes"],
        "Ours: logging": spent["own"] - spent["collection"] - spent["update"],
    }
    parts = {
        "The environment and the policy": spent["all"] - spent["passes wall"] - sum(ours.values()),
        "The update's graphs": spent["passes wall"],
        **ours,
        "Ours in all": sum(ours.values()),
    }
    return {name: 1e6 * secs / spent["steps"] for name, secs in parts.items()}


def main() -> None:
    for name, methods in CLOCKS.items():
        for owner, method in methods:
            add_clock(owner, method, name)
    columns = list(map(microseconds, RUNS.values()))
    rows = [[name, *(f"{each[name]:.1f}" for each in columns)] for name in columns[0]]
    harness.publish("speed.md", "profile", harness.table(["Microseconds for a step", *RUNS], rows))


if __name__ == "__main__":
    main()
