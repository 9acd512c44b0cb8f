"""`Kfac(model)` against Adam's best of five rates under `model.fit`, for the table in docs/kfac.md.

The pictures are those of Debian's package dataset-fashion-mnist. Give their folder, if it is not
where that package puts them. It resumes; delete benchmarks/results/kfac_fit.json to measure again.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
from evidence.supervised import PROBLEMS, Pair, Problem

import tfa_ext

# isort: split
import tensorflow as tf
import tf_keras

RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
TUNING_SEED, SEEDS = 100, (11, 12, 13)
CHECKS = 50  # of the validation loss, within a budget
Point = tuple[int, float, float]  # steps, seconds, validation loss


class Checks(tf_keras.callbacks.Callback):
    """Its clock starts before the optimiser is made, and stands still while it validates."""

    def __init__(self, problem: Problem, held_out: Pair, goal: float) -> None:
        super().__init__()
        self.points: list[Point] = []
        self._problem, self._goal, self._start = problem, goal, time.process_time()
        self._loss = tf.function(lambda: problem.loss(held_out[1], self.model(held_out[0])))

    def on_epoch_end(self, epoch: int, _: Any = None) -> None:
        now, loss = time.process_time(), float(self._loss())
        steps = (epoch + 1) * self._problem.steps // CHECKS
        self.points.append((steps, round(now - self._start, 1), round(loss, 5)))
        self.model.stop_training = loss <= self._goal
        self._start += time.process_time() - now


def train(
    problem: Problem, data: tuple[Pair, Pair], make: Callable[..., Any], seed: int, goal: float = 0
) -> list[Point]:
    tf_keras.utils.set_random_seed(seed)
    model, (x, y) = problem.model(), map(tf.constant, data[0])
    rows = tf.data.Dataset.range(len(x)).shuffle(len(x)).repeat().batch(problem.batch_size, True)
    checks = Checks(problem, data[1], goal)
    model.compile(make(model), problem.loss)
    batches = rows.map(lambda each: (tf.gather(x, each), tf.gather(y, each)))
    steps = problem.steps // CHECKS
    model.fit(batches, epochs=CHECKS, steps_per_epoch=steps, callbacks=[checks], verbose=0)
    return checks.points


def compare(name: str, folder: Path, results: harness.Results) -> list[str]:
    problem = PROBLEMS[name]
    run = functools.partial(train, problem, problem.data(folder))

    def adams_best(rate: float, seed: int) -> Point:
        if (key := f"{name}, Adam at {rate}, seed {seed}") not in results:
            results[key] = run(lambda _: tf_keras.optimizers.Adam(rate), seed)
        return min(results[key], key=lambda point: point[2])

    rate = min(RATES, key=lambda each: adams_best(each, TUNING_SEED)[2])
    theirs, ours = [adams_best(rate, seed) for seed in SEEDS], []
    for seed, (*_, goal) in zip(SEEDS, theirs, strict=True):
        if (key := f"{name}, Kfac, seed {seed}") not in results:
            results[key] = run(tfa_ext.Kfac, seed, goal)
        ours.append(results[key][-1] if results[key][-1][2] <= goal else ("never",) * 3)
    columns = ((theirs, 2), (theirs, 0), (ours, 0), (theirs, 1), (ours, 1))
    return [name, f"{rate:g}", *(", ".join(str(x[i]) for x in own) for own, i in columns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    folder, results = parser.parse_args().folder, harness.Results("kfac_fit")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    header = ["Model", "Adam's rate", "Its lowest loss", "Adam's steps", "K-FAC's steps"]
    header += ["Adam's seconds", "K-FAC's seconds"]
    rows = [compare(name, folder, results) for name in PROBLEMS]
    harness.publish("kfac.md", "fit", harness.table(header, rows))


if __name__ == "__main__":
    main()
