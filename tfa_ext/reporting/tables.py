"""The scores as tables: for people to read, and as CSV."""

import csv
import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tfa_ext.reporting.intervals import FEWEST_SEEDS, Estimate
from tfa_ext.reporting.run_files import EVAL_RETURN, RECENT_EPISODES, TRAINING_RETURN
from tfa_ext.reporting.scores import Result, Scores

_METRIC_NAMES = {EVAL_RETURN: "Evaluation return", TRAINING_RETURN: "Training return"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_COLUMNS = (
    *("environment", "group", "metric", "seeds", "unfinished", "steps"),
    *("score", "score_low", "score_high", "threshold", "steps_to_threshold", "seeds_at_threshold"),
    *("leader_improves", "leader_improves_low", "leader_improves_high"),
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric)


def by_environment(scores: Scores) -> Table:
    header = ["Environment", "Group", "Seeds", "Steps", "Final score", "By seed"]
    has_threshold = any(panel.threshold is not None for panel in scores.panels)
    rows = []
    for panel in scores.panels:
        for result in panel.results:
            unfinished = f" ({result.num_unfinished} unfinished)" * bool(result.num_unfinished)
            row = [
                *(panel.name, result.group.label, f"{len(result.finals)}{unfinished}"),
                *(f"{result.steps:,}", _estimate(result.score)),
                _by_seed(result.finals),
            ]
            if panel.threshold is not None:
                row += [f"{panel.threshold:g}", _steps_to_threshold(result)]
            rows.append(row + ["", ""] * (has_threshold and panel.threshold is None))
    meanings = {
        EVAL_RETURN: "last evaluation",
        TRAINING_RETURN: f"training return over its last {RECENT_EPISODES} episodes",
    }
    used = dict.fromkeys(meanings.get(x.metric, f"last {x.metric}") for x in scores.panels)
    note = f"The final score is the mean over seeds of each run's {' or '.join(used)}."
    if any(result.score.low is not None for panel in scores.panels for result in panel.results):
        note += " Brackets hold its 95% interval."
    else:
        note += f" An interval needs {FEWEST_SEEDS} seeds."
    if has_threshold:
        header += ["Threshold", "Steps to it"]
        note += " The last column has the median steps, and how many seeds got there."
    if scores.without_score:
        note += f" These runs have logged no score: {'; '.join(scores.without_score)}."
    return Table(header, rows, note)


def across_environments(scores: Scores) -> Table:
    rows = [
        [
            each.group.label,
            _estimate(each.interquartile_mean, "{:.3f}".format),
            _estimate(each.chance_of_leader, "{:.2f}".format),
        ]
        for each in scores.standings
    ]
    scales = "; ".join(
        f"{number(panel.scale[0])} and {number(panel.scale[1])} on {panel.name}"
        for panel in scores.panels
    )
    note = f"Scores are scaled so that 0 and 1 stand for {scales}. Brackets hold 95% intervals."
    note *= bool(rows)
    if any(each.interquartile_mean.low is None for each in scores.standings):
        note += f" That of an interquartile mean needs {FEWEST_SEEDS} seeds on each environment."
    ranked = [each.group.label for each in scores.standings]
    if left_out := [group.label for group in scores.groups if group.label not in ranked]:
        note += (
            f" These did not finish on every environment, and are left out: {'; '.join(left_out)}."
        )
    return Table(
        ["Group", "Interquartile mean", "Probability that the first is better"], rows, note
    )


def as_csv(scores: Scores) -> bytes:
    """A row for each group on each environment, and then one for each across them all."""
    rows: list[dict[str, Any]] = []
    for panel in scores.panels:
        for result in panel.results:
            rows.append(
                {
                    "environment": panel.name,
                    "group": result.group.label,
                    "metric": panel.metric,
                    "seeds": len(result.finals),
                    "unfinished": result.num_unfinished,
                    "steps": result.steps,
                    **_spread("score", result.score),
                }
            )
            if panel.threshold is not None:
                rows[-1] |= {
                    "threshold": panel.threshold,
                    "seeds_at_threshold": result.num_reaching,
                }
                if math.isfinite(result.median_steps):
                    rows[-1]["steps_to_threshold"] = result.median_steps
    for each in scores.standings:
        rows.append({"environment": "all", "group": each.group.label})
        rows[-1] |= {"metric": "interquartile_mean", **_spread("score", each.interquartile_mean)}
        if each.chance_of_leader is not None:
            rows[-1] |= _spread("leader_improves", each.chance_of_leader)
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def number(value: float) -> str:
    """Three significant digits, or all before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value + 0.0:.3g}"


def _estimate(estimate: Estimate | None, show: Callable[[float], str] = number) -> str:
    if estimate is None:
        return ""
    if estimate.low is None or estimate.high is None:
        return show(estimate.value)
    return f"{show(estimate.value)} [{show(estimate.low)}, {show(estimate.high)}]"


def _by_seed(finals: list[float]) -> str:
    if len(finals) < FEWEST_SEEDS:
        return "; ".join(map(number, finals))
    return f"{number(min(finals))} to {number(max(finals))}"


def _steps_to_threshold(result: Result) -> str:
    median = f"{result.median_steps:,.0f}" if math.isfinite(result.median_steps) else "never"
    return f"{median} ({result.num_reaching} of {len(result.runs)})"


def _spread(name: str, estimate: Estimate) -> dict[str, float | None]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
