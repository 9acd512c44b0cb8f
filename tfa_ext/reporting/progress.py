"""The progress line: redrawn on a terminal and in a notebook, and plain lines in a pipe."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from tfa_ext import console
from tfa_ext.reporting.run_files import INFO, ROUTE_SUCCESS, SUCCESS

_LIVE_SECS, _PLAIN_SECS = 0.2, 5.0
_STEPS = "{n:,}/{total:,}, {rate_noinv:,.0f} steps/s{postfix}"


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Progress:
    """Shows one job's steps out of `total`. tqdm makes the line, and `console` prints it."""

    def __init__(self, title: str, done: int, total: int) -> None:
        self._title, self._total = title, total
        self._since, self._done_before = time.monotonic(), done
        self._shown_at: float | None = None
        self._is_redrawn = console.is_live() or in_notebook()
        self._cell: Any = None

    def show(self, done: int, record: Mapping[str, Any], last: bool = False) -> None:
        now, period = time.monotonic(), _LIVE_SECS if self._is_redrawn else _PLAIN_SECS
        if not last and self._shown_at is not None and now < self._shown_at + period:
            return
        bar = "|{bar:10}| " * self._is_redrawn
        time_left = ", {remaining} left" * (self._shown_at is not None and not last)
        line = tqdm.format_meter(
            done,
            max(done, self._total),
            max(now - self._since, 1e-9),
            prefix=self._title,
            bar_format="{desc} {percentage:3.0f}% " + bar + _STEPS + time_left,
            postfix=_news(record),
            initial=self._done_before,
            ascii=True,
        )
        if self._shown_at is None:  # the first steps include compiling
            self._since, self._done_before = now, done
        self._shown_at = now
        if self._cell is not None:
            self._cell.update({"text/plain": line}, raw=True)
        elif in_notebook():
            from IPython.display import display

            self._cell = display({"text/plain": line}, raw=True, display_id=True)
        elif self._is_redrawn and not last:
            console.redraw(line)
        else:
            console.say(line)


def _news(record: Mapping[str, Any]) -> str:
    parts = [f"success {record[INFO + key]:.0%}" for key in SUCCESS if INFO + key in record]
    if record.get("episode_return") is not None:
        parts.insert(0, f"return {record['episode_return']:,.5g}")
    if "best_return" in record:
        parts.append(f"best return {record['best_return']:,.5g}")
    if ROUTE_SUCCESS in record:
        parts.append(f"success on the route {record[ROUTE_SUCCESS]:.0%}")
    if "rss_bytes" in record:
        parts.append(console.format_bytes(record["rss_bytes"]))
    return ", ".join(parts)
