"""`tfa-ext`: picks the subcommand, and is the only place that exits."""

import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import tfa_ext
from tfa_ext import algorithms, console
from tfa_ext.errors import ConfigError, Error

_COMMANDS = {
    **{name: entry.help for name, entry in algorithms.TABLE.items()},
    "search": "find a route to the rewards, by going back to saved states",
    "evaluate": "compare policies on the same seeds, with a trace or a video",
    "sweep": "train over several settings, environments and seeds",
    "report": "compare runs, as HTML, CSV or PDF",
    "doctor": "check the installation and the machine",
}
_USAGE = "\n".join(
    [
        "usage: tfa-ext COMMAND [flags]    (tfa-ext COMMAND --help lists the flags)",
        *(f"  {name:<15}{purpose}" for name, purpose in _COMMANDS.items()),
    ]
)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs a command line, given without the program's name, and exits with its status."""
    try:
        sys.exit(_dispatch(*(sys.argv[1:] if argv is None else argv)))
    except Error as error:
        console.warn(f"Error: {error}")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(command: str = "", *arguments: str) -> int:
    if command in ("-h", "--help", "--version"):
        console.say(f"tfa-ext {tfa_ext.__version__}" if command == "--version" else _USAGE)
        return 0
    if command not in _COMMANDS:
        raise ConfigError(f"{command!r} is not a command.\n{_USAGE}")
    if command in (*algorithms.TABLE, "search"):
        return importlib.import_module("tfa_ext.cli.train").main(command, arguments)
    return importlib.import_module(f"tfa_ext.cli.{command}").main(list(arguments))
