"""Simulates how often the report's 95% intervals hold the truth, for docs/reports.md.

Each figure is the worst over every shape of the seeds' scores and every layout of environments.
"""

import itertools
from collections.abc import Callable, Iterable
from unittest import mock

import harness
import numpy as np

from tfa_ext.reporting import intervals
from tfa_ext.reporting.intervals import Estimate

Shape = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
Layout = tuple[list[float], list[float]]  # each environment's level and spread

SHAPES: dict[str, Shape] = {  # each has a mean of 0 and a deviation near 1
    "normal": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.uniform(-1.7, 1.7, size),
    "skewed": lambda rng, size: rng.exponential(size=size) - 1,
    "half fail": lambda rng, size: rng.normal(1 - 2 * (rng.random(size) < 0.5), 0.1),
    "a fifth fail": lambda rng, size: rng.normal(0.5 - 2.5 * (rng.random(size) < 0.2), 0.1),
}
LAYOUTS: list[Layout] = [
    ([0, 0], [1, 0.5]),
    ([0, 8], [1, 0.5]),
    ([0, 2], [0.05, 1]),
    ([0, 4, 8], [0.05, 1, 0.05]),
    ([0, 0.5, 1, 1.5, 2], [1, 0.9, 0.8, 0.6, 0.5]),
]
SEEDS = (3, 5, 10, 15, 30, 100)
_REPEATS = 2000
_POPULATION = 100_000


def of_the_mean(shape: Shape, seeds: int, repeats: int) -> float:
    samples = shape(np.random.default_rng(0), (repeats, seeds))
    return _share((intervals.mean(each), 0) for each in samples)


def of_the_interquartile_mean(shape: Shape, layout: Layout, seeds: int, repeats: int) -> float:
    rng = np.random.default_rng(0)
    population = np.sort(_draw(rng, shape, layout, _POPULATION), None)
    truth = np.split(population, 4)[1].mean() / 2 + np.split(population, 4)[2].mean() / 2
    samples = (_draw(rng, shape, layout, seeds) for _ in range(repeats))
    return _share((intervals.interquartile_mean(each), truth) for each in samples)


def of_the_probability(shape: Shape, layout: Layout, seeds: int, repeats: int) -> float:
    """Of three groups, two are alike. The leader is picked by the scores, as in a report."""
    rng, leads = np.random.default_rng(0), (0, 0, -1)
    populations = [_draw(rng, shape, layout, _POPULATION) + lead for lead in leads]
    truth = [[np.mean(ours > theirs) for theirs in populations] for ours in populations]
    found = []
    for _ in range(repeats):
        groups = [_draw(rng, shape, layout, seeds) + lead for lead in leads]
        first, *others = np.argsort([-intervals.interquartile_mean(x).value for x in groups])
        for other in others:
            estimate = intervals.probability_of_improvement(groups[first], groups[other])
            found.append((estimate, truth[first][other]))
    return _share(found)


def _draw(rng: np.random.Generator, shape: Shape, layout: Layout, seeds: int) -> np.ndarray:
    levels, spreads = np.array(layout)[:, :, None]
    return levels + spreads * shape(rng, (len(levels), seeds))


def _share(found: Iterable[tuple[Estimate, float]]) -> float:
    return float(np.mean([estimate.low <= truth <= estimate.high for estimate, truth in found]))


def main() -> None:
    cases, rows = list(itertools.product(SHAPES.values(), LAYOUTS)), []
    for seeds in SEEDS:
        with mock.patch.object(intervals, "FEWEST_SEEDS", 2):
            mean = min(of_the_mean(shape, seeds, _REPEATS) for shape in SHAPES.values())
            middle = min(of_the_interquartile_mean(*case, seeds, _REPEATS) for case in cases)
        chance = min(of_the_probability(*case, seeds, _REPEATS // 2) for case in cases)
        mark = "" if seeds >= intervals.FEWEST_SEEDS else ", so not shown"
        rows.append([seeds, f"{mean:.0%}{mark}", f"{middle:.0%}{mark}", f"{chance:.0%}"])
    header = ["Seeds", "Final score", "Interquartile mean", "Probability of improvement"]
    harness.publish("reports.md", "coverage", harness.table(header, rows))


if __name__ == "__main__":
    main()
