"""Which chip answers at each address."""

from tfa_ext.environments.atari.console import cartridges, joystick, paddles, timer, video
from tfa_ext.environments.atari.console.compiling import inlined, rare, to_int
from tfa_ext.environments.atari.console.records import RAM_BYTES, Game, Machine, Television

_CARTRIDGE = cartridges.ADDRESS_LINE
_NOT_VIDEO, _NOT_RAM = 0x80, 0x200  # address lines
_TIMER, _SETS_TIMER = 0x04, 0x14
_SWCHA, _SWACNT, _SWCHB, _SWBCNT = range(4)
_INPT0, _INPT4, _INPT5 = 8, 12, 13
_UNDRIVEN = 0x3F  # bits of a video register, which read as the last byte on the bus


@inlined
def _is_ram(address: int) -> bool:
    return address & (_CARTRIDGE | _NOT_RAM | _NOT_VIDEO) == _NOT_VIDEO


@rare
def _read_chip(m: Machine, tv: Television, game: Game, address: int, cycle: int, last: int) -> int:
    if address & _CARTRIDGE:
        cartridges.switch_banks(m, game, address)
        return cartridges.look_up(m, game, address) & 255
    if address & _NOT_VIDEO:
        if address & _TIMER:
            return timer.read(m, address, cycle)
        if address & 1:
            return m.direction if address & 3 == _SWACNT else 0
        if address & 3 == _SWCHB:
            return joystick.read_switches(m)
        return paddles.read_buttons(m, game) if game.has_paddles else joystick.read_sticks(m, game)
    register = address & 15
    value = video.read(m, tv, register, cycle)
    if _INPT0 <= register < _INPT4 and game.has_paddles:
        value = paddles.read_charge(m, game, register - _INPT0, cycle)
    elif _INPT4 <= register <= _INPT5:
        value = joystick.read_button(m, game, register - _INPT4)
    return value | last & _UNDRIVEN


@inlined
def read(m: Machine, tv: Television, game: Game, address: int, cycle: int, last: int) -> int:
    """Returns the byte at `address`. `last` is the one that was on the bus before it."""
    if address & _CARTRIDGE:
        word = cartridges.look_up(m, game, address)
        if not word & cartridges.SWITCHES_BANKS:
            return word & 255
    elif _is_ram(address):
        return to_int(m.ram[address & RAM_BYTES - 1])
    return _read_chip(m, tv, game, address, cycle, last) & 255


@rare
def _write_chip(m: Machine, game: Game, address: int, value: int, cycle: int) -> None:
    if address & _CARTRIDGE:
        cartridges.switch_banks(m, game, address)
    elif address & _SETS_TIMER == _SETS_TIMER:
        timer.write(m, address, value, cycle)
    elif address & 7 == _SWACNT:
        m.direction = value


@inlined
def write(m: Machine, tv: Television, game: Game, address: int, value: int, cycle: int) -> int:
    """Returns the cycle at which the processor goes on."""
    if not address & (_CARTRIDGE | _NOT_VIDEO):
        return video.write(m, tv, address & 63, value, cycle)
    if _is_ram(address):
        m.ram[address & RAM_BYTES - 1] = value
    else:
        _write_chip(m, game, address, value, cycle)
    return cycle
