"""Keeps third-party simulators from printing noise or leaving files behind."""

import contextlib
import os
import sys
from collections.abc import Iterator

from tfa_ext.environments import notices


def route_mujoco_warnings() -> None:
    """Prints each MuJoCo warning once, instead of for every copy and into `MUJOCO_LOG.TXT`."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is not None and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_on_mujoco_warning)


def _on_mujoco_warning(text: str) -> None:
    if "'settotalmass' is deprecated" not in text:  # Gymnasium's own models, which no user can fix
        notices.notify(f"MuJoCo: {text}")


@contextlib.contextmanager
def offscreen() -> Iterator[None]:
    """Stops pygame from looking for a display or a sound card while it draws a frame."""
    unset = [name for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
