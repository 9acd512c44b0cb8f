"""The floor: the emulator alone, plus the bare passes that each algorithm needs, one after another.

Inputs are already float tensors, and nothing is gathered, normalised, summed or applied. Each
training pass is timed at its fastest chunk size. It prints steps/s as JSON. Given the name of a
game, it times that game's emulator alone.
"""

from tfa_ext.cli import process

process.load_package()  # the same allocator and TensorFlow settings as a run

# isort: split
import json  # noqa: E402
import sys  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable  # noqa: E402
from typing import Any  # noqa: E402

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from ale_py.vector_env import AtariVectorEnv  # noqa: E402
from tf_keras import Sequential, layers  # noqa: E402

from tfa_ext.supervision.memory import limits  # noqa: E402

GAMES, EPOCHS, PROPORTION = 32, 4, 0.25
CHUNKS = (64, 128, 256)


def secs_per_sample(call: Callable[[], Any], samples: int, seconds: float = 0.6) -> float:
    call()
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        call()
        count += 1
    return (time.perf_counter() - started) / (count * samples)


def network(channels: int, activation: Any, hidden: int, outputs: int) -> Sequential:
    shapes = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    return Sequential(
        [
            layers.Input((84, 84, channels)),
            *(layers.Conv2D(*shape, activation=activation) for shape in shapes),
            layers.Flatten(),
            *(layers.Dense(512, "relu") for _ in range(hidden)),
            layers.Dense(outputs),
        ]
    )


def fastest(model: Sequential, backward: bool, sizes: tuple[int, ...] = CHUNKS) -> float:
    @tf.function
    def run(x: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            y = model(x)
        return tape.gradient(y, model.trainable_weights) if backward else y

    batches = [tf.random.uniform((size, *model.input_shape[1:])) for size in sizes]
    best = min(batches, key=lambda x: secs_per_sample(lambda: run(x), len(x)))
    return secs_per_sample(lambda: run(best), len(best), 2.0)  # the least of noisy times is too low


def emulator_secs(game: str, seconds: float) -> float:
    cores = limits.cpu_limit()
    games = AtariVectorEnv(game, GAMES, stack_num=1, use_fire_reset=False, num_threads=cores)
    games.reset(seed=0)
    rng, actions = np.random.default_rng(0), games.single_action_space.n
    return secs_per_sample(lambda: games.step(rng.integers(actions, size=GAMES)), GAMES, seconds)


def main() -> None:
    if sys.argv[1:]:
        print(json.dumps({"emulator": 1 / emulator_secs(sys.argv[1], 8.0)}))
        return
    tf.config.threading.set_inter_op_parallelism_threads(1)
    emulator = emulator_secs("pong", 2.0)
    policy = network(4, "relu", 1, 8)
    target, predictor = (network(1, tf.nn.leaky_relu, hidden, 512) for hidden in (0, 2))
    ppo = emulator + fastest(policy, False, (GAMES,)) + EPOCHS * fastest(policy, True)
    bonus = fastest(target, False) + fastest(predictor, False)
    bonus += EPOCHS * PROPORTION * fastest(predictor, True)
    print(json.dumps({"emulator": 1 / emulator, "ppo": 1 / ppo, "rnd": 1 / (ppo + bonus)}))


if __name__ == "__main__":
    main()
