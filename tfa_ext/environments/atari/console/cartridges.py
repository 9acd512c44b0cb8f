"""Cartridges: their banks, and a copy of the ROM that is decoded for the processor.

`game.code` has a word for each byte of the ROM: that byte and the next two, which are a whole
instruction, and flags for the few places that need more care.
"""

import re

import numpy as np

from tfa_ext.environments.atari.console import records, timer
from tfa_ext.environments.atari.console.compiling import compiled, inlined, rare, to_int
from tfa_ext.environments.atari.console.records import NUM_PAGES, PAGE_BYTES, Game, Machine

ADDRESS_LINE = 0x1000
SWITCHES_BANKS = 1 << 24  # reading this byte may switch banks
BY_BYTE = 1 << 25  # the instruction here must be fetched through the bus
WAIT = 1 << 26  # times a kind of loop that starts here, and only waits for the timer

_PLAIN, _F8, _F6, _E0, _FE = range(5)
BANKINGS = {"plain": _PLAIN, "F8": _F8, "F6": _F6, "E0": _E0, "FE": _FE}
_SIZES = {_PLAIN: (2048, 4096), _F8: (8192,), _F6: (16384,), _E0: (8192,), _FE: (8192,)}
_BANK_BYTES = 4096
_BANK_PAGES = _BANK_BYTES // PAGE_BYTES
_LOW, _HIGH = ADDRESS_LINE // PAGE_BYTES, NUM_PAGES - _BANK_PAGES  # the cartridge's two mirrors
_NO_CARTRIDGE = records.LARGEST_ROM  # a page of `game.code` for all other addresses
_FIRST_SWITCH = np.array([0, 0xFF8, 0xFF6, 0xFE0, 0])  # by banking
_NUM_SWITCHES = np.array([0, 2, 4, 24, 0])
_FIRST_PAGE = {_PLAIN: 0, _F8: 4, _F6: 0, _E0: 4, _FE: 0}  # after a reset


@inlined
def look_up(m: Machine, game: Game, address: int) -> int:
    """Returns the word of `game.code` that is at `address` now."""
    start = m.pages[address >> 10 & NUM_PAGES - 1]
    return to_int(game.code[np.uint64(start + (address & PAGE_BYTES - 1))])


@rare
def _move_window(m: Machine, game: Game, pc: int) -> None:
    start = m.pages[pc >> 10 & NUM_PAGES - 1]
    is_paged = game.banking == _E0 or start == _NO_CARTRIDGE
    m.window_size = PAGE_BYTES if is_paged else _BANK_BYTES
    m.window_start = pc & -m.window_size
    m.window_shift = start + (pc & PAGE_BYTES - 1) - pc


@inlined
def fetch(m: Machine, game: Game, pc: int) -> int:
    """As `look_up`, but the next instruction need not wait for the table of pages."""
    if (pc - m.window_start) & 0xFFFFFFFF >= m.window_size:
        _move_window(m, game, pc)
    return to_int(game.code[np.uint64(pc + m.window_shift)])


@inlined
def _map(m: Machine, page: int, rom_page: int) -> None:
    m.pages[_LOW + page] = m.pages[_HIGH + page] = rom_page * PAGE_BYTES


@compiled
def switch_banks(m: Machine, game: Game, address: int) -> None:
    """Does what touching `address` does."""
    switch = (address & _BANK_BYTES - 1) - _FIRST_SWITCH[game.banking]
    if 0 <= switch < _NUM_SWITCHES[game.banking]:
        m.window_size = 0
        if game.banking == _E0:  # each of the first three pages shows any of eight
            _map(m, switch >> 3, switch & 7)
        else:
            for page in range(_BANK_PAGES):
                _map(m, page, _BANK_PAGES * switch + page)


def insert(rom: bytes, banking: str, m: Machine, game: Game) -> None:
    """Decodes `rom` into `game`, and maps into `m` the banks that a reset leaves."""
    game.banking = kind = BANKINGS[banking]
    if len(rom) not in _SIZES[kind]:
        raise ValueError(f"A {banking} cartridge has {_SIZES[kind]} bytes, not {len(rom)}.")
    rom = rom * max(1, _BANK_BYTES // len(rom))
    game.code[: len(rom)] = _decode(rom, kind)
    game.code[_NO_CARTRIDGE:] = BY_BYTE
    m.pages[:] = _NO_CARTRIDGE
    for page in range(_BANK_PAGES):
        _map(m, page, _FIRST_PAGE[kind] + page)
    if kind == _FE:  # its second bank is for addresses below 0xE000
        m.pages[_LOW : _LOW + _BANK_PAGES] += _BANK_BYTES


def _decode(rom: bytes, kind: int) -> np.ndarray:
    data, offsets = np.frombuffer(rom, np.uint8).astype(np.int32), np.arange(len(rom))
    code = data | np.roll(data, -1) << 8 | np.roll(data, -2) << 16
    switch = offsets % _BANK_BYTES - _FIRST_SWITCH[kind]
    switches = (switch >= 0) & (switch < _NUM_SWITCHES[kind])
    unit = PAGE_BYTES if kind == _E0 else _BANK_BYTES
    is_edge = switches | (offsets % unit == unit - 1)  # what follows may not be next in the ROM
    code[switches] |= SWITCHES_BANKS
    code[is_edge | np.roll(is_edge, -1) | np.roll(switches, -2)] |= BY_BYTE
    for index, loop in enumerate(timer.WAITS, 1):
        for found in re.finditer(loop.pattern, rom):
            if not (code[found.start() : found.end()] & BY_BYTE).any():
                code[found.start()] |= WAIT * index
    return code
