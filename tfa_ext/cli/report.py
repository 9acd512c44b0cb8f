"""`tfa-ext report`."""

import argparse
from pathlib import Path

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import comparison, page


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "tfa-ext report",
        description="Writes one HTML page. Runs that differ only in their seed are drawn as one.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="DIR", help="run folders")
    parser.add_argument("--output", type=Path, default=Path("report.html"))
    options = parser.parse_args(arguments)
    text = page.render(comparison.load_groups([root.expanduser() for root in options.runs]))
    output = options.output.expanduser()
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}. Set --output.") from error
    console.say(f"Wrote {output}.")
    return 0
