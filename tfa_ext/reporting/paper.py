"""The report as a PDF: each figure and table on a page of its own size, for a paper to include."""

import io
import textwrap
from typing import Any

import numpy as np

from tfa_ext.reporting import charts, tables
from tfa_ext.reporting.extras import import_extra
from tfa_ext.reporting.scores import Scores

_FONT_POINTS = 8
_LINE, _GAP, _MARGIN, _LETTER = 0.19, 0.2, 0.1, 0.06  # inches


def render(scores: Scores) -> bytes:
    pages = [charts.learning_curves(scores)]
    by_environment = tables.by_environment(scores)
    note = f"{by_environment.note} {charts.curves_note(scores)}"
    pages.append(_table_page(by_environment._replace(note=note)))
    if scores.standings:
        pages.append(charts.standings(scores))
    if len(scores.panels) > 1:
        pages.append(_table_page(tables.across_environments(scores)))
    content, backend = io.BytesIO(), import_extra("matplotlib.backends.backend_pdf", "matplotlib")
    with backend.PdfPages(content, metadata={"CreationDate": None}) as document:
        for page in pages:
            document.savefig(page)
    return content.getvalue()


def _table_page(table: tables.Table) -> Any:
    rows = [table.header, *table.rows]
    widths = [max(map(_inches, column)) + _GAP for column in zip(*rows, strict=True)]
    lefts = _MARGIN + np.cumsum([0, *widths])
    right = lefts[-1] - _GAP
    notes = textwrap.wrap(table.note, int((right - _MARGIN) / _LETTER), break_on_hyphens=False)
    height = _LINE * (len(rows) + 0.8 * len(notes) + 0.9) + 2 * _MARGIN
    figure = charts.new_figure(right + _MARGIN, height)
    line = import_extra("matplotlib.lines", "matplotlib").Line2D
    place = {"transform": figure.dpi_scale_trans, "color": "black"}

    def write(left: float, down: float, text: str) -> None:
        figure.text(left, height - _MARGIN - _LINE * down, text, size=_FONT_POINTS, **place)

    for number, row in enumerate(rows):
        for left, cell in zip(lefts, row, strict=False):
            write(left, number + 0.8 + 0.2 * bool(number), cell)
    for number, text in enumerate(notes):
        write(_MARGIN, len(rows) + 1.3 + 0.8 * number, text)
    for down, weight in ((0, 0.9), (1.15, 0.5), (len(rows) + 0.4, 0.9)):
        level = height - _MARGIN - _LINE * down
        figure.add_artist(line((_MARGIN, right), (level, level), linewidth=weight, **place))
    return figure


def _inches(text: str) -> float:
    measurer = import_extra("matplotlib.textpath", "matplotlib").text_to_path
    font = import_extra("matplotlib.font_manager", "matplotlib").FontProperties(size=_FONT_POINTS)
    return measurer.get_text_width_height_descent(text, font, ismath=False)[0] / 72
