"""Statistics across environments, after Agarwal et al. 2021.

Scores come as one array for each environment, whose last axis is the seeds.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]
_RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # the ends of its 95% interval, if it has one
    high: float | None = None


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of all runs, without the lowest and the highest quarter, each rounded down."""
    pooled = np.sort(np.concatenate(scores, -1))
    count = pooled.shape[-1]
    return pooled[..., count // 4 : count - count // 4].mean(-1)


def probability_of_improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """That one of our runs beats one of theirs on a random environment. A tie counts half."""
    signs = [np.sign(x[..., :, None] - y[..., None, :]) for x, y in zip(ours, theirs, strict=True)]
    return (1 + np.mean([each.mean((-2, -1)) for each in signs], 0)) / 2


def bootstrap(statistic: Callable[..., np.ndarray], *sides: Scores) -> Estimate:
    """Resamples seeds within each environment. A single seed shows no spread, so it gives none."""
    value = float(statistic(*sides))
    if any(len(seeds) < 2 for side in sides for seeds in side):
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = [[rng.choice(seeds, (_RESAMPLES, len(seeds))) for seeds in side] for side in sides]
    low, high = np.percentile(statistic(*resampled), [2.5, 97.5])
    return Estimate(value, float(low), float(high))
