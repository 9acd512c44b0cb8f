"""Learning curves as tables."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence

import harness
import numpy as np

from evidence.kfac import A2C, ACKTR, RANDOM_RETURNS
from evidence.runner import Curve, steps_to_threshold
from evidence.tasks import Task, jobs_of
from tfa_ext.reporting import intervals

Finished = list[tuple[Task, dict[str, list[Curve]]]]
FEWEST_FOR_A_MEAN = 3  # seeds; of one or two, each is shown
_KL_COLUMNS = ("Median KL", "99th percentile")


def finished(tasks: Sequence[Task], results: harness.Results) -> Finished:
    """Each task's curves, of the seeds that have run."""
    found = []
    for task in tasks:
        names = {arm: [j.name for j in jobs_of(task) if j.arm_name == arm] for arm in task.arms}
        arms = {
            arm: [results[name] for name in each if name in results]
            for arm, each in names.items()
            if any(name in results for name in each)
        }
        if arms:
            found.append((task, arms))
    return found


def median_steps(task: Task, curves: list[Curve]) -> float:
    """To the threshold. It is infinite if most seeds never got there."""
    return intervals.median_steps(steps_to_threshold(curve, task.threshold) for curve in curves)


def table(done: Finished) -> str:
    rows = []
    for task, arms in done:
        for arm, curves in arms.items():
            each = [_count(steps_to_threshold(c, task.threshold)) for c in curves]
            row = {"Task": task.name, "Agent": arm}
            if task.stops_at_threshold:
                row["Limit"] = _count(task.stops_after or task.steps)
            else:
                row["Steps"] = _count(curves[0]["steps"][-1])
                row["Final return"] = _mean([curve["return"][-1] for curve in curves])
                row["Over the last quarter"] = _mean(list(map(_last_quarter, curves)))
            if task.shows_scenes:
                row["Scenes in training"] = "; ".join(str(curve["scenes"]) for curve in curves)
            row["Threshold"] = f"{task.threshold:g}"
            row["Median steps to it"] = _count(median_steps(task, curves))
            row["By seed"] = ", ".join(each)
            if kinds := [kind for curve in curves for kind in curve.get("diagnoses", ())]:
                row["Diagnoses"] = ", ".join(f"{kinds.count(x)} `{x}`" for x in sorted(set(kinds)))
            if task.shows_kl and "kl" in curves[0]:
                shares = zip(*(curve["kl"] for curve in curves), strict=True)
                for name, worst, own in zip(_KL_COLUMNS, (min, max), shares, strict=True):
                    row[name] = f"{worst(own):.2f}"
            rows.append(row)
    if not rows:
        return "This comparison has not been run.\n"
    header = list(dict.fromkeys(name for row in rows for name in row))
    return harness.table(header, [[row.get(name, "") for name in header] for row in rows])


def against_acktr(done: Finished) -> str:
    """When ACKTR gets to where A2C ends, and each agent's interquartile mean over all the tasks."""
    rows, scaled = [], collections.defaultdict(list)
    for task, arms in (each for each in done if len(each[1]) == 3):
        finals = {arm: np.array([c["return"][-1] for c in own]) for arm, own in arms.items()}
        level = dataclasses.replace(task, threshold=float(np.median(finals[A2C])))
        ours, theirs = (median_steps(level, arms[arm]) for arm in (ACKTR, A2C))
        rows.append([task.name, _mean([level.threshold]), _count(theirs), _count(ours)])
        rows[-1].append(f"{ours / theirs:.2f}")
        for arm, own in finals.items():
            low = RANDOM_RETURNS[task.name]
            scaled[arm].append((own - low) / (max(x.mean() for x in finals.values()) - low))
    header = ["Task", "A2C's median final return", "A2C's steps to it", "ACKTR's", "Ratio"]
    means = [
        f"{intervals.interquartile_mean(own).value:.2f} for {arm}" for arm, own in scaled.items()
    ]
    return f"\n{harness.table(header, rows)}\nThe interquartile mean is {', '.join(means)}.\n"


def _last_quarter(curve: Curve) -> float:
    """Steadier than the final return, which is one evaluation."""
    points = zip(curve["steps"], curve["return"], strict=True)
    return statistics.fmean(score for steps, score in points if steps > 0.75 * curve["steps"][-1])


def _count(steps: float) -> str:
    if steps == math.inf:
        return "never"
    return f"{steps / 1e6:.2f}M" if steps >= 999_500 else f"{steps / 1e3:.0f}k"


def _mean(values: list[float]) -> str:
    """With the range of the values, since they are too few for an interval."""
    mean = statistics.fmean(values)
    digits = 2 if abs(mean) < 10 else 1 if abs(mean) < 50 else 0

    def shown(value: float) -> str:
        return f"{round(value, digits) + 0.0:.{digits}f}"  # not -0.00

    if len(values) < FEWEST_FOR_A_MEAN:
        return ", ".join(map(shown, values))
    low, high = shown(min(values)), shown(max(values))
    return shown(mean) if low == high else f"{shown(mean)} ({low} to {high})"
