"""Notices about environments, each printed once however often the environment is loaded."""

import functools

from tfa_ext import console
from tfa_ext.environments import secrets


@functools.cache
def notify(text: str) -> None:
    """Prints `text`, unless this process already has."""
    console.warn(f"Notice: {secrets.hide(text)}")
