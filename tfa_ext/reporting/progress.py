"""The progress display: a live line on a terminal, a bar in a notebook, plain lines in a pipe."""

import html
import sys
import time
from collections.abc import Mapping
from typing import Any

from tfa_ext import console

_LIVE_SECS = 0.2
_PLAIN_SECS = 5.0
_BAR_WIDTH = 12


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Progress:
    """Shows one job's steps out of `total`, their rate, and the time left."""

    def __init__(self, title: str, done: int, total: int) -> None:
        self._title, self._total = title, total
        self._marks = [(time.monotonic(), done)]
        self._shown_at = -float("inf")
        self._is_live = console.is_live()
        self._in_notebook = in_notebook()
        self._notebook_output: Any = None

    def show(self, done: int, record: Mapping[str, Any], last: bool = False) -> None:
        now = time.monotonic()
        period = _LIVE_SECS if self._is_live or self._in_notebook else _PLAIN_SECS
        if not last and now < self._shown_at + period:
            return
        self._shown_at = now
        self._marks = [*self._marks[-30:], (now, done)]
        # The first interval includes compiling, so it counts only while it is the only one.
        since, before = self._marks[min(1, len(self._marks) - 2)]
        rate = (done - before) / max(now - since, 1e-9)
        fraction = min(1.0, done / self._total)
        parts = [f"{done:,}/{self._total:,}", f"{rate:,.0f} steps/s"]
        if record.get("episode_return") is not None:
            parts.append(f"return {record['episode_return']:,.5g}")
        if (success := record.get("info/is_success", record.get("info/success"))) is not None:
            parts.append(f"success {success:.0%}")
        parts.append(console.format_bytes(record["rss_bytes"]))
        if rate > 0 and not last and len(self._marks) > 2:
            parts.append(f"{format_duration(max(0, self._total - done) / rate)} left")
        self._draw(fraction, "  ".join(parts), last)

    def _draw(self, fraction: float, text: str, last: bool) -> None:
        if self._in_notebook:
            from IPython import display

            bar = f'<progress value="{fraction:.3f}"></progress>'
            content = display.HTML(f"<code>{self._title} {bar} {html.escape(text)}</code>")
            if self._notebook_output is None:
                self._notebook_output = display.display(content, display_id=True)
            else:
                self._notebook_output.update(content)
        elif self._is_live and not last:
            console.redraw(
                f"[{'#' * int(fraction * _BAR_WIDTH):<{_BAR_WIDTH}}] {text}  {self._title}"
            )
        else:
            console.say(f"{self._title} {fraction:4.0%}  {text}")


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"
