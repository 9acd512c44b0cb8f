"""Runs us, the peers and the floor in turn, and writes the tables in docs/speed.md.

Run it on an idle machine. Everything takes all its cores, and a GPU if it has one. It resumes, and
starts anew on other hardware or once benchmarks/results/speed.json is deleted.
"""

import argparse
import json
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import harness
from harness import HERE, gib

from tfa_ext.supervision import devices
from tfa_ext.supervision.memory import limits

CORES = limits.cpu_limit()
SCALE = max(1, CORES // 2)  # a larger machine takes more steps, so that a timing lasts as long
BRIEF = ("--num_eval_episodes=0", "train_eval.log_interval_steps=1")
PONG = ("--env=PongNoFrameskip-v4", *BRIEF)


def steps(count: int) -> str:
    return f"--num-timesteps={count * SCALE}"


MONTEZUMA = harness.ours("rnd", "--env=ALE/MontezumaRevenge-v5", *BRIEF, steps(61_440))
ON_ALE = "--gin_param=load_environment.backend='ale'"
PAPER = harness.ours("rnd/montezuma_paper.gin", *BRIEF, steps(32_768), "RndBonus.warm_up_steps=1")
CNN = harness.ours("rnd/atari.gin", *harness.NATURE_RND, *PONG, steps(12_288))
PPO = [*CNN, "--nouse_rnd"]
RND = [*CNN, "--gin_param=RndBonus.warm_up_steps=1", "--gin_param=RndBonus.update_proportion=0.25"]
ACKTR = harness.ours("acktr", *PONG, steps(32_768))
ACKTR_CNN = [*ACKTR, "--gin_file=acktr/nature_cnn.gin", steps(16_640)]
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
MAZE = harness.ours("rnd", "--env=MiniGrid-KeyCorridorS4R3-v0", *BRIEF)
FLOOR = [sys.executable, str(HERE / "floor.py")]
STOCK = [sys.executable, str(HERE / "peers/stock_tf_agents.py"), "128", "2"]


class Work(NamedTuple):
    ours: list[str]
    peers: dict[str, list[str]] = {}
    floor: tuple[str, ...] = ()  # the arguments of floor.py


def atari(peers: Path) -> dict[str, Work]:
    def sb3(workload: str, count: int) -> list[str]:
        return harness.sb3(peers, workload, str(count * SCALE))

    def loop(workload: str) -> list[str]:
        script = HERE / "peers/one_file.py"
        return list(map(str, (harness.install_peers(peers), script, workload, 12_288 * SCALE)))

    of_ppo = {"Stable-Baselines3": sb3("ppo", 12_288), "A PyTorch loop": loop("ppo")}
    a2c = {"Stable-Baselines3's A2C": sb3("a2c", 12_800)}
    return {
        "Montezuma, the defaults": Work(MONTEZUMA, {}, ("montezuma_revenge", "32", "default")),
        "The same on ALE": Work([*MONTEZUMA, ON_ALE], {}, ("montezuma_revenge", "32", "default")),
        "Montezuma, the paper's RND": Work(PAPER, {}, ("montezuma_revenge", "128", "paper")),
        "PPO, convolutions": Work(PPO, of_ppo | {"Stock TF-Agents": STOCK}, ("pong", "32", "ppo")),
        "RND-PPO, convolutions": Work(RND, {"A PyTorch loop": loop("rnd")}, ("pong", "32", "rnd")),
        "ACKTR, convolutions": Work(ACKTR_CNN, a2c, ("pong", "32", "acktr_cnn")),
        "ACKTR, the defaults": Work(ACKTR, {}, ("pong", "32", "acktr")),
        "DQN, convolutions": Work(DQN, {"Stable-Baselines3": sb3("dqn", 2048)}),
    }


def others(peers: Path) -> dict[str, Work]:
    in_jax = [str(harness.install_peers(peers)), str(HERE / "peers/in_jax.py")]
    of_ppo = {
        "Stable-Baselines3": harness.sb3(peers, "cartpole", "20480"),
        "SBX": [*in_jax, "sbx", "20480"],
        "rejax": [*in_jax, "rejax", "204800"],
    }
    of_dqn = {"Stable-Baselines3": harness.sb3(peers, "dqn_cartpole", "5120")}
    envpool = "--gin_param=load_environment.backend='envpool'"
    return {
        "CartPole, PPO": Work(CARTPOLE, of_ppo),
        "CartPole, DQN": Work(CARTPOLE_DQN, of_dqn),
        "A maze in EnvPool": Work([*MAZE, "--num-timesteps=81920", envpool]),
        "A maze in Gymnasium": Work([*MAZE, "--num-timesteps=40960"]),
    }


TABLES: dict[str, Callable[[Path], dict[str, Work]]] = {"atari": atari, "others": others}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = dict(map(str.strip, x.split(":", 1)) for x in lines if ":" in x)
    name = (
        f"{cpu.get('model name', platform.machine())} (family {cpu.get('cpu family', 'unknown')})"
    )
    gpus = [each.name for each in devices.probe_gpus(120).usable]
    return f"{CORES} cores of {name}, with {gpus[0] if gpus else 'no GPU'}"


def measure(command: list[str]) -> dict[str, Any]:
    if FLOOR[-1] in command:
        return json.loads(subprocess.check_output(command).splitlines()[-1])
    run = harness.measure(command)
    return {"speed": run.steps_per_sec(), "first": run.secs_to_first_update, "peak": run.peak_bytes}


def commands_of(name: str, work: Work) -> dict[str, list[str]]:
    peers = {f"{name}: {peer}": command for peer, command in work.peers.items()}
    return {name: work.ours, **peers} | (
        {f"{name}: floor": [*FLOOR, *work.floor]} if work.floor else {}
    )


def report(works: dict[str, Work], results: harness.Results) -> str:
    def median(name: str, key: str = "speed") -> float:
        return statistics.median(run[key] for run in results[name])

    def row(name: str, label: str) -> dict[str, str]:
        return {
            "Work": label,
            "Steps/s": ", ".join(f"{run['speed']:,.0f}" for run in results[name]),
            "First update (s)": f"{median(name, 'first'):.0f}",
            "Peak (GiB)": gib(max(run["peak"] for run in results[name])),
        }

    rows = []
    for name, work in works.items():
        rows.append(row(name, name))
        if work.floor:
            alone = [median(f"{name}: floor", part) for part in ("emulator", "passes")]
            rows[-1]["ALE alone; the passes alone"] = "; ".join(f"{x:,.0f}" for x in alone)
        rows += [row(f"{name}: {peer}", f"*{peer}*") for peer in work.peers]
    return harness.table_of(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=harness.PEERS)
    parser.add_argument("--only", choices=TABLES, help="one of the tables")
    options, machine = parser.parse_args(), hardware()
    if (stored := harness.Results("speed")).get("hardware") != machine:
        stored.path.unlink(missing_ok=True)
    results = harness.Results("speed")
    results["hardware"] = machine
    harness.publish("speed.md", "hardware", f"The tables are from {machine}.\n")
    for table in [options.only] if options.only else TABLES:
        works = TABLES[table](options.peers)
        for repeat in range(options.repeats):
            for each in works.items():
                for name, command in commands_of(*each).items():
                    if len(results.get(name, [])) <= repeat:
                        results[name] = [*results.get(name, []), measure(command)]
                        print(name, results[name][-1], flush=True)
        harness.publish("speed.md", table, report(works, results))


if __name__ == "__main__":
    main()
