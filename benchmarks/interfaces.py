"""CPU seconds of every public call and command, on a small and on a large input.

No default was tuned on these inputs. Give words to time only the rows that contain one of them.
A command's time includes its start and its child processes. A call's is that of a process which
has imported TensorFlow, and includes any compiling unless the row says that it is warm.
"""

import contextlib
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness

import tfa_ext

# isort: split
import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

Job = Callable[[], Any]
Row = tuple[str, Callable[[Any], Job], dict[str, Any]]  # name, what prepares a job, and its inputs
VECTOR, SHORT, GAME = "BipedalWalker-v3", "Blackjack-v1", "ALE/Boxing-v5"
MAZE = "CliffWalking-v1"


def command(*arguments: Any) -> Job:
    line = [sys.executable, "-m", "tfa_ext", *map(str, arguments)]
    return lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL)


def new_folder() -> str:
    return tempfile.mkdtemp(dir=".")


def training(algorithm: str, env_name: str) -> Callable[[int], Job]:
    flags = [algorithm, f"--env_name={env_name}"]
    flags += ["--num_eval_episodes=2"] * (algorithm != "search")
    return lambda n: command(*flags, f"--root_dir={new_folder()}", f"--num_environment_steps={n}")


def train_eval(steps: int) -> Job:
    return lambda: tfa_ext.train_eval(new_folder(), env_name=VECTOR, num_environment_steps=steps)


@functools.cache
def stored(env_name: str, use_rnd: bool = False) -> Path:
    sizes = {"num_environment_steps": 64, "num_parallel_environments": 2, "rollout_length": 32}
    options = {"env_name": env_name, "use_rnd": use_rnd, "num_eval_episodes": 1}
    return tfa_ext.train_eval(new_folder(), **sizes, **options).root_dir


def acting(env_name: str) -> Job:
    run = tfa_ext.load(stored(env_name))
    observation, _ = run.make_env().reset(seed=0)
    run.act(observation)
    return lambda: [run.act(observation) for _ in range(1000)]


def evaluating(env_name: str, **options: Any) -> Callable[[int], Job]:
    def prepare(count: int) -> Job:
        return functools.partial(
            tfa_ext.evaluate, stored(env_name), num_eval_episodes=count, **options
        )

    return prepare


def filming(env_name: str, use_rnd: bool) -> Callable[[int], Job]:
    """The episode is not ended by the task, so it lasts for the given steps."""

    def prepare(steps: int) -> Job:
        limits = ("load_environment.max_episode_steps", "train_eval.max_eval_episode_steps")
        options = {"video": "film.mp4", "gin_param": [f"{each} = {steps}" for each in limits]}
        root = stored(env_name, use_rnd)
        return lambda: tfa_ext.evaluate(root, num_eval_episodes=1, **options)

    return prepare


@functools.cache
def many_runs(count: int) -> str:
    """Four groups of seeds. Each run has logged 5,000 lines."""
    folder, original, rng = new_folder(), stored(VECTOR), np.random.default_rng(0)
    last = json.loads((original / "metrics.jsonl").read_text().splitlines()[-1])
    for number in range(count):
        root = Path(shutil.copytree(original, f"{folder}/{number}"))
        with open(root / "operative_config.gin", "a") as file:
            file.write(f"train_eval.random_seed = {number}\nRndPpoAgent.gamma = 0.9{number % 4}\n")
        with open(root / "metrics.jsonl", "a") as file:
            for line in range(2, 5001):
                record = {key: (x or 1) * rng.uniform(0.5, 1) for key, x in last.items()}
                file.write(json.dumps(record | {"env_steps": 64 * line, "warm_up_steps": 0}) + "\n")
    return folder


def reporting(suffix: str) -> Callable[[int], Job]:
    return lambda count: command("report", many_runs(count), f"--output=report.{suffix}")


def sweeping(trials: int) -> Job:
    flags = (f"--env_name={SHORT}", "--num_environment_steps=2048", "--seeds=1", "--jobs=1")
    vary = ("--vary=Adam.learning_rate=log(1e-4, 1e-2)", f"--trials={trials}")
    return command("sweep", "rnd", "--nouse_rnd", f"--root_dir={new_folder()}", *flags, *vary)


def stepping(env_name: str) -> Callable[[int], Job]:
    def job(count: int) -> None:
        with tfa_ext.load_environment(env_name, count, seed=0) as env:
            spec = env.action_spec()
            env.reset()
            for _ in range(100):
                env.step(np.zeros((count, *spec.shape), spec.dtype))

    return lambda count: functools.partial(job, count)


def serving(env_name: str) -> Job:
    policy = tf.saved_model.load(str(stored(env_name) / "policy"))
    (spec,) = policy.signatures["serving_default"].structured_input_signature[1].values()
    observation = tf.zeros([1, *spec.shape[1:]], spec.dtype)
    policy.greedy(observation)
    return lambda: [policy.greedy(observation) for _ in range(1000)]


def making(env_name: str) -> Job:
    with tfa_ext.load_environment(env_name, 1, seed=0) as env:
        return functools.partial(tfa_ext.make_agent, env.time_step_spec(), env.action_spec())


def updating(is_warm: bool) -> Callable[[int], Job]:
    def prepare(count: int) -> Job:
        env = TFPyEnvironment(tfa_ext.load_environment(VECTOR, count, seed=0))
        agent = tfa_ext.RndPpoAgent(env.time_step_spec(), env.action_spec())
        buffer = TFUniformReplayBuffer(agent.collect_data_spec, count, 129)
        driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=10**9)
        tf.function(driver.run)(maximum_iterations=129)
        job = functools.partial(agent.train, buffer.gather_all())
        for _ in range(2 * is_warm):
            job()
        return job

    return prepare


def fitting(optimizer: Callable[[Any], Any]) -> Callable[[int], Job]:
    def job(width: int) -> None:
        dense = functools.partial(tf_keras.layers.Dense, width, "tanh")
        layers = [tf_keras.Input([32]), dense(), dense(), tf_keras.layers.Dense(1)]
        model, x = tf_keras.Sequential(layers), np.random.normal(size=(200 * 128, 32))
        model.compile(optimizer(model), "mse")
        model.fit(x, x[:, 0] * x[:, 1], batch_size=128, verbose=0)

    return lambda width: functools.partial(job, width)


def sizes(unit: str, *counts: int) -> dict[str, int]:
    return {f"{unit}: {count:,}": count for count in counts}


def rows() -> Iterator[Row]:
    both = {"vector": VECTOR, "Atari": GAME}
    yield "`--help`, `doctor`", command, {"--help": "--help", "doctor": "doctor"}
    yield "`rnd`", training("rnd", VECTOR), sizes("steps", 2048, 100_000)
    yield "`acktr`", training("acktr", VECTOR), sizes("steps", 2048, 100_000)
    yield "`dqn`", training("dqn", SHORT), sizes("steps", 2048, 20_000)
    yield "`efficientzero`", training("efficientzero", SHORT), sizes("steps", 256, 2048)
    yield "`search`, by copying", training("search", MAZE), sizes("steps", 5000, 100_000)
    yield "`search`, by replay", training("search", "LunarLander-v3"), sizes("steps", 5000, 20_000)
    yield "`search`, Atari", training("search", GAME), sizes("steps", 5000, 100_000)
    yield "`sweep`", sweeping, sizes("trials", 1, 4)
    for suffix in ("csv", "html", "pdf"):
        yield f"`report`, {suffix}", reporting(suffix), sizes("long runs", 1, 60)
    yield "`evaluate` command", lambda name: command("evaluate", stored(name)), both
    yield "`train_eval`", train_eval, sizes("steps", 2048, 100_000)
    yield "`load`", lambda name: functools.partial(tfa_ext.load, stored(name)), both
    yield "`act`, 1,000 warm calls", acting, both
    yield "`evaluate`, one-step episodes", evaluating(SHORT), sizes("episodes", 10, 5000)
    few = sizes("episodes", 1, 20)
    yield "`evaluate`, vector", evaluating(VECTOR), few
    yield "`evaluate`, vector, trace", evaluating(VECTOR, trace="steps.csv"), few
    yield "`evaluate`, Atari", evaluating(GAME), sizes("episodes", 1, 4)
    yield "Video, Atari", filming(GAME, False), sizes("steps", 100, 1500)
    yield "Video, Atari, with the bonus", filming(GAME, True), sizes("steps", 100, 1500)
    yield "Video, maze, with the bonus", filming(MAZE, True), sizes("steps", 100, 5000)
    yield "`load_environment`, 100 steps, vector", stepping(VECTOR), sizes("copies", 1, 256)
    yield "`load_environment`, 100 steps, Atari", stepping(GAME), sizes("copies", 1, 64)
    yield "Saved policy, 1,000 warm calls", serving, both
    yield "`make_agent`", making, both
    yield "`agent.train`, first", updating(False), sizes("rows of 128 steps", 4, 256)
    yield "`agent.train`, warm", updating(True), sizes("rows of 128 steps", 4, 256)
    yield "`fit`, 200 steps, `Kfac`", fitting(tfa_ext.Kfac), sizes("units", 32, 1024)
    yield "`fit`, 200 steps, Adam", fitting(lambda _: "adam"), sizes("units", 32, 1024)


def cpu_secs(prepare: Callable[[Any], Job], given: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        job, before = prepare(given), sum(os.times()[:4])
        job()
    return f"{sum(os.times()[:4]) - before:.2f}"


def main(*words: str) -> None:
    print(harness.table(["Call or command", "Small", "CPU s", "Large", "CPU s"], []), end="")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, prepare, inputs in rows():
            if not words or any(word in name for word in words):
                cells = [f"{label} | {cpu_secs(prepare, x)}" for label, x in inputs.items()]
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
