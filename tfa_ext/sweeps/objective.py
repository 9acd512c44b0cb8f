"""From runs' metrics to the one number that a trial is ranked and pruned by."""

import collections
import math
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path

from tfa_ext.reporting import run_files


def run_score(folder: Path, metric: str | None = None, share: float = 1.0) -> float | None:
    """The last value of `metric` at `share` of the budget, negated if its name starts with a minus.

    Without one, it is the evaluation's return, or the training return if there is no evaluation.
    None if the run has not got that far, or had no score by then.
    """
    if not (folder / run_files.CONFIG).exists():
        return None
    records = run_files.read_whole_log(folder)
    settings = run_files.read_settings(folder)

    def number(name: str) -> float:
        text = settings[f"train_eval.{name}"]
        return float(settings[text[1:]] if text.startswith("%") else text)

    steps = share * number("num_environment_steps")
    reached = next((i for i, each in enumerate(records) if each["env_steps"] >= steps), None)
    if reached is None:
        return None
    key = run_files.EVAL_RETURN if number("num_eval_episodes") else run_files.TRAINING_RETURN
    points = run_files.points(records[: reached + 1], (metric or key).removeprefix("-"))
    return (-1 if (metric or key).startswith("-") else 1) * points[-1][1] if points else None


def why_no_score(folder: Path, metric: str | None) -> str:
    if metric is None:
        return "No episode ended. Raise the budget, or turn evaluation on."
    logged = {key for record in run_files.read_metrics(folder) for key in record}
    own = sorted(key for key in logged if key.startswith((run_files.INFO, run_files.EVAL_INFO)))
    return f"It logged no {metric}. Its episodes ended with: {', '.join(own) or 'no number'}."


def by_environment(scores: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The mean over seeds, from each run's environment and score."""
    grouped = collections.defaultdict(list)
    for environment, score in scores:
        grouped[environment].append(score)
    return {environment: statistics.fmean(each) for environment, each in grouped.items()}


def combine(scores: Mapping[str, float]) -> float:
    """Averages environments on a signed logarithmic scale, so that none wins by its units.

    It needs no other trial to compare with, and for one environment it is that one's score.
    """
    mean = statistics.fmean(math.copysign(math.log1p(abs(x)), x) for x in scores.values())
    return math.copysign(math.expm1(abs(mean)), mean)
