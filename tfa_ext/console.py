"""Every line that tfa_ext prints goes through here."""

import os
import shutil
import sys
from typing import TextIO

_CLEAR_LINE = "\r\x1b[K"
_all_to_stderr = False


def send_all_to_stderr() -> None:
    """Moves ordinary output from stdout to stderr, for `--logtostderr`."""
    global _all_to_stderr
    _all_to_stderr = True


def say(text: str) -> None:
    """Prints ordinary output."""
    _write(_ordinary_stream(), text + "\n")


def warn(text: str) -> None:
    """Prints a notice, warning or error to stderr."""
    _write(sys.stderr, text + "\n")


def is_live() -> bool:
    """Whether ordinary output goes to a terminal that can redraw a line."""
    return _is_terminal(_ordinary_stream())


def redraw(text: str) -> None:
    """Shows `text` on the terminal's last line until the next output replaces it."""
    _write(_ordinary_stream(), text[: shutil.get_terminal_size().columns - 1])


def format_bytes(count: float) -> str:
    """Returns a size such as `1.50 GiB`."""
    if count >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def format_count(count: int, noun: str) -> str:
    """Returns a count such as `1 thread` or `2 threads`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _ordinary_stream() -> TextIO:
    return sys.stderr if _all_to_stderr else sys.stdout


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"  # a pipe on Windows has a code page
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    stream.write(_CLEAR_LINE + text if _is_terminal(stream) else text)
    stream.flush()


def rounded_down(count: float) -> int:
    """To two significant digits, for a setting that a message suggests."""
    whole = max(0, int(count))
    return whole - whole % 10 ** max(0, len(str(whole)) - 2)
