"""Notices about environments, each printed once however often the environment is loaded."""

import functools

from tfa_ext import console


@functools.cache
def notify(text: str) -> None:
    """Prints `text`, unless this process already has."""
    console.warn(f"Notice: {text}")
