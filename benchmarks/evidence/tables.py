"""Learning curves as tables."""

import collections
import math
import statistics
from collections.abc import Sequence

import harness
import numpy as np

from evidence.kfac import RANDOM_RETURNS
from evidence.runner import Curve, steps_to_threshold
from evidence.tasks import Task, jobs_of
from tfa_ext.reporting import intervals

Finished = list[tuple[Task, dict[str, list[Curve]]]]
FEWEST_FOR_A_MEAN = 3  # seeds; of one or two, each is shown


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
    """A row for each task and a column for each agent, unless a lone task has several agents."""
    if not done:
        return "This comparison has not been run.\n"
    (task, arms), *others = done
    if not others and len(arms) > 1 and not task.stops_at_threshold:
        rows = [{"Agent": arm, **_outcome(task, curves)} for arm, curves in arms.items()]
        facts = _facts(task, arms)
        text = f"The runs have {facts['Steps']} steps, and the threshold is {facts['Threshold']}."
        return f"{text}\n\n{harness.table_of(rows)}"
    rows = [
        _facts(task, arms)
        | {arm: "; ".join(_outcome(task, curves).values()) for arm, curves in arms.items()}
        for task, arms in done
    ]
    return harness.table_of(rows) + _kl(done)


def interquartile_means(done: Finished) -> str:
    """Each agent's, over the tasks of ACKTR's comparison."""
    scaled = collections.defaultdict(list)
    for task, arms in (each for each in done if len(each[1]) == 3):
        finals = {arm: np.array([c["return"][-1] for c in own]) for arm, own in arms.items()}
        for arm, own in finals.items():
            low = RANDOM_RETURNS[task.name]
            scaled[arm].append((own - low) / (max(x.mean() for x in finals.values()) - low))
    means = [
        f"{intervals.interquartile_mean(own).value:.2f} for {arm}" for arm, own in scaled.items()
    ]
    return f"\nThe interquartile mean is {', '.join(means)}.\n"


def _facts(task: Task, arms: dict[str, list[Curve]]) -> dict[str, str]:
    """A warm-up or another length of rollout makes the arms' steps differ a little."""
    if task.stops_at_threshold:
        steps = {"Limit": _count(task.stops_after or task.steps)}
    else:
        steps = {"Steps": _count(max(curves[0]["steps"][-1] for curves in arms.values()))}
    return {"Task": task.name, **steps, "Threshold": f"{task.threshold:g}"}


def _outcome(task: Task, curves: list[Curve]) -> dict[str, str]:
    found = {}
    if not task.stops_at_threshold:
        found["Final return"] = _mean([curve["return"][-1] for curve in curves])
    steps = [_count(steps_to_threshold(curve, task.threshold)) for curve in curves]
    found["Steps to the threshold"] = ", ".join(steps)
    if task.shows_scenes:
        rooms = ", ".join(str(curve["scenes"]) for curve in curves)
        found["Seen in training"] = f"{rooms} rooms"
    if kinds := [kind for curve in curves for kind in curve.get("diagnoses", ())]:
        found["Diagnoses"] = ", ".join(f"{kinds.count(x)} `{x}`" for x in sorted(set(kinds)))
    return found


def _kl(done: Finished) -> str:
    """Each curve has the median and the 99th percentile, over the updates until the threshold."""
    curves = [c for task, arms in done if task.shows_kl for own in arms.values() for c in own]
    if not (shares := [curve["kl"] for curve in curves if "kl" in curve]):
        return ""
    medians, tails = zip(*shares, strict=True)
    return (
        f"\nUp to the threshold, each seed's median KL is at least {min(medians):.2f} times its "
        f"target, and its 99th percentile at most {max(tails):.2f} times.\n"
    )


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
