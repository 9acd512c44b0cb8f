"""The report's charts, as Matplotlib figures. Make and save them inside `style()`."""

import collections
import contextlib
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfa_ext.reporting import intervals, tables
from tfa_ext.reporting.comparison import Group
from tfa_ext.reporting.extras import import_extra
from tfa_ext.reporting.intervals import FEWEST_SEEDS, Estimate
from tfa_ext.reporting.run_files import ROUTE_PARTS
from tfa_ext.reporting.scores import Scores
from tfa_ext.reporting.stored_runs import StoredRun

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MOST_THIN_LINES = 4
_PHASES = {
    "collect": "#332288",
    "train": "#88CCEE",
    "invert": "#44AA99",
    "all-reduce": "#117733",
    "evaluate": "#DDCC77",
    "save": "#CC6677",
    "compile": "#BBBBBB",
}
_STEPS = "Agent steps"
_WIDTH = 7.0  # inches: the text of a two-column paper
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eee",
    "legend.frameon": False,
    "text.parse_math": False,  # a $ in a name stays a $
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


def style() -> contextlib.AbstractContextManager[None]:
    return import_extra("matplotlib", "matplotlib").rc_context(_STYLE)


def look(index: int) -> tuple[str, tuple[float, ...]]:
    """A group's colour and dashes: none, then plain ones, then with ever more dots between them."""
    turn, colour = divmod(index, len(COLOURS))
    return COLOURS[colour], (4, 1.5, *(1, 1.5) * (turn - 1)) if turn else ()


def new_figure(width: float, height: float) -> Any:
    module = import_extra("matplotlib.figure", "matplotlib")
    return module.Figure((width, height), layout="constrained")


def learning_curves(scores: Scores) -> Any:
    """A panel for each environment, above one legend."""
    count, labels = len(scores.panels), [group.label for group in scores.groups]
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    legend_columns = max(1, min(len(labels), 100 // (max(map(len, labels)) + 8)))
    legend_height = 0.2 * math.ceil(len(labels) / legend_columns)
    figure = new_figure(_WIDTH, (3.2, 2.6, 2.0)[columns - 1] * rows + legend_height + 0.1)
    for index, panel in enumerate(scores.panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw(axes, scores.groups, panel.name, panel.metric)
        title = textwrap.fill(
            panel.name, 72 // columns, break_long_words=False, break_on_hyphens=False
        )
        axes.set(title=title, ylabel=tables.metric_name(panel.metric))
        if panel.threshold is not None:
            limits = axes.get_ylim()  # a threshold far out of reach must not flatten the curves
            axes.axhline(panel.threshold, color="#777", linestyle="dotted", linewidth=0.8)
            axes.set_ylim(limits)
    line = import_extra("matplotlib.lines", "matplotlib").Line2D
    looks = map(look, range(len(labels)))
    handles = [line([], [], color=colour, dashes=dash) for colour, dash in looks]
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, handlelength=3)
    return figure


def curves_note(scores: Scores) -> str:
    counts = {len(result.runs) for panel in scores.panels for result in panel.results}
    sentences = {
        "A thick line is the mean over a group's seeds.": max(counts, default=1) > 1,
        "A thin line is one seed.": any(1 < count <= _MOST_THIN_LINES for count in counts),
        f"With fewer than {FEWEST_SEEDS} seeds, a band is their range.": any(
            _MOST_THIN_LINES < count < FEWEST_SEEDS for count in counts
        ),
        f"With {FEWEST_SEEDS} or more, a band is the mean's 95% interval, or on a logarithmic axis "
        "the seeds' range.": any(count >= FEWEST_SEEDS for count in counts),
        "Any level dotted line is the threshold.": any(
            p.threshold is not None for p in scores.panels
        ),
        "Steps include any warm-up and search.": True,
        "A point at step 0 is the policy before training.": any(
            run.summary.get("initial_eval") for group in scores.groups for run in group.runs
        ),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def standings(scores: Scores) -> Any:
    """The interquartile means, and beside them the leader's probability of improvement."""
    entries = scores.standings
    figure = new_figure(_WIDTH, 0.3 * len(entries) + 0.8)
    means, *chances = figure.subplots(1, min(len(entries), 2), sharey=True, squeeze=False)[0]
    labels = [group.label for group in scores.groups]
    for row, entry in enumerate(entries):
        colour = look(labels.index(entry.group.label))[0]
        _interval(means, row, entry.interquartile_mean, colour)
        if entry.chance_of_leader is not None:
            _interval(chances[0], row, entry.chance_of_leader, colour)
    means.set_yticks(range(len(entries)), [entry.group.label for entry in entries])
    means.set(ylim=(len(entries) - 0.5, -0.5), xlabel="Interquartile mean\nof scaled scores")
    means.locator_params(axis="x", nbins=2)  # close scores have long labels
    means.ticklabel_format(axis="x", useOffset=False)
    for axes in (means, *chances):
        axes.tick_params(axis="y", length=0)
    for axes in chances:
        axes.axvline(0.5, color="#777", linestyle="dotted", linewidth=0.8)
        axes.set(xlim=(-0.03, 1.03), xlabel="Probability that\nthe first is better")
    return figure


def curves(groups: Sequence[Group], environment: str, key: str, log: bool) -> Any:
    """Any one metric. None if no run on the environment logged it."""
    if not any(len(run.series(key)) for group in groups for run in group.on(environment)):
        return None
    figure, unit = new_figure(4.2, 2.7), 2**30 if key == "rss_bytes" else 1
    axes = figure.subplots()
    _draw(axes, groups, environment, key, log, unit)
    if key == "rss_bytes":
        for index, group in enumerate(groups):
            if plans := [run.summary["planned_peak_bytes"] for run in group.on(environment)]:
                axes.axhline(max(plans) / unit, color=look(index)[0], linestyle="dotted")
    if key in ("rss_bytes", "steps_per_sec"):
        axes.set_ylim(0, max(max(line.get_ydata()) for line in axes.lines) * 1.08)
    return figure


def action_shares(groups: Sequence[Group], environment: str, component: str) -> Any:
    """Each group's histogram, as the mean over its seeds."""
    figure, ticker = new_figure(4.2, 2.7), import_extra("matplotlib.ticker", "matplotlib")
    axes, bars = figure.subplots(), collections.defaultdict(list)
    for index, group in enumerate(groups):
        for each in filter(None, (run.actions.get(component) for run in group.on(environment))):
            counts = np.array(each["counts"])
            bars[index, each["low"], each["high"], len(counts)].append(counts / counts.sum())
    for place, ((index, low, high, size), seeds) in enumerate(bars.items()):
        (colour, dash), bin_width = look(index), (high - low) / size
        width = 0.8 * bin_width / len(bars)
        lefts = low + bin_width * (np.arange(size) + 0.1) + place * width
        style = {"color": colour, "hatch": "///" if dash else "", "edgecolor": "white"}
        axes.bar(lefts, np.mean(seeds, 0), width, align="edge", linewidth=0, **style)
        if bin_width == 1 and low % 1 == 0.5:  # a bin for each choice
            axes.xaxis.set_major_locator(ticker.MaxNLocator(18, integer=True, steps=[1, 2, 5, 10]))
        axes.set_xlim(low, high)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.xaxis.grid(False)
    axes.set(xlabel="Action", ylabel="Share of steps")
    return figure


def success_along_route(run: StoredRun) -> Any:
    """A column for each point of the log. It is as tall as the route, or blank in a search."""
    parts = [run.series(key) for key in sorted(run.log.keys) if key.startswith(ROUTE_PARTS)]
    steps, lengths = run.series("route_length").T
    edges = np.append(2 * steps[0] - steps[1] if len(steps) > 1 else 0, steps)
    heights = np.linspace(0, 1, len(parts) + 1)[:, None] * np.append(lengths[0], lengths)
    figure, ticker = new_figure(4.2, 2.7), import_extra("matplotlib.ticker", "matplotlib")
    axes, rates = figure.subplots(), np.array(parts)[..., 1]
    rates[:, 1:][:, np.diff(run.series("search_steps")[:, 1]) >= 1] = np.nan
    mesh = axes.pcolormesh(edges + 0 * heights, heights, rates, vmin=0, vmax=1, rasterized=True)
    figure.colorbar(mesh, label="Success rate", ticks=[0, 0.5, 1])
    axes.set(xlim=(0, None), xlabel=_STEPS, ylabel="Start, in steps along the route")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.grid(False)
    return figure


def time_by_phase(groups: Sequence[Group], environment: str) -> Any:
    present = [(number, runs) for number, g in enumerate(groups, 1) if (runs := g.on(environment))]
    figure, left = new_figure(4.2, 2.7), np.zeros(len(present))
    axes = figure.subplots()
    for phase, colour in _PHASES.items():
        secs = [np.mean([run.log.secs.get(phase, 0) for run in runs]) for _, runs in present]
        if any(secs):
            axes.barh([str(n) for n, _ in present], secs, 0.6, left, label=phase, color=colour)
            left += secs
    axes.invert_yaxis()
    axes.set(xlabel="Seconds, mean over seeds", ylabel="Group")
    if left.any():
        figure.legend(loc="outside upper center", ncols=3)
    return figure


def _draw(
    axes: Any, groups: Sequence[Group], environment: str, key: str, log: bool = False, unit: int = 1
) -> None:
    """The axes span what was measured, however wide an interval is."""
    ticker, bands = import_extra("matplotlib.ticker", "matplotlib"), []
    for index, group in enumerate(groups):
        seeds = [rows / (1, unit) for run in group.on(environment) if len(rows := run.series(key))]
        if not seeds:
            continue
        colour, dash = look(index)
        line = {"color": colour, "dashes": dash}
        for rows in seeds:
            axes.update_datalim(rows)
            if 1 < len(seeds) <= _MOST_THIN_LINES:
                axes.plot(*rows.T, **line, linewidth=0.6, alpha=0.45, marker=_marker(rows))
        steps, values = aligned(seeds)
        axes.plot(steps, values.mean(0), **line, linewidth=1.7, marker=_marker(steps), zorder=3)
        if len(seeds) > _MOST_THIN_LINES:
            bands.append((steps, (values.min(0), values.max(0)) if log else band(values), colour))
    if log and any((line.get_ydata() > 0).any() for line in axes.lines):
        axes.set_yscale("log", nonpositive="mask")
        # The default labels are in TeX, which the style leaves unread.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.LogFormatter())
    axes.autoscale_view()
    axes.set(xlim=(0, None), ylim=axes.get_ylim(), xlabel=_STEPS)
    for steps, ends, colour in bands:
        axes.fill_between(steps, *ends, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def aligned(seeds: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Steps `[S]` that all the seeds' rows cover, and each seed's values there `[seeds, S]`."""
    start, end = max(rows[0, 0] for rows in seeds), min(rows[-1, 0] for rows in seeds)
    steps = np.unique(np.clip(seeds[0][:, 0], min(start, end), end))
    return steps, np.array([np.interp(steps, *rows.T) for rows in seeds])


def band(values: np.ndarray) -> np.ndarray:
    """The ends `[2, S]` of the mean's interval, or with too few seeds for one, of their range."""
    if len(values) < FEWEST_SEEDS:
        return np.array([values.min(0), values.max(0)])
    return np.array([intervals.mean(at_step)[1:] for at_step in values.T]).T


def _marker(points: np.ndarray) -> str:
    return "." if len(points) == 1 else ""


def _interval(axes: Any, row: int, estimate: Estimate, colour: str) -> None:
    if estimate.low is not None:
        ends = (estimate.low, estimate.high)
        axes.plot(ends, (row, row), color=colour, linewidth=7, alpha=0.45, solid_capstyle="butt")
    axes.plot(estimate.value, row, "o", color=colour, markersize=5)
