"""A pair of paddles in the left port. Each is a resistor through which a capacitor charges."""

from tfa_ext.environments.atari.console import records
from tfa_ext.environments.atari.console.compiling import inlined
from tfa_ext.environments.atari.console.records import Game, Machine

_LOWEST, _HIGHEST, _TURN = 27_450, 790_196, 23_000  # ohms, and ohms in each frame of turning
CENTRE = (_LOWEST + _HIGHEST) // 2
_CYCLES_PER_MEGOHM = 19_040  # 1.6 time constants of 10 nF, at 1.19 MHz
_CHARGED = 0x80


@inlined
def turn(m: Machine) -> None:
    """Turns the player's paddle for one frame."""
    if m.controls & records.LEFT:
        m.resistance = min(m.resistance + _TURN, _HIGHEST)
    elif m.controls & records.RIGHT:
        m.resistance = max(m.resistance - _TURN, _LOWEST)


@inlined
def ground(m: Machine, is_grounded: int, cycle: int) -> None:
    """Empties the capacitors, or lets them charge."""
    if m.is_grounded and not is_grounded:
        m.charge_start = cycle
    m.is_grounded = is_grounded


@inlined
def read_charge(m: Machine, game: Game, paddle: int, cycle: int) -> int:
    """Returns one of INPT0 to INPT3."""
    if paddle > 1:
        return _CHARGED
    needed = (m.resistance if paddle == game.port else CENTRE) * _CYCLES_PER_MEGOHM // 1_000_000
    return _CHARGED if not m.is_grounded and cycle > m.charge_start + needed else 0


@inlined
def read_buttons(m: Machine, game: Game) -> int:
    """Returns SWCHA."""
    return 255 ^ (0x80 >> game.port if m.controls & records.FIRE else 0)
