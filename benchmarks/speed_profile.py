"""Where a step of speed.py's CartPole workload goes, for the table in docs/speed.md.

Run it on an idle machine, as `taskset -c 0 python benchmarks/speed_profile.py`.
"""

import collections
import tempfile
import time
from typing import Any

import harness

import tfa_ext

# isort: split
from gymnasium.wrappers import TimeLimit

from tfa_ext.acting.actor import Actor
from tfa_ext.acting.collector import Collector
from tfa_ext.agents.on_policy import OnPolicy
from tfa_ext.environments.batched import BatchedEnvironment

NUM_ENVS, STEPS = 8, 204_800
SPENT: dict[str, float] = collections.defaultdict(float)


def add_clock(owner: type, method: str, name: str) -> None:
    inner = getattr(owner, method)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = inner(*arguments, **keywords)
        SPENT[name] += time.perf_counter() - start
        return result

    setattr(owner, method, timed)


def main() -> None:
    for method in ("step", "reset"):
        add_clock(TimeLimit, method, "gymnasium")
    add_clock(BatchedEnvironment, "_step", "batch")
    add_clock(Actor, "act", "policy")
    add_clock(Collector, "collect", "collection")
    add_clock(OnPolicy, "learn", "update")
    readings: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as root:
        tfa_ext.train_eval(
            root,
            gin_file="rnd/cartpole.gin",
            gin_param="RndPpoAgent.num_minibatches = 4",
            use_rnd=False,
            num_epochs=4,
            num_parallel_environments=NUM_ENVS,
            num_environment_steps=STEPS,
            num_eval_episodes=0,
            callbacks=[
                lambda record, _: readings.append(
                    SPENT | {"all": time.perf_counter(), "steps": record["env_steps"]}
                )
            ],
        )
    spent = {name: readings[-1][name] - readings[0][name] for name in readings[0]}
    parts = {
        "Gymnasium's own steps and resets": spent["gymnasium"],
        "Calling them, and checking and joining what they return": spent["batch"]
        - spent["gymnasium"],
        "The policy": spent["policy"],
        "Storing the rollout": spent["collection"] - spent["batch"] - spent["policy"],
        "The update": spent["update"],
        "Logging": spent["all"] - spent["collection"] - spent["update"],
    }
    rows = [
        [name, f"{1e6 * secs * NUM_ENVS / spent['steps']:.0f}", f"{secs / spent['all']:.0%}"]
        for name, secs in parts.items()
    ]
    header = ["Part", f"Microseconds for a step of {NUM_ENVS} environments", "Share"]
    harness.publish("speed.md", "profile", harness.table(header, rows))


if __name__ == "__main__":
    main()
