"""The command line: flags and subcommands."""

from tfa_ext.cli.dispatch import main

__all__ = ["main"]
