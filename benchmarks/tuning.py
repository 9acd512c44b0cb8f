"""Finds the settings of K-FAC's rivals, for `learning.py`. Repeat the command to resume.

Each setting runs once on each of its search's tasks, and the best mean rank wins. A race ranks by
the steps to its threshold, and any other task by the final return.
"""

import argparse
import dataclasses
import math
from collections.abc import Generator

import harness
import numpy as np
from evidence import runner
from evidence.kfac import SEARCHES, Search
from evidence.tasks import Job

SEED = 100


def tune(
    search: Search, results: harness.Results, winners: harness.Results
) -> Generator[Job, None, None]:
    """Yields each job that it needs, and goes on once that is in `results`."""
    ranks = np.zeros(len(search.settings))
    for task in search.tasks:
        ((agent, arm),), costs = task.arms.items(), []
        for setting in search.settings:
            name, fewest = f"{agent} with {setting}", min(costs, default=[math.inf])[0]
            stop = int(fewest) if fewest < math.inf else None  # a race is lost by then
            arms = {name: arm.also(*setting.split(", "))}
            job = Job(dataclasses.replace(task, arms=arms, stops_after=stop), name, SEED)
            yield job
            curve = results[job.name]
            steps = runner.steps_to_threshold(curve, task.threshold)
            costs.append((steps if task.stops_at_threshold else math.inf, -curve["return"][-1]))
        ranks += [sorted(costs).index(cost) for cost in costs]
    winners[search.name] = search.settings[ranks.argmin()].split(", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    runner.add_arguments(parser)
    options = parser.parse_args()
    results, winners = harness.Results("tuning/runs"), harness.Results("tuning/winners")
    searches = [tune(each, results, winners) for each in SEARCHES if options.only in each.name]
    while jobs := [job for search in searches if (job := next(search, None))]:
        runner.train(jobs, results, options.runs / "tuning", options)


if __name__ == "__main__":
    main()
