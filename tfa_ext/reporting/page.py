"""The report: one HTML page with no script and nothing to fetch."""

import base64
import datetime
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfa_ext.console import format_bytes
from tfa_ext.reporting import charts, comparison, run_settings, tables
from tfa_ext.reporting.comparison import Group
from tfa_ext.reporting.extras import import_extra
from tfa_ext.reporting.run_files import EVAL_INFO, INFO, RECENT_EPISODES, ROUTE_PARTS, ROUTE_SUCCESS
from tfa_ext.reporting.scores import Scores
from tfa_ext.reporting.stored_runs import StoredRun
from tfa_ext.reporting.tables import Table

_SECTIONS = {  # heading: (metric, caption, whether its axis is logarithmic)
    "Learning": (
        ("episode_return", f"Training return, last {RECENT_EPISODES} episodes", False),
        ("eval_return", "Evaluation return", False),
        ("best_episode_return", "Best training episode so far", False),
        ("q_value", "Mean Q-value of the replayed actions", False),
        ("entropy", "Policy entropy (nats)", False),
    ),
    "Bonus": (
        ("bonus_raw", "Raw bonus", True),
        ("bonus_scaled", "Scaled bonus", True),
        ("predictor_loss", "Predictor loss", True),
        ("coverage", "Coverage: the features seen", False),
        ("bonus_share", "The bonus's share of the advantages' variance", False),
        ("first_visit_share", "Share of steps that are first visits", False),
    ),
    "Losses and KL": (
        ("policy_loss", "Policy loss", False),
        ("value_loss", "Value loss", True),
        ("kl", "Measured KL of the policy (nats)", True),
        ("prefix_loss", "Value prefix loss", True),
        ("consistency_loss", "Consistency loss", True),
        ("td_error", "TD error", True),
    ),
    "Speed and memory": (
        ("steps_per_sec", "Steps per second", False),
        ("rss_bytes", "Resident memory (GiB); the plan is dotted", False),
    ),
}
_BOOKKEEPING = {
    *("env_steps", "warm_up_steps", "iterations", "episodes", "wall_secs"),
    *("threads", "open_files", "graph_traces"),
}


def render(scores: Scores) -> bytes:
    jinja = import_extra("jinja2", "jinja2")
    templates = jinja.Environment(
        loader=jinja.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"svg": _svg, "base64": lambda data: base64.b64encode(data).decode()}
    groups, runs = scores.groups, [run for group in scores.groups for run in group.runs]
    page = templates.get_template("page.html.jinja").render(
        charts=charts,
        tables=tables,
        scores=scores,
        runs=runs,
        findings={"Why a run may not be learning": _diagnoses(runs), "Rooms visited": _rooms(runs)},
        details={panel.name: _details(groups, panel.name) for panel in scores.panels},
        runs_table=_runs_table(groups),
        settings=_settings(groups),
    )
    return page.encode()


def _details(groups: Sequence[Group], environment: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each heading, with its figures by their captions."""
    for heading, wanted in (_SECTIONS | _other_metrics(groups)).items():
        drawn = {text: charts.curves(groups, environment, key, log) for key, text, log in wanted}
        if heading == "Speed and memory":
            drawn["Time by phase"] = charts.time_by_phase(groups, environment)
        yield heading, {caption: figure for caption, figure in drawn.items() if figure}
        if heading == "Learning":
            names = {x: 0 for group in groups for run in group.on(environment) for x in run.actions}
            shares = {name: charts.action_shares(groups, environment, name) for name in names}
            yield "Actions in the last evaluation", shares
            runs = [x for g in groups for x in g.on(environment) if ROUTE_SUCCESS in x.log.keys]
            yield "Success along the route", {x.name: charts.success_along_route(x) for x in runs}


def _other_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """Whatever else was logged, such as a callback's numbers or a bonus's own."""
    placed = {metric for section in _SECTIONS.values() for metric, _, _ in section}
    logged = {name for group in groups for run in group.runs for name in run.log.keys}
    names = sorted(logged - placed - _BOOKKEEPING)
    names = [name for name in names if not name.startswith(("secs_", ROUTE_PARTS))]
    own = [name for name in names if name.startswith((INFO, EVAL_INFO))]
    return {
        "The environment's own numbers": [(name, name, False) for name in own],
        "Other metrics": [(name, name, False) for name in names if name not in own],
    }


def _svg(figure: Any) -> str:
    """Matplotlib escapes any text in it."""
    text = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _runs_table(groups: Sequence[Group]) -> Table:
    def cells(run: StoredRun) -> list[str]:
        summary = run.summary
        scores = (summary["eval_return"], summary["best_eval_return"])
        memory = (summary["peak_rss_bytes"], summary["planned_peak_bytes"])
        return [
            *(run.name, run.seed, summary["status"], f"{summary['env_steps']:,}"),
            str(datetime.timedelta(seconds=round(summary["wall_secs"]))),
            *("" if score is None else f"{score:,.5g}" for score in scores),
            *map(format_bytes, memory),
        ]

    header = ["Group", "Run", "Seed", "Status", "Steps", "Time", "Last evaluation", "Best"]
    rows = [[str(n), *cells(run)] for n, group in enumerate(groups, 1) for run in group.runs]
    return Table([*header, "Peak memory", "Planned memory"], rows)


def _diagnoses(runs: Sequence[StoredRun]) -> Table:
    rows = [
        [run.name, f"{each['env_steps']:,}", each["message"]]
        for run in runs
        for each in run.summary.get("diagnoses", ())
    ]
    return Table(["Run", "At step", "Finding"], rows)


def _rooms(runs: Sequence[StoredRun]) -> Table:
    def cells(played: dict[str, Any]) -> list[Any]:
        if not played:
            return ["Run tfa-ext evaluate on it first.", "", "", ""]
        which = ", ".join(map(str, played["rooms"]))
        return [len(played["rooms"]), which, len(played["returns"]), f"{played['env_steps']:,}"]

    runs = [run for run in runs if "MontezumaRevenge" in run.summary["env_name"]]
    header = ["Run", "Rooms", "Room numbers", "Episodes", "Policy from step"]
    return Table(header, [[run.name, *cells(run.evaluation)] for run in runs])


def _settings(groups: Sequence[Group]) -> Table:
    """Only those that differ, since a report is made to be passed on."""
    columns = [_values_by_setting(group) for group in groups]
    rows = [
        [name, *(_cell(name, column.get(name, {})) for column in columns)]
        for name in sorted({name for column in columns for name in column})
        if len({frozenset(column.get(name, {}).values()) for column in columns}) > 1
    ]
    return Table(["Setting", *(group.label for group in groups)], rows)


def _values_by_setting(group: Group) -> dict[str, dict[str, str]]:
    """Each setting's text on each environment."""
    found: dict[str, dict[str, str]] = {}
    for run in group.runs:
        for name, text in comparison.compared_settings(run).items():
            found.setdefault(name, {})[run.environment] = text
    return found


def _cell(name: str, texts: dict[str, str]) -> str:
    shown = {environment: run_settings.shown(name, text) for environment, text in texts.items()}
    if len(set(shown.values())) <= 1:
        return min(shown.values(), default="not used")
    return "; ".join(f"{text} on {environment}" for environment, text in shown.items())
