"""Builds a game's record, and brings a console to the state in which ALE leaves a loaded game."""

import functools
import zlib
from collections.abc import Sequence

import numpy as np
from ale_py import roms

from tfa_ext import errors
from tfa_ext.environments.atari.console import (
    cartridges,
    cpu,
    episodes,
    formulas,
    games,
    objects,
    observations,
    paddles,
    palette,
    processor,
    records,
    timer,
)
from tfa_ext.environments.atari.console.records import HARDWARE_WORDS, Game, Machine
from tfa_ext.environments.atari.console.settings import Settings

# Whatever its seed, ALE fills RAM and then sets the timer at each reset from one Mersenne Twister.
_NOISE_SEED = 4_753_849
_LOWEST_TIMER, _TIMER_RANGE = 25, 75
_TRIAL_RESET, _LOADING_RESET = 1, 3  # which of its resets precede the two runs of loading


def read_rom(game: str) -> bytes:
    path = roms.get_rom_path(game)
    if path is None:
        raise errors.ConfigError(f"There is no ROM for {game!r}. Run: pip install -U ale-py")
    return path.read_bytes()


def stamp(game: str) -> int:
    """Differs between games, and between layouts of the state."""
    return zlib.crc32(f"{game} {records.MACHINE.fields}".encode())


@functools.cache
def _noise() -> np.ndarray:
    count = records.RAM_BYTES + records.NUM_TIMERS
    return np.random.RandomState(_NOISE_SEED).randint(2**32, size=count, dtype=np.uint32)


def _clear(m: Machine, game: Game) -> None:
    """Sets the registers that a reset does not leave at 0. The cartridge must be in."""
    low, high = (cartridges.look_up(m, game, processor.RESET_VECTOR + n) & 255 for n in range(2))
    m.pc, m.stack, m.result = low | high << 8, 0xFF, 1
    m.timer_shift, m.resistance, m.sync_end = timer.RESET_SHIFT, paddles.CENTRE, records.NEVER
    for thing in range(records.NUM_MOVING):
        objects.place(m, thing, 0)


def _set_script(script: Sequence[int], game: Game) -> None:
    game.script_length = len(script)
    game.script[: len(script)] = script


def _set_rules(settings: Settings, game: Game) -> None:
    controls = [games.CONTROLS[each] for each in settings.actions]
    game.actions[: len(controls)] = controls
    game.frame_skip, game.noop_max = settings.frame_skip, settings.noop_max
    game.stickiness = round(settings.sticky_action_probability * 2**episodes.RANDOM_BITS)
    game.presses_fire = settings.fire_on_reset and records.FIRE in controls
    game.max_frames, game.shows_all = settings.max_episode_frames, settings.keeps_screens
    game.needs_lookup = settings.draws_colours
    game.levels[:] = palette.GREY if settings.grayscale else palette.RGB.T
    observations.install(*settings.size, game)


def prepare(settings: Settings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns one `GAME`, and the words of a machine and of its television."""
    title, shared = games.TITLES[settings.game], records.zeros(1, records.GAME)
    engine = cpu.Engine(shared, count=1, channels=1, num_threads=1)
    game, m, tv = shared[0], engine.machines[0], engine.televisions[0]
    cartridges.insert(read_rom(settings.game), title.banking, m, game)
    formulas.install([getattr(title, name) for name in formulas.OUTPUTS], game)
    for name in ("first_line", "has_paddles", "port", "first_lives", "first_memo"):
        game[name] = getattr(title, name)
    game.timers[:] = _LOWEST_TIMER + _noise()[records.RAM_BYTES :] % _TIMER_RANGE
    _clear(m, game)
    m.shows_bars = title.shows_bars
    game.start[:], game.start_words = m.words, HARDWARE_WORDS
    m.ram[:], m.stamp = _noise()[: records.RAM_BYTES] & 255, stamp(settings.game)
    tv.palette[:] = np.arange(256) if settings.draws_colours else palette.GREY

    for m.num_starts, script in ((_TRIAL_RESET, games.BOOT), (_LOADING_RESET, title.start)):
        _set_script(script, game)
        m.must_start = 1
        engine.start(np.zeros(1, np.int64), np.zeros((1, 0, 0, 0), np.uint8), helps=True)
    if not title.remembers:  # every start is this one, so copy it and play no script
        game.start[:], game.start_words = m.words, HARDWARE_WORDS + records.RAM_WORDS
        game.start_pictures[:], game.script_length = tv.pictures[: len(game.start_pictures)], 0
    _set_rules(settings, game)
    m.must_start = 1
    engine.close()
    return shared, m.words, engine.televisions.view(np.int64)
