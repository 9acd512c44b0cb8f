"""The report's charts, as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfa_ext.reporting.comparison import Group
from tfa_ext.reporting.extras import import_extra
from tfa_ext.reporting.intervals import mean_interval

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":")
_PHASES = ("collect", "train", "invert", "all-reduce", "evaluate", "save", "compile")


def curves(groups: Sequence[Group], key: str, log: bool = False) -> str | None:
    """Each group's mean over seeds, in its 95% interval. None if no run logged `key`."""
    figure, axes = _figure("Agent steps, warm-up included")
    unit = 2**30 if key == "rss_bytes" else 1
    for index, group in enumerate(groups):
        if (found := group.aligned(key)) is None:
            continue
        steps, (mean, half_width) = found[0], mean_interval(found[1] / unit)
        colour, dash = COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)]
        axes.plot(steps, mean, dash, color=colour, marker="." if len(steps) < 15 else "")
        # An interval that reaches below zero has no place on a logarithmic axis: show the range.
        band = (found[1].min(0), found[1].max(0)) if log else (mean - half_width, mean + half_width)
        axes.fill_between(steps, *band, color=colour, alpha=0.15, linewidth=0)
        if key == "rss_bytes":
            plan = max(run.summary["planned_peak_bytes"] for run in group.runs)
            axes.axhline(plan / unit, color=colour, linestyle=":")
    if not axes.lines:
        return None
    if log:
        axes.set_yscale("log", nonpositive="mask")
    if key in ("rss_bytes", "steps_per_sec"):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.xaxis.set_major_formatter(
        import_extra("matplotlib.ticker", "matplotlib").EngFormatter(sep="")
    )
    return _svg(figure)


def time_by_phase(groups: Sequence[Group]) -> str:
    figure, axes = _figure("Seconds, mean over seeds")
    labels, left = [str(number + 1) for number in range(len(groups))], np.zeros(len(groups))
    for phase, colour in zip(
        _PHASES,
        ("#332288", "#88CCEE", "#44AA99", "#117733", "#DDCC77", "#CC6677", "#BBBBBB"),
        strict=True,
    ):
        secs = [
            np.mean([sum(m.get(f"secs_{phase}", 0) for m in run.metrics) for run in group.runs])
            for group in groups
        ]
        if any(secs):
            axes.barh(labels, secs, 0.6, left, label=phase, color=colour)
            left += secs
    axes.invert_yaxis()
    axes.set_ylabel("Group")
    if left.any():
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _svg(figure)


def _figure(x_label: str) -> tuple[Any, Any]:
    figure = import_extra("matplotlib.figure", "matplotlib").Figure((4.6, 3), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(color="#eee")
    return figure, axes


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
