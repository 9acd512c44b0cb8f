"""Statistics over seeds, each with a 95% interval where there are seeds enough for it to hold.

`benchmarks/interval_coverage.py` measures how often they cover the truth. The statistics across
environments are those of Agarwal et al. 2021, and take one array of seeds for each environment.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

FEWEST_SEEDS = 15
"""Fewer too often miss a failure that befalls one seed in five, and then look far too sure."""

_Z = 1.96
# Student's t at 97.5%, by degrees of freedom. It is nearly linear in their reciprocal.
_T = {1: 12.706, 2: 4.303, 3: 3.182, 5: 2.571, 10: 2.228, 20: 2.086, 10**9: _Z}


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # the ends of its 95% interval, if it has one
    high: float | None = None


def mean(samples: ArrayLike) -> Estimate:
    values = np.asarray(samples, float)
    return _with_interval(float(values.mean()), [values], len(values))


def share(outcomes: np.ndarray) -> Estimate:
    """Of ones among zeros and ones. The interval is Wilson's, with a continuity correction."""
    value, count = float(outcomes.mean()), len(outcomes)
    return Estimate(value) if count < FEWEST_SEEDS else _wilson(value, count)


def difference_of_shares(gaps: np.ndarray) -> Estimate:
    """From the differences of paired outcomes, each of which is -1, 0 or 1.

    The interval is Wald's after one more pair of each discordant kind (Bonett and Price 2012). So
    it has a width even if all the pairs agree.
    """
    value, count = float(gaps.mean()), len(gaps) + 2
    if len(gaps) < FEWEST_SEEDS:
        return Estimate(value)
    centre, discordant = float(gaps.sum()) / count, (np.count_nonzero(gaps) + 2) / count
    half_width = _Z * math.sqrt((discordant - centre**2) / count)
    return Estimate(value, max(-1.0, centre - half_width), min(1.0, centre + half_width))


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of all runs, without the lowest and the highest quarter, each rounded down.

    Its variance is that of clipped scores (Tukey and McLaughlin 1963). Since the quartiles are
    uncertain too, the scores are clipped only three standard errors beyond them.
    """
    pooled = np.sort(np.concatenate(scores))
    count, cut = len(pooled), len(pooled) // 4
    kept = pooled[cut : count - cut]
    outside = max(0, cut - math.ceil(3 * math.sqrt(count * 0.25 * 0.75)))
    clipped = [np.clip(each, pooled[outside], pooled[-1 - outside]) for each in scores]
    return _with_interval(float(kept.mean()), clipped, len(kept))


def probability_of_improvement(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]
) -> Estimate:
    """That one of our runs beats one of theirs on a random environment. A tie counts half.

    It varies no more than a share of wins would in as many duels as the smaller side has seeds
    (van Dantzig 1951). The interval is Wilson's for that many, with a continuity correction.
    """
    pairs = list(zip(ours, theirs, strict=True))
    wins = statistics.fmean(_share_of_wins(x, y) for x, y in pairs)
    return _wilson(wins, len(pairs) * min(map(len, (*ours, *theirs))))


def standard_error(*samples: Sequence[float]) -> float:
    """Of one sample's mean, or of the difference of two. A single value counts as exact."""
    return math.sqrt(sum(np.var(each, ddof=1) / len(each) for each in samples if len(each) > 1))


def steps_to_reach(points: Iterable[tuple[int, float]], threshold: float) -> float:
    """The first step whose score is that high. It is infinite for never."""
    return next((steps for steps, score in points if score >= threshold), math.inf)


def median_steps(steps: Iterable[float]) -> float:
    """It is infinite unless more than half the seeds got there."""
    return statistics.median_high(steps)


def _with_interval(centre: float, scores: Sequence[np.ndarray], divisor: int) -> Estimate:
    """For a figure that varies as the sum of all `scores` over `divisor` does.

    It is Welch's interval, with the end on the side of the skew moved out (Johnson 1978).
    """
    seeds = np.array([len(each) for each in scores])
    if seeds.min() < FEWEST_SEEDS:
        return Estimate(centre)
    variances = seeds * [each.var(ddof=1) for each in scores]
    if not (variance := float(variances.sum())):
        return Estimate(centre, centre, centre)
    t = _student(variance**2 / (variances**2 / (seeds - 1)).sum())
    half_width = t * math.sqrt(variance) / divisor
    third_moment = sum(float(((each - each.mean()) ** 3).sum()) for each in scores)
    shift = third_moment * (2 * t**2 + 1) / (6 * variance * divisor)
    low, high = centre - half_width + min(shift, 0), centre + half_width + max(shift, 0)
    return Estimate(centre, low, high)


def _student(degrees: float) -> float:
    return float(np.interp(-1 / degrees, [-1 / each for each in _T], list(_T.values())))


def _share_of_wins(ours: np.ndarray, theirs: np.ndarray) -> float:
    ranked = np.sort(theirs)
    beaten_or_tied = ranked.searchsorted(ours, "left") + ranked.searchsorted(ours, "right")
    return float(beaten_or_tied.mean() / (2 * len(ranked)))


def _wilson(value: float, count: int) -> Estimate:
    return Estimate(value, _lowest_share(value, count), 1 - _lowest_share(1 - value, count))


def _lowest_share(share: float, duels: int) -> float:
    share, pull = max(0, share - 0.5 / duels), _Z**2 / duels
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0, (share + pull / 2 - spread) / (1 + pull))
