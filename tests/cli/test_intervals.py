"""The statistics over seeds, against slow answers and against simulation."""

import importlib
import itertools
import math
import tracemalloc

import numpy as np
import pytest
from commands import TESTS

from tfa_ext.acting.collector import Episode
from tfa_ext.reporting import intervals
from tfa_ext.reporting.intervals import FEWEST_SEEDS
from tfa_ext.training.side_by_side import Comparison


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    module = importlib.import_module("interval_coverage")
    monkeypatch.setattr(module, "_POPULATION", 20_000)
    return module


@pytest.mark.parametrize("seed", range(20))
def test_the_statistics_match_slow_answers(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = ([rng.integers(6, size=n) / 3 for n in rng.integers(1, 8, 3)] for _ in range(2))
    pooled = sorted(np.concatenate(ours))
    for _ in range(len(pooled) // 4):
        pooled = pooled[1:-1]
    assert intervals.interquartile_mean(ours).value == pytest.approx(sum(pooled) / len(pooled))
    wins = [
        np.mean([(a > b) + (a == b) / 2 for a, b in itertools.product(x, y)])
        for x, y in zip(ours, theirs, strict=True)
    ]
    assert intervals.probability_of_improvement(ours, theirs).value == pytest.approx(np.mean(wins))


def test_the_intervals_match_published_ones():
    even = np.arange(16)  # Student's t for 15 degrees of freedom is 2.131
    half_width = 2.131 * even.std(ddof=1) / 4
    assert intervals.mean(even) == pytest.approx((7.5, 7.5 - half_width, 7.5 + half_width), 1e-3)
    # Newcombe 1998, table I: 15 of 148, by the score method with a continuity correction.
    ours, theirs = np.where(np.arange(148) < 15, 1, -1), np.zeros(200)
    _, *ends = intervals.probability_of_improvement([ours], [theirs])
    assert ends == pytest.approx([0.0598, 0.1644], abs=1e-4)
    assert intervals.share(ours > 0)[1:] == pytest.approx([0.0598, 0.1644], abs=1e-4)


@pytest.mark.parametrize("count", [FEWEST_SEEDS, 30])
def test_the_difference_of_paired_shares_holds_the_truth_over_every_possible_outcome(count):
    outcomes = [(w, x, count - w - x) for w in range(count + 1) for x in range(count + 1 - w)]
    found = [intervals.difference_of_shares(np.repeat([1, -1, 0], each)) for each in outcomes]
    ways = [math.factorial(count) / math.prod(map(math.factorial, each)) for each in outcomes]
    coverages = []
    for wins, losses in itertools.product(np.arange(0, 100, 3), repeat=2):
        if wins + losses <= 100:
            chances = np.array([wins, losses, 100 - wins - losses]) / 100
            holds = [low <= (wins - losses) / 100 <= high for _, low, high in found]
            coverages.append((ways * (chances ** np.array(outcomes)).prod(1)) @ holds)
    assert min(coverages) > 0.9 and 0.945 < np.mean(coverages) < 0.975


def test_the_paired_interval_holds_the_truth_and_is_narrow_where_seeds_matter():
    rng = np.random.default_rng(0)
    luck, widths, held = rng.exponential(100, (600, 20)), [], 0
    for ours, theirs in zip(luck + rng.normal(1, 1, luck.shape), luck, strict=True):
        played = {"a": [Episode(x, 1) for x in ours], "b": [Episode(x, 1) for x in theirs]}
        _, low, high = Comparison([], played, [("a", "b")]).differences["return"]["a", "b"]
        held += low <= 1 <= high
        widths.append(high - low)
    assert 0.93 < held / 600 < 0.98 and max(widths) < 2


def test_memory_does_not_grow_with_the_square_of_the_seeds():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 3, 2000))
    tracemalloc.start()
    intervals.interquartile_mean(ours), intervals.probability_of_improvement(ours, theirs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * ours.nbytes


def test_intervals_hold_the_truth_at_the_fewest_seeds_that_get_one(simulation):
    for name, shape in simulation.SHAPES.items():
        assert simulation.of_the_mean(shape, FEWEST_SEEDS, 600) > 0.91, name
        for layout in simulation.LAYOUTS[1:4]:
            share = simulation.of_the_interquartile_mean(shape, layout, FEWEST_SEEDS, 300)
            assert share > 0.91, (name, layout)
        assert simulation.of_the_probability(shape, simulation.LAYOUTS[0], 3, 100) > 0.93, name


def test_too_few_seeds_get_no_interval_since_it_would_not_hold(simulation, monkeypatch):
    few, many = np.arange(FEWEST_SEEDS - 1.0), np.arange(50.0)
    assert intervals.mean(few).low is None and intervals.interquartile_mean([many, few]).low is None
    monkeypatch.setattr(intervals, "FEWEST_SEEDS", 2)
    assert simulation.of_the_mean(simulation.SHAPES["a fifth fail"], 8, 600) < 0.88
