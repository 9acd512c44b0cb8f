"""Learning curves as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from evidence.runner import Curve
from evidence.tables import FEWEST_FOR_A_MEAN, Finished
from tfa_ext.reporting import charts


def draw(done: Finished, path: Path) -> None:
    """One panel for each task, with its threshold dotted."""
    columns = 2 if len(done) == 4 else min(len(done), 3)
    rows = -(-len(done) // columns)
    figure = Figure((max(3.4 * columns + 0.6, 6), 2.5 * rows + 0.5), layout="constrained")
    colours = dict(zip({arm: 0 for _, arms in done for arm in arms}, charts.COLOURS, strict=False))
    handles = {}
    for index, (task, arms) in enumerate(done):
        axes = figure.add_subplot(rows, columns, index + 1)
        for arm, curves in arms.items():
            has_no_mean = (
                task.stops_at_threshold or task.shows_scenes or len(curves) < FEWEST_FOR_A_MEAN
            )
            draw_arm = _each_seed if has_no_mean else _mean_of_seeds
            handles[arm] = draw_arm(axes, curves, colours[arm])
        scores = [task.threshold, *(x for cs in arms.values() for c in cs for x in c["return"])]
        margin = 0.06 * np.ptp(scores) or 1
        axes.set_ylim(min(scores) - margin, max(scores) + margin)
        axes.axhline(task.threshold, color="#777", linestyle=":", linewidth=1)
        axes.set_title(task.name, fontsize=10)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Agent steps", fontsize=10)
    is_rate = done[0][0].time_limit or done[0][0].metric == "info/is_success"
    figure.supylabel("Success rate" if is_rate else "Return", fontsize=10)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _each_seed(axes: Axes, curves: list[Curve], colour: str) -> Line2D:
    for curve in curves:
        style = {"color": colour, "linewidth": 1, "alpha": 0.75, "markersize": 4}
        (line,) = axes.plot(curve["steps"], curve["return"], "-o", markevery=[-1], **style)
    return line


def _mean_of_seeds(axes: Axes, curves: list[Curve], colour: str) -> Line2D:
    steps, values = charts.aligned([np.column_stack([c["steps"], c["return"]]) for c in curves])
    axes.fill_between(steps, *charts.band(values), color=colour, alpha=0.15, linewidth=0)
    return axes.plot(steps, values.mean(0), color=colour)[0]
