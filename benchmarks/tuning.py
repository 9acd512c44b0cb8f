"""Tunes ACKTR and A2C by the same search, for `learning.py`. Repeat the command to resume.

Each gets three step sizes (for ACKTR, dampings) at each of two rollout lengths, on one seed. The
best two settings get a second seed, and the fewer steps to the threshold in all wins.
"""

import argparse
import dataclasses
import math
from collections.abc import Generator

import harness
from evidence import runner
from evidence.claims import KFAC_SEARCHES, Search
from evidence.tasks import Job

FIRST_SEED, SECOND_SEED = 100, 101
Cost = tuple[float, float]


def tune(
    search: Search, results: harness.Results, winners: harness.Results
) -> Generator[Job, None, None]:
    """Yields each job that it needs, and goes on once that is in `results`."""

    def cost(setting: str, seed: int, limit: float) -> Generator[Job, None, Cost]:
        """Steps to the threshold, and to break a tie, how low the best return was."""
        name = f"{search.agent} with {setting}"
        stop = int(limit) if limit < math.inf else None
        arms = {name: search.arm.also(*setting.split(", "))}
        job = Job(dataclasses.replace(search.task, arms=arms, stops_after=stop), name, seed)
        yield job
        curve = results[job.name]
        steps = runner.steps_to_threshold(curve, search.task.threshold)
        return steps, -max(curve["return"])

    first: dict[str, Cost] = {}
    for setting in search.settings:  # a run that takes half as long again as the best has lost
        best = min((steps for steps, _ in first.values()), default=math.inf)
        first[setting] = yield from cost(setting, FIRST_SEED, 1.5 * best)
    totals: dict[str, Cost] = {}
    for setting in sorted(first, key=first.__getitem__)[:2]:
        best = min((steps for steps, _ in totals.values()), default=math.inf)
        steps, shortfall = yield from cost(setting, SECOND_SEED, best)
        totals[setting] = (first[setting][0] + steps, first[setting][1] + shortfall)
    winners[search.name] = min(totals, key=totals.__getitem__).split(", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    runner.add_arguments(parser)
    options = parser.parse_args()
    results, winners = harness.Results("tuning/runs"), harness.Results("tuning/winners")
    searches = [tune(each, results, winners) for each in KFAC_SEARCHES if options.only in each.name]
    while jobs := [job for search in searches if (job := next(search, None))]:
        runner.train(jobs, results, options.runs / "tuning", options)


if __name__ == "__main__":
    main()
