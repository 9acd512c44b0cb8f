"""Runs us, the peers and the floor in turn, and writes the tables in docs/speed.md.

Run it on an idle machine. It resumes; delete benchmarks/results/speed.json to measure again.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import harness
from harness import HERE, gib

PONG = ("--env=PongNoFrameskip-v4", "--num_eval_episodes=0")
CNN = harness.ours("rnd/atari.gin", *harness.NATURE_RND, *PONG, "--num-timesteps=8192")
PPO = [*CNN, "--nouse_rnd"]
RND = [*CNN, "--gin_param=RndBonus.warm_up_steps=1", "--gin_param=RndBonus.update_proportion=0.25"]
ACKTR = harness.ours("acktr", *PONG, "--num-timesteps=16384", "train_eval.log_interval_steps=1")
ACKTR_CNN = [*ACKTR, "--gin_file=acktr/nature_cnn.gin", "--num-timesteps=8320"]
CARTPOLE = harness.ours(
    "rnd/cartpole.gin",
    *("--nouse_rnd", "--num_eval_episodes=0", "--num_parallel_environments=8", "--num_epochs=4"),
    "RndPpoAgent.num_minibatches=4",
)
# DQN as Stable-Baselines3 has it, with none of our additions.
PLAIN_DQN = (
    *("--num_eval_episodes=0", "DqnAgent.head='scalar'", "DqnAgent.double=False"),
    *(
        "DqnAgent.huber=True",
        "DqnAgent.n_steps=1",
        "DqnNetwork.dueling=False",
        "DqnNetwork.layer_norm=False",
    ),
    *("ReplayBuffer.priority_exponent=0", "Adam.max_gradient_norm=10"),
)
DQN = harness.ours(
    "dqn/atari.gin",
    *(
        *PLAIN_DQN,
        "--num-timesteps=1536",
        "train_eval.log_interval_steps=1",
        "DqnAgent.pixels=None",
    ),
    *(
        "DqnNetwork.conv_layers=((32, 8, 4), (64, 4, 2), (64, 3, 1))",
        "DqnNetwork.hidden_sizes=(512,)",
    ),
    *("DqnAgent.batch_size=32", "DqnAgent.updates_per_step=0.25", "DqnAgent.target_period=256"),
    "ReplayBuffer.capacity=20000",
)
CARTPOLE_DQN = harness.ours(
    "dqn/discrete.gin",
    *(*PLAIN_DQN, "--env=CartPole-v1", "--num-timesteps=10240", "train_eval.rollout_length=32"),
    *("DqnNetwork.hidden_sizes=(256, 256)", "DqnAgent.updates_per_step=0.5"),
    "DqnAgent.target_period=128",
)
MAZE = harness.ours(
    "rnd",
    *("--env=MiniGrid-KeyCorridorS4R3-v0", "--num_eval_episodes=0"),
    "train_eval.log_interval_steps=1",
)
FLOOR = [sys.executable, str(HERE / "floor.py")]
MONTEZUMA = harness.ours(
    "rnd",
    "--env=ALE/MontezumaRevenge-v5",
    *("--num_eval_episodes=0", "--num-timesteps=16384", "train_eval.log_interval_steps=1"),
)
EMULATOR = [*FLOOR, "montezuma_revenge"]
MAZES = {
    "Maze, EnvPool": [
        *MAZE,
        *("--num-timesteps=81920", "--gin_param=load_environment.backend='envpool'"),
    ],
    "Maze, Gymnasium": [*MAZE, "--num-timesteps=20480"],
}
STOCK = [sys.executable, str(HERE / "peers/stock_tf_agents.py")]
CORES = ("one core", "two cores")
RATIOS = (  # numerator, denominator
    ("Atari PPO", "Atari PPO, Stable-Baselines3"),
    ("Atari PPO", "Atari PPO, stock TF-Agents"),
    ("Atari RND-PPO", "Atari RND-PPO, floor"),
)
CARTPOLE_RATIOS = tuple(
    (f"Our PPO, {cores}", f"{peer}, {cores}")
    for cores in CORES
    for peer in ("Stable-Baselines3", "SBX", "rejax")
)
ACKTR_RATIOS = (
    ("Atari ACKTR", "Atari A2C, Stable-Baselines3"),
    ("Atari ACKTR, convolutions", "Atari A2C, Stable-Baselines3"),
)
EXPLORATION_RATIOS = (
    *((f"Montezuma, {cores}", f"The emulator alone, {cores}") for cores in CORES),
    ("Maze, EnvPool", "Maze, Gymnasium"),
)
DQN_RATIOS = (
    ("Atari DQN", "Atari DQN, Stable-Baselines3"),
    ("CartPole DQN", "CartPole DQN, Stable-Baselines3"),
)


def workloads(peers: Path) -> dict[str, list[str]]:
    return {
        "Atari PPO": PPO,
        "Atari PPO, Stable-Baselines3": harness.sb3(peers, "ppo", "8192"),
        "Atari PPO, stock TF-Agents": [*STOCK, "128", "2"],
        "Atari RND-PPO": RND,
        "Atari RND-PPO, floor": FLOOR,
    }


def cartpole_workloads(peers: Path) -> dict[str, list[str]]:
    in_jax = [str(harness.install_peers(peers)), str(HERE / "peers/in_jax.py")]
    commands = {
        "Our PPO": CARTPOLE,
        "Stable-Baselines3": harness.sb3(peers, "cartpole", "20480"),
        "SBX": [*in_jax, "sbx", "20480"],
        "rejax": [*in_jax, "rejax", "204800"],
    }
    return on_each_count_of_cores(commands)


def exploration_workloads(_: Path) -> dict[str, list[str]]:
    return on_each_count_of_cores({"Montezuma": MONTEZUMA, "The emulator alone": EMULATOR}) | MAZES


def on_each_count_of_cores(commands: dict[str, list[str]]) -> dict[str, list[str]]:
    usable = list(map(str, sorted(os.sched_getaffinity(0))))
    return {
        f"{name}, {cores}": ["taskset", "-c", ",".join(usable[:count]), *command]
        for count, cores in enumerate(CORES, 1)
        for name, command in commands.items()
    }


def acktr_workloads(peers: Path) -> dict[str, list[str]]:
    return {
        "Atari ACKTR": ACKTR,
        "Atari ACKTR, convolutions": ACKTR_CNN,
        "Atari A2C, Stable-Baselines3": harness.sb3(peers, "a2c", "6400"),
    }


def dqn_workloads(peers: Path) -> dict[str, list[str]]:
    return {
        "Atari DQN": DQN,
        "Atari DQN, Stable-Baselines3": harness.sb3(peers, "dqn", "2048"),
        "CartPole DQN": CARTPOLE_DQN,
        "CartPole DQN, Stable-Baselines3": harness.sb3(peers, "dqn_cartpole", "5120"),
    }


TABLES = {
    "speed": (workloads, RATIOS),
    "cartpole": (cartpole_workloads, CARTPOLE_RATIOS),
    "acktr": (acktr_workloads, ACKTR_RATIOS),
    "dqn": (dqn_workloads, DQN_RATIOS),
    "exploration": (exploration_workloads, EXPLORATION_RATIOS),
}


def bytes_per_step(results: harness.Results) -> str:
    """How the peak grows from rollouts of 32 steps to rollouts of 128, with 32 games."""
    shorter = {
        "Atari RND-PPO": [*RND, "--gin_param=train_eval.rollout_length=32", "--num-timesteps=2048"],
        "Atari PPO, stock TF-Agents": [*STOCK, "32", "2"],
    }
    slopes = []
    for name, command in shorter.items():
        key = f"{name}, 32 steps"
        if key not in results:
            results[key] = [measure(key, command)]
        peak = max(run["peak"] for run in results[name])
        slopes.append((peak - results[key][0]["peak"]) / (32 * (128 - 32)))
    return (
        f"From rollouts of 32 steps to 128, the peak grows by {slopes[0] / 1e3:.0f} kB a step for "
        f"RND-PPO, and by {slopes[1] / 1e3:.0f} kB for stock TF-Agents' PPO.\n"
    )


def measure(name: str, command: list[str]) -> dict[str, Any]:
    if FLOOR[-1] in command:
        floor = json.loads(subprocess.check_output(command).splitlines()[-1])
        return {"steps_per_sec": floor.get("rnd", floor["emulator"]), "parts": floor}
    run = harness.measure(command)
    return {
        "steps_per_sec": run.steps_per_sec(),
        "first": run.secs_to_first_update,
        "peak": run.peak_bytes,
    }


def report(names: list[str], pairs: Sequence[tuple[str, str]], results: harness.Results) -> str:
    rows, speed = [], {}
    for name in names:
        runs = results[name]
        speed[name] = statistics.median(run["steps_per_sec"] for run in runs)
        each = ", ".join(f"{run['steps_per_sec']:,.0f}" for run in runs)
        first, peak = ([run[key] for run in runs if key in run] for key in ("first", "peak"))
        extra = [f"{statistics.median(first):.1f}", gib(max(peak))] if peak else ["", ""]
        rows.append([name, f"{speed[name]:,.0f}", each, *extra])
    ratios = [[f"{a} against {b}", f"{speed[a] / speed[b]:.2f}×"] for a, b in pairs]
    header = ["Work", "Steps/s", "Each run", "First update (s)", "Peak (GiB)"]
    return harness.table(["Ratio", "Measured"], ratios) + "\n" + harness.table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=harness.PEERS)
    parser.add_argument("--only", choices=TABLES, help="one of the tables")
    options = parser.parse_args()
    results = harness.Results("speed")
    for table in [options.only] if options.only else TABLES:
        make_commands, pairs = TABLES[table]
        commands = make_commands(options.peers)
        for repeat in range(options.repeats):
            for name in commands:
                if len(results.get(name, [])) <= repeat:
                    results[name] = [*results.get(name, []), measure(name, commands[name])]
                    print(name, results[name][-1], flush=True)
        growth = f"\n{bytes_per_step(results)}" if table == "speed" else ""
        harness.publish("speed.md", table, report(list(commands), pairs, results) + growth)


if __name__ == "__main__":
    main()
