"""The report: one HTML page with no script and nothing to fetch."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfa_ext.console import format_bytes
from tfa_ext.reporting import charts, comparison, run_settings, tables
from tfa_ext.reporting.comparison import Group
from tfa_ext.reporting.progress import format_duration
from tfa_ext.reporting.run_files import EVAL_INFO, INFO, RECENT_EPISODES
from tfa_ext.reporting.scores import Scores
from tfa_ext.reporting.stored_runs import StoredRun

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
        ("coverage", "Coverage: the parts of observations seen", False),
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
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 78rem;
  margin: 2rem auto; padding: 0 1rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-weight: 600 } svg, img { width: 100%; height: auto }
.routes img { width: auto; max-width: 100% }
.scroll { overflow-x: auto } table { border-collapse: collapse }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #ddd }
.key { position: sticky; top: 0; background: #fff; padding: .4rem 0 }
.key span { display: inline-block; margin-right: 1.4rem }
.key svg { width: 2.6rem; margin: 0 .4rem .25rem 0 }
.headline { max-width: 58rem; margin: 1rem 0 } .note { color: #555; max-width: 58rem }
summary { font-size: 1.5em; font-weight: bold; margin: .83em 0; cursor: pointer }
"""


def render(scores: Scores) -> bytes:
    groups, names = scores.groups, [panel.name for panel in scores.panels]
    title = html.escape(", ".join(names))
    parts = [
        f"<h1>{title}</h1>",
        _headline(charts.learning_curves(scores)),
        _note(charts.curves_note(scores)),
        "<h2>Scores</h2>",
        _table(*tables.by_environment(scores)),
    ]
    if len(names) > 1:
        parts.append("<h2>Across environments</h2>")
        parts += [_headline(charts.standings(scores))] if scores.standings else []
        parts.append(_table(*tables.across_environments(scores)))
    parts += [_diagnoses(groups), _rooms(groups), _routes(groups)]
    key, sections = _key(groups), _SECTIONS | _other_metrics(groups)
    parts += [
        _section(f"{name} in detail", key + _details(groups, name, sections), len(names) == 1)
        for name in names
    ]
    parts += [_section("Runs", _runs_table(groups), len(names) == 1), _settings(groups)]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style>{''.join(parts)}</html>\n"
    ).encode()


def _key(groups: Sequence[Group]) -> str:
    entries = []
    for index, group in enumerate(groups):
        colour, dashes = charts.look(index)
        pattern = " ".join(map(str, dashes)) or "none"
        line = f'<path d="M0 .5H20" stroke="{colour}" stroke-dasharray="{pattern}"/>'
        label = f"{index + 1}: {html.escape(group.label)}"
        entries.append(f'<span><svg viewBox="0 0 20 1">{line}</svg>{label}</span>')
    return f'<div class="key">{"".join(entries)}</div>'


def _details(
    groups: Sequence[Group],
    environment: str,
    sections: Mapping[str, Iterable[tuple[str, str, bool]]],
) -> str:
    parts = []
    for heading, wanted in sections.items():
        drawn = {text: charts.curves(groups, environment, key, log) for key, text, log in wanted}
        if heading == "Speed and memory":
            drawn["Time by phase"] = charts.time_by_phase(groups, environment)
        figures = [_figure(caption, _svg(figure)) for caption, figure in drawn.items() if figure]
        if figures:
            parts.append(f'<h3>{heading}</h3><div class="charts">{"".join(figures)}</div>')
    return "".join(parts)


def _other_metrics(groups: Sequence[Group]) -> dict[str, list[tuple[str, str, bool]]]:
    """Whatever else was logged, such as a callback's numbers or a bonus's own."""
    placed = {metric for section in _SECTIONS.values() for metric, _, _ in section}
    logged = {name for group in groups for run in group.runs for name in run.log.curves}
    names = [x for x in sorted(logged - placed - _BOOKKEEPING) if not x.startswith("secs_")]
    own = [name for name in names if name.startswith((INFO, EVAL_INFO))]
    return {
        "The environment's own numbers": [(name, name, False) for name in own],
        "Other metrics": [(name, name, False) for name in names if name not in own],
    }


def _svg(figure: Any) -> str:
    text = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _headline(figure: Any) -> str:
    return f'<figure class="headline">{_svg(figure)}</figure>'


def _section(heading: str, markup: str, is_open: bool) -> str:
    summary = f"<summary>{html.escape(heading)}</summary>"
    return f"<details{' open' * is_open}>{summary}{markup}</details>"


def _note(text: str) -> str:
    return f'<p class="note">{html.escape(text)}</p>' if text else ""


def _figure(caption: str, markup: str) -> str:
    return f"<figure><figcaption>{html.escape(caption)}</figcaption>{markup}</figure>"


def _routes(groups: Sequence[Group]) -> str:
    image = '<img alt="The places visited, as dots" src="data:image/png;base64,{}">'
    figures = [
        _figure(run.name, image.format(base64.b64encode(run.routes).decode()))
        for group in groups
        for run in group.runs
        if run.routes
    ]
    return (
        f'<h2>Where the agent went</h2><div class="routes">{"".join(figures)}</div>'
        if figures
        else ""
    )


def _runs_table(groups: Sequence[Group]) -> str:
    def cells(run: StoredRun) -> list[str]:
        summary = run.summary
        scores = (summary["eval_return"], summary["best_eval_return"])
        memory = (summary["peak_rss_bytes"], summary["planned_peak_bytes"])
        return [
            *(run.name, run.seed, summary["status"], f"{summary['env_steps']:,}"),
            format_duration(summary["wall_secs"]),
            *("" if score is None else f"{score:,.5g}" for score in scores),
            *map(format_bytes, memory),
        ]

    header = (
        "Group",
        "Run",
        "Seed",
        "Status",
        "Steps",
        "Time",
        "Last evaluation",
        "Best",
        "Peak memory",
        "Planned memory",
    )
    return _table(header, ([n, *cells(run)] for n, g in enumerate(groups, 1) for run in g.runs))


def _diagnoses(groups: Sequence[Group]) -> str:
    rows = [
        [run.name, f"{each['env_steps']:,}", each["message"]]
        for group in groups
        for run in group.runs
        for each in run.summary.get("diagnoses", ())
    ]
    table = _table(("Run", "At step", "Finding"), rows)
    return f"<h2>Why a run may not be learning</h2>{table}" if rows else ""


def _rooms(groups: Sequence[Group]) -> str:
    def cells(played: dict[str, Any]) -> list[Any]:
        if not played:
            return ["Run tfa-ext evaluate on it first.", "", "", ""]
        rooms = played["rooms"]
        which = ", ".join(map(str, rooms))
        return [len(rooms), which, len(played["returns"]), f"{played['env_steps']:,}"]

    runs = [run for g in groups for run in g.runs if "MontezumaRevenge" in run.summary["env_name"]]
    header = ("Run", "Rooms", "Room numbers", "Episodes", "Policy from step")
    rows = ([run.name, *cells(run.evaluation)] for run in runs)
    return f"<h2>Rooms visited</h2>{_table(header, rows)}" if runs else ""


def _settings(groups: Sequence[Group]) -> str:
    """Only those that differ, since a report is made to be passed on."""
    columns = [_values_by_setting(group) for group in groups]
    rows = [
        [name, *(_cell(name, column.get(name, {})) for column in columns)]
        for name in sorted({name for column in columns for name in column})
        if _differs([column.get(name, {}) for column in columns])
    ]
    table = _table(["Setting", *(group.label for group in groups)], rows)
    return _section("Settings that differ", table, False) if rows else ""


def _values_by_setting(group: Group) -> dict[str, dict[str, str]]:
    """Each setting's text on each environment."""
    found: dict[str, dict[str, str]] = {}
    for run in group.runs:
        for name, text in comparison.compared_settings(run).items():
            found.setdefault(name, {})[run.environment] = text
    return found


def _differs(by_group: Sequence[Mapping[str, str]]) -> bool:
    return len({frozenset(texts.values()) for texts in by_group}) > 1


def _cell(name: str, texts: Mapping[str, str]) -> str:
    shown = {environment: run_settings.shown(name, text) for environment, text in texts.items()}
    if len(set(shown.values())) <= 1:
        return min(shown.values(), default="not used")
    return "; ".join(f"{text} on {environment}" for environment, text in shown.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]], note: str = "") -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(str(c))}</{tag}>" for c in cells) + "</tr>"

    if not (body := "".join(line(row, "td") for row in rows)):
        return _note(note)
    return f'<div class="scroll"><table>{line(header, "th")}{body}</table></div>{_note(note)}'
