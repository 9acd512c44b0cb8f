"""Tunes ACKTR and A2C by the same search, for `learning.py`. Repeat the command to resume.

Each gets three step sizes (for ACKTR, dampings) at each of two rollout lengths, on one seed. The
best two settings get a second seed, and the fewer steps to the threshold in all wins.
"""

import argparse
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import harness
from evidence import runner
from evidence.claims import KFAC_SEARCHES, Search
from evidence.tasks import Job

FIRST_SEED, SECOND_SEED = 100, 101


def tune(search: Search, trainer: runner.Runner, results: harness.Results) -> list[str]:
    def cost(setting: str, seed: int, limit: float) -> tuple[float, float]:
        """Steps to the threshold, and to break a tie, how low the best return was."""
        name = f"{search.agent} with {setting}"
        stop = int(limit) if limit < math.inf else None
        arms = {name: search.arm.also(*setting.split(", "))}
        job = Job(dataclasses.replace(search.task, arms=arms, stops_after=stop), name, seed)
        trainer.run([job], results)
        curve = results[job.name]
        steps = runner.steps_to_threshold(curve, search.task.threshold)
        return steps or math.inf, -max(curve["return"])

    first: dict[str, tuple[float, float]] = {}
    for setting in search.settings:  # a run that takes half as long again as the best has lost
        best = min((steps for steps, _ in first.values()), default=math.inf)
        first[setting] = cost(setting, FIRST_SEED, 1.5 * best)
    totals: dict[str, tuple[float, float]] = {}
    for setting in sorted(first, key=first.__getitem__)[:2]:
        best = min((steps for steps, _ in totals.values()), default=math.inf)
        steps, shortfall = cost(setting, SECOND_SEED, best)
        totals[setting] = (first[setting][0] + steps, first[setting][1] + shortfall)
    return min(totals, key=totals.__getitem__).split(", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    runner.add_arguments(parser)
    options = parser.parse_args()
    trainer = runner.Runner(options.runs / "tuning", options.peers, 1)
    results, winners = harness.Results("tuning/runs"), harness.Results("tuning/winners")
    searches = [search for search in KFAC_SEARCHES if options.only in search.name]
    with ThreadPoolExecutor(options.jobs) as pool:
        found = pool.map(lambda search: tune(search, trainer, results), searches)
        for search, bindings in zip(searches, found, strict=True):
            winners[search.name] = bindings


if __name__ == "__main__":
    main()
