"""Measures the agents in TF-Agents' own loops, and writes the tables in docs/tf_agents.md.

Time it on an idle machine. `lengths` only prints.
"""

import tfa_ext  # selects Keras 2, so it comes before TensorFlow

# isort: split
import argparse
import functools
import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import psutil
import speed
import tf_keras
from peers.update_log import log_update
from tf_agents.agents.ppo.ppo_clip_agent import PPOClipAgent
from tf_agents.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.metrics.tf_metrics import AverageReturnMetric
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.utils import common

SEEDS = (11, 12, 13)
AGENTS = {
    "`PPOClipAgent`": PPOClipAgent,
    "Ours": tfa_ext.RndPpoClipAgent,
    "Ours, `use_rnd=False`": functools.partial(tfa_ext.RndPpoClipAgent, use_rnd=False),
}
LOOPS = {"Driver": ("with_driver", 100_000), "`PPOLearner`": ("with_learner", 20_480)}
ENVS, LENGTH, THRESHOLD, MOST_STEPS = 16, 128, 195, 200_000


def run_loop(loop: str, agent: str, seed: int, folder: Path) -> None:
    import stock_loops  # from tests/, which the harness puts on the path

    name, budget = LOOPS[loop]
    for steps, score in getattr(stock_loops, name)(AGENTS[agent], folder, seed):
        log_update(folder, steps, episode_return=score)
        if steps >= budget:
            os._exit(0)  # a dataset that reads ahead from Python can hang the interpreter's exit


def speeds() -> None:
    rows = []
    for loop in LOOPS:
        runs: dict[str, list[harness.Measurement]] = {agent: [] for agent in AGENTS}
        for seed, agent in itertools.product(SEEDS, AGENTS):
            command = [sys.executable, __file__, "--child", loop, agent, str(seed)]
            runs[agent].append(harness.measure(command))
        medians = [statistics.median(x.steps_per_sec() for x in own) for own in runs.values()]
        for (agent, own), median in zip(runs.items(), medians, strict=True):
            first = statistics.median(x.secs_to_first_update for x in own)
            scores = ", ".join(f"{x.metrics[-1]['episode_return']:.0f}" for x in own)
            rates = ", ".join(f"{x.steps_per_sec():,.0f}" for x in own)
            rows.append([loop, agent, rates, f"{median / medians[0]:.2f}×", f"{first:.0f}", scores])
    header = ["Loop", "Agent", "Steps/s", "Against stock", "First update (s)", "Last return"]
    text = f"{harness.table(header, rows)}\nMeasured on {speed.hardware()}.\n"
    harness.publish("tf_agents.md", "speed", text)


def own_loop(make: Callable[..., Any], seed: int, by_episode: bool) -> Iterator[tuple[Any, float]]:
    """Yields the agent and the mean return of 100 episodes after each update."""
    tf_keras.utils.set_random_seed(seed)
    env = TFPyEnvironment(tfa_ext.load_environment("CartPole-v1", ENVS, seed=seed))
    agent = make(env.time_step_spec(), env.action_spec())
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, ENVS, 1001)
    score = AverageReturnMetric(batch_size=ENVS, buffer_size=100)
    parts = (env, agent.collect_policy, [buffer.add_batch, score])
    if by_episode:
        collect = common.function(DynamicEpisodeDriver(*parts, num_episodes=ENVS).run)
    else:
        run = common.function(DynamicStepDriver(*parts, num_steps=10**9).run)
        collect = functools.partial(run, maximum_iterations=LENGTH)
    while True:
        collect()
        agent.train(buffer.gather_all())
        buffer.clear()
        yield agent, float(score.result())


def defaults() -> None:
    def in_own_loop(make: Callable[..., Any], seed: int) -> int | None:
        counted = range(ENVS * LENGTH, MOST_STEPS, ENVS * LENGTH)
        scores = zip(counted, own_loop(make, seed, False), strict=False)
        return next((steps for steps, (_, score) in scores if score >= THRESHOLD), None)

    def command(seed: int) -> int | None:
        def has_passed(record: dict[str, Any], _: Any) -> bool:
            return (record["episode_return"] or 0) >= THRESHOLD

        with tempfile.TemporaryDirectory() as folder:
            brief = {"log_interval_steps": 1, "num_eval_episodes": 0, "callbacks": [has_passed]}
            run = tfa_ext.train_eval(folder, env_name="CartPole-v1", random_seed=seed, **brief)
        return run.summary["env_steps"]

    ways = {
        "`tfa-ext rnd`, after 4,096 warm-up steps": command,
        "`make_agent`": functools.partial(in_own_loop, tfa_ext.make_agent),
        "`RndPpoAgent`": functools.partial(in_own_loop, tfa_ext.RndPpoAgent),
    }
    rows = [
        [name, *(f"{steps:,}" if steps else "never" for steps in map(way, SEEDS))]
        for name, way in ways.items()
    ]
    header = ["Agent from", *(f"Seed {seed}" for seed in SEEDS)]
    harness.publish("tf_agents.md", "defaults", harness.table(header, rows))


def lengths() -> None:
    updates = zip(range(1, 201), own_loop(tfa_ext.RndPpoAgent, SEEDS[0], True), strict=False)
    for update, (agent, score) in updates:
        if update in (1, 2, 5) or update % 25 == 0:
            memory = psutil.Process().memory_info().rss / 2**20
            traces = agent.executor.trace_count()
            print(f"Update {update}: {traces} traces, {memory:.0f} MiB, return {score:.0f}")


def main() -> None:
    parts = {"speed": speeds, "defaults": defaults, "lengths": lengths}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--root_dir", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_loop(*options.child[:2], int(options.child[2]), options.root_dir)
        return
    for name in [options.only] if options.only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
