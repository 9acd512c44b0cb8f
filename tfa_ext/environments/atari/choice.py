"""Chooses the emulator that plays a batch of Atari games."""

from collections.abc import Mapping
from typing import Any

from tfa_ext.console import format_count
from tfa_ext.environments.atari import protocol, vector
from tfa_ext.environments.atari.console.settings import why_not_offered
from tfa_ext.environments.spaces.preprocessing import Preprocessing


def open_games(
    rules: protocol.Rules,
    wanted: Preprocessing,
    emulator: str | None,
    seeds: Mapping[int, int],
    num_threads: int,
) -> tuple[Any, str]:
    """Returns a `Source`, and says what it runs on. Unless told, that is the console if it can."""
    layout, threads = vector.describe(rules, wanted), format_count(num_threads, "thread")
    why_not = None if emulator == "ale" else why_not_offered(rules.game, layout.leaves[0].shape[:2])
    if why_not and emulator:
        raise protocol.refuse_console(emulator, why_not)
    if why_not or emulator == "ale":
        reason = f" (not the console, as {why_not})" if why_not else ""
        games = vector.AtariVector(rules, layout, seeds, num_threads)
        return games, f"ALE's native vector path{reason}, {threads}"
    from tfa_ext.environments.atari.on_console import ConsoleSource  # Numba is slow to import.

    place = "the console, on the GPU" if emulator == "cuda" else f"the console, {threads}"
    return ConsoleSource(rules, layout, seeds, num_threads, emulator or "console"), place
