"""The joystick and the console's switches. A line reads as 0 while it is pressed."""

from tfa_ext.environments.atari.console.compiling import inlined
from tfa_ext.environments.atari.console.records import (
    DOWN,
    FIRE,
    LEFT,
    RESET,
    RIGHT,
    SELECT,
    UP,
    Game,
    Machine,
)

_STICK = UP | DOWN | LEFT | RIGHT
_RESTING_SWITCHES = 0x3F  # in colour, with both difficulties at B


@inlined
def read_sticks(m: Machine, game: Game) -> int:
    """Returns SWCHA, whose high half is the left port."""
    return 255 ^ (m.controls & _STICK) << (0 if game.port else 4)


@inlined
def read_button(m: Machine, game: Game, port: int) -> int:
    """Returns INPT4 or INPT5."""
    return 0 if m.controls & FIRE and port == game.port and not game.has_paddles else 0x80


@inlined
def read_switches(m: Machine) -> int:
    """Returns SWCHB."""
    return _RESTING_SWITCHES ^ (m.controls & (RESET | SELECT)) // RESET
