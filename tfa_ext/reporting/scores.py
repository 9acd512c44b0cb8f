"""What each group scored, on each environment and across them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import gymnasium
import numpy as np

from tfa_ext.errors import ConfigError
from tfa_ext.reporting import comparison, intervals
from tfa_ext.reporting.comparison import Group
from tfa_ext.reporting.intervals import Estimate
from tfa_ext.reporting.run_files import EVAL_INFO, EVAL_RETURN, INFO, TRAINING_RETURN, is_success
from tfa_ext.reporting.stored_runs import StoredRun


@dataclasses.dataclass
class Result:
    """One group on one environment. The lists have an entry for each run with a score."""

    group: Group
    runs: list[StoredRun]
    finals: list[float]
    steps: int  # the fewest at which one of the final scores was taken
    steps_to_threshold: list[float]  # infinite for never; empty without a threshold

    @property
    def score(self) -> Estimate:
        return intervals.mean(self.finals)

    @property
    def median_steps(self) -> float:
        return intervals.median_steps(self.steps_to_threshold)

    @property
    def num_reaching(self) -> int:
        return sum(map(math.isfinite, self.steps_to_threshold))

    @property
    def num_unfinished(self) -> int:
        return sum(not run.is_finished for run in self.runs)


@dataclasses.dataclass
class Panel:
    """One environment."""

    name: str
    metric: str
    threshold: float | None
    scale: tuple[float, float]  # the returns that count as 0 and 1 across environments
    results: list[Result]


@dataclasses.dataclass
class Standing:
    """One group across all environments."""

    group: Group
    interquartile_mean: Estimate
    chance_of_leader: Estimate | None  # that the leading group improves on this one


@dataclasses.dataclass
class Scores:
    groups: list[Group]
    panels: list[Panel]
    standings: list[Standing]  # the leader first; empty for a single environment

    @property
    def without_score(self) -> list[str]:
        """The names of such runs."""
        return [
            run.name
            for panel in self.panels
            for group in self.groups
            for run in group.on(panel.name)
            if not len(run.log.returns[panel.metric])
        ]


def score_groups(
    groups: Sequence[Group],
    metric: str | None,
    thresholds: Mapping[str, float],
    scales: Mapping[str, tuple[float, float]],
) -> Scores:
    """Both mappings are by environment, and the name '' stands for any other."""
    names = comparison.environments(groups)
    if unknown := sorted({*thresholds, *scales} - {"", *names}):
        raise ConfigError(f"No run is on {unknown[0]}. They are on: {', '.join(names)}.")
    panels = [
        _panel(
            name,
            groups,
            metric,
            thresholds.get(name, thresholds.get("")),
            scales.get(name, scales.get("")),
        )
        for name in names
    ]
    return Scores(list(groups), panels, _standings(groups, panels) if len(panels) > 1 else [])


def _panel(
    name: str,
    groups: Sequence[Group],
    metric: str | None,
    threshold: float | None,
    scale: tuple[float, float] | None,
) -> Panel:
    runs = [run for group in groups for run in group.on(name)]
    evaluated = [run for run in runs if len(run.log.returns[EVAL_RETURN])]
    if metric is None:  # a run that was stopped before its first evaluation has no say
        all_evaluate = all(run.settings.get("train_eval.num_eval_episodes") != "0" for run in runs)
        metric = EVAL_RETURN if evaluated and all_evaluate else TRAINING_RETURN
    elif metric == EVAL_RETURN and not evaluated:
        raise ConfigError(f"No run on {name} was evaluated. Give --metric={TRAINING_RETURN}.")
    is_return = metric in (EVAL_RETURN, TRAINING_RETURN)
    if not is_return:
        _check_logged(metric, name, runs)
    elif threshold is None and name in gymnasium.registry:
        threshold = gymnasium.registry[name].reward_threshold
    results = [each for g in groups if (each := _result(g, g.on(name), metric, threshold))]
    if not is_return:
        results.sort(key=lambda result: -result.score.value)
    if scale is None and is_success(metric):
        scale = (-1, 0) if metric.startswith("-") else (0, 1)
    if scale is None:
        keys = (metric, TRAINING_RETURN) if is_return else (metric,)
        logged = [y for run in runs for key in keys for y in run.log.returns[key][:, 1]]
        scale = min(logged, default=0), max((y for r in results for y in r.finals), default=0)
    return Panel(name, metric, threshold, scale, results)


def _check_logged(metric: str, name: str, runs: Sequence[StoredRun]) -> None:
    own = sorted({key for run in runs for key in run.log.keys if key.startswith((INFO, EVAL_INFO))})
    if metric.removeprefix("-") not in own:
        raise ConfigError(
            f"No run on {name} logged the score {metric}. Set --metric to one of: "
            f"{', '.join([EVAL_RETURN, TRAINING_RETURN, *own])}."
        )


def _result(
    group: Group, runs: list[StoredRun], metric: str, threshold: float | None
) -> Result | None:
    ends = [curve[-1].tolist() for run in runs if len(curve := run.log.returns[metric])]
    if not ends:
        return None
    reached = [] if threshold is None else [_steps_to(run, metric, threshold) for run in runs]
    return Result(group, runs, [y for _, y in ends], int(min(x for x, _ in ends)), reached)


def _steps_to(run: StoredRun, metric: str, threshold: float) -> float:
    points = ((int(steps), score) for steps, score in run.log.settled[metric])
    return intervals.steps_to_reach(points, threshold)


def _standings(groups: Sequence[Group], panels: Sequence[Panel]) -> list[Standing]:
    """Of the groups that finished, with a score, on every environment."""
    entrants = []
    for group in groups:
        results = [each for panel in panels for each in panel.results if each.group is group]
        if len(results) == len(panels) and not any(each.num_unfinished for each in results):
            scores = [_scaled(r.finals, *p.scale) for r, p in zip(results, panels, strict=True)]
            entrants.append((group, scores, intervals.interquartile_mean(scores)))
    entrants.sort(key=lambda entrant: -entrant[2].value)
    return [
        Standing(
            group,
            mean,
            intervals.probability_of_improvement(entrants[0][1], scores) if rank else None,
        )
        for rank, (group, scores, mean) in enumerate(entrants)
    ]


def _scaled(finals: Sequence[float], low: float, high: float) -> np.ndarray:
    return (np.array(finals) - low) / ((high - low) or 1)
