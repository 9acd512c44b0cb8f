"""Prints the steps/s of a game's emulator alone, and of the bare passes that a workload needs.

Inputs are already float tensors on the device, and nothing is gathered, normalised, summed or
applied. Each pass is timed in its fastest chunks, with or without XLA.

usage: floor.py GAME COUNT [WORKLOAD]
"""

from tfa_ext.cli import process

process.load_package()  # the same allocator and TensorFlow settings as a run

# isort: split
import itertools  # noqa: E402
import json  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable, Sequence  # noqa: E402
from typing import Any  # noqa: E402

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from ale_py.vector_env import AtariVectorEnv  # noqa: E402
from tf_keras import Sequential, layers  # noqa: E402

from tfa_ext.supervision.memory import limits  # noqa: E402

NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
STACK, FRAME = (84, 84, 4), (84, 84, 1)
RND = ((FRAME, NATURE, (512,), 0), (FRAME, NATURE, (512, 512, 512), 1))
# Each network's input, convolutions and dense layers, and its training passes for each step. The
# first is the policy, which acts on every step, and the others score every step once.
WORKLOADS = {
    "default": (
        ((3528,), (), (192, 192, 20), 3),
        ((1764,), (), (64, 64), 0),
        ((1764,), (), (64, 64, 64, 64), 2),
    ),
    "paper": ((STACK, (*NATURE[:2], (64, 4, 1)), (256, 448, 896, 20), 4), *RND),
    "ppo": ((STACK, NATURE, (512, 8), 4),),
    "rnd": ((STACK, NATURE, (512, 8), 4), *RND),
    "acktr": (((3528,), (), (192, 192, 8), 1),),
    "acktr_cnn": ((STACK, (*NATURE[:2], (32, 3, 1)), (512, 8), 1),),
}


def secs_per_sample(call: Callable[[], Any], samples: int, seconds: float = 0.3) -> float:
    call()
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        call()
        count += 1
    return (time.perf_counter() - started) / (count * samples)


def network(shape: Sequence[int], convolutions: Sequence[Any], sizes: Sequence[int]) -> Sequential:
    return Sequential(
        [
            layers.Input(shape),
            *(layers.Conv2D(*each, activation="relu") for each in convolutions),
            layers.Flatten(),
            *(layers.Dense(size, "relu") for size in sizes),
        ]
    )


def fastest(model: Sequential, backward: bool, sizes: Sequence[int]) -> float:
    def run(x: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            y = model(x)
        return tape.gradient(y, model.trainable_weights) if backward else [y]

    def timed(size: int, use_xla: bool, seconds: float = 0.3) -> float:
        x = tf.random.uniform((size, *model.input_shape[1:]))
        graph = tf.function(run, jit_compile=use_xla, autograph=False).get_concrete_function(x)
        return secs_per_sample(lambda: graph(x)[-1].numpy(), size, seconds)

    best = min(itertools.product(sizes, (False, True)), key=lambda each: timed(*each))
    return timed(*best, 1.5)  # the least of noisy times is too low


def emulator_secs(game: str, count: int) -> float:
    cores = limits.cpu_limit()
    games = AtariVectorEnv(game, count, stack_num=1, use_fire_reset=False, num_threads=cores)
    games.reset(seed=0)
    rng, actions = np.random.default_rng(0), games.single_action_space.n
    return secs_per_sample(lambda: games.step(rng.integers(actions, size=count)), count, 8.0)


def main(game: str, count: str, workload: str = "") -> None:
    tf.config.threading.set_inter_op_parallelism_threads(1)
    found, secs = {"emulator": 1 / emulator_secs(game, int(count))}, 0.0
    chunks = (1024, 4096) if tf.config.list_physical_devices("GPU") else (128, 256)
    for number, (*shape, passes) in enumerate(WORKLOADS[workload] if workload else ()):
        model = network(*shape)
        secs += fastest(model, False, chunks if number else [int(count)])
        secs += passes and passes * fastest(model, True, chunks)
        found["passes"] = 1 / secs
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
