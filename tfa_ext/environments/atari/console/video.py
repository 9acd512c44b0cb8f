"""The registers of the video chip, the TIA, with the timing that ALE gives them."""

import numpy as np

from tfa_ext.environments.atari.console import beam, compiling, objects, paddles, records
from tfa_ext.environments.atari.console.compiling import compiled, inlined, to_int
from tfa_ext.environments.atari.console.records import (
    BALL,
    MISSILE,
    NUM_MOVING,
    PLAYER,
    WIDTH,
    Game,
    Machine,
    Television,
)

VSYNC, VBLANK, WSYNC, RSYNC, NUSIZ0, NUSIZ1, COLUP0, COLUP1, COLUPF, COLUBK = range(0x0A)
CTRLPF, REFP0, REFP1, PF0, PF1, PF2, RESP0, RESP1, RESM0, RESM1, RESBL = range(0x0A, 0x15)
GRP0, GRP1, ENAM0, ENAM1, ENABL, HMP0, HMP1, HMM0, HMM1, HMBL = range(0x1B, 0x25)
VDELP0, VDELP1, VDELBL, RESMP0, RESMP1, HMOVE, HMCLR, CXCLR = range(0x25, 0x2D)

CYCLE_CLOCKS = 3
LINE_CYCLES = beam.LINE_CLOCKS // CYCLE_CLOCKS
_BLANK_CLOCKS = beam.LINE_CLOCKS - WIDTH
_LONGEST_FRAME = 291 * LINE_CYCLES  # after which any write ends it
_NUM_COLLISION_REGISTERS = 8
_ON, _REFLECTED, _GROUNDS_PADDLES, _USED_BITS = 2, 8, 0x80, 0x37  # the last of NUSIZ and CTRLPF
_LAST_MIRROR_CYCLE = 48  # after it, the right half of the playfield has begun
_LAST_BAR_CYCLE = 20
_START_CLOCKS, _RESTART_CLOCKS = 4, 11  # for which a copy is about to start, and runs on

_AFTER_MOVING = (
    (MISSILE, 20, 23, 8),
    (MISSILE + 1, 3, 6, 3),
    (BALL, 3, 6, 3),
    (BALL, 6, 9, 5),
    (BALL, 7, 10, 6),
    (BALL, 18, 20, 10),
    (BALL, 18, 23, 10),
)
"""Where ALE was seen to put an object that is reset while it moves: the object, the cycles since
HMOVE, the cycle of the line, and the pixel. At all other times HMOVE has no bearing."""


@inlined
def _delay(register: int, cycle: int) -> int:
    """Colour clocks until a write at this cycle of a line shows."""
    if PF0 <= register <= PF2:
        return 2 + (cycle + 2 & 3)  # the next cell
    if NUSIZ0 <= register <= NUSIZ1 or RESM0 <= register <= RESM1:
        return 8
    return to_int(register == VBLANK or REFP0 <= register <= REFP1 or GRP0 <= register <= GRP1)


def _motion(cycle: int, nibble: int) -> int:
    """Pixels that HMOVE at this cycle of a line moves an object to the right.

    The object gets up to 15 pulses, one every four clocks. Each that comes while the beam is off
    moves it left, and the bar, which keeps the beam off for 8 pixels more, moves it right.
    """
    pulses = nibble ^ 8
    if cycle == LINE_CYCLES - 1:
        return 8 - pulses
    if cycle <= _LAST_BAR_CYCLE:
        return 8 - min(pulses, (70 - CYCLE_CLOCKS * cycle) // 4)
    lost = max(0, (222 - CYCLE_CLOCKS * cycle) // 4)
    return -max(0, pulses - lost)


_MOTIONS = np.array([[_motion(c, n) for n in range(16)] for c in range(LINE_CYCLES)], np.int8)


@inlined
def _in_line(cycle: int) -> int:
    return to_int(np.uint32(cycle) % np.uint32(LINE_CYCLES))


@inlined
def _end_frame(m: Machine) -> None:
    m.budget = m.is_mid_frame = 0


@inlined
def _position(cycle: int, lag: int) -> int:
    """Where an object lands that starts `lag` pixels after it is reset."""
    pixel = CYCLE_CLOCKS * _in_line(cycle) - _BLANK_CLOCKS
    return lag - 2 if pixel < 0 else objects.wrap(pixel + lag)


@compiled
def _reset_player(m: Machine, tv: Television, player: int, cycle: int, x: int) -> None:
    """Its first copy shows only from the next line, unless a copy was just about to start."""
    position, mode, skips_first = _position(cycle, 5), m.sizes[player] & 7, 1
    for copy in range(objects.NUM_COPIES[mode]):
        gap = (position - m.positions[player] - objects.COPY_OFFSETS[mode, copy]) % WIDTH
        if gap < _START_CLOCKS:
            skips_first = 0
        elif gap < _START_CLOCKS + (8 << objects.SCALES[mode]):
            x = beam.advance(m, tv, CYCLE_CLOCKS * cycle + _RESTART_CLOCKS)
    m.positions[player], m.skips_first[player], m.has_pending = position, skips_first, 1
    objects.place(m, PLAYER + player, x)


@compiled
def _reset_other(m: Machine, thing: int, cycle: int, x: int) -> None:
    m.positions[thing] = _position(cycle, 4)
    for special in _AFTER_MOVING:
        if (
            thing == special[0]
            and cycle - m.moved_at == special[1]
            and _in_line(cycle) == special[2]
        ):
            m.positions[thing] = special[3]
    objects.place(m, thing, x)


@compiled
def _move(m: Machine, tv: Television, cycle: int, x: int) -> None:
    m.moved_at, cycle = cycle, _in_line(cycle)
    if cycle <= _LAST_BAR_CYCLE or cycle == LINE_CYCLES - 1:
        if x:
            beam.draw_to(m, tv, x)  # the bar is the next line's
        m.has_bar = m.shows_bars
    for thing in range(NUM_MOVING):
        step = to_int(_MOTIONS[cycle, m.motions[thing] & 15])
        if step:
            m.positions[thing] = objects.wrap(m.positions[thing] + step)
            objects.place(m, thing, x)
    for player in range(2):
        objects.show_first_copy(m, player, x)


@inlined
def _set_size(m: Machine, player: int, size: int, x: int) -> None:
    objects.show_first_copy(m, player, x)
    changed, m.sizes[player] = m.sizes[player] ^ size, size
    if changed & 7:
        objects.place(m, PLAYER + player, x)
        objects.place(m, MISSILE + player, x)
        objects.shape_player(m, player, x)
    objects.shape_missile(m, player, x)


@inlined
def _set_control(m: Machine, tv: Television, control: int, cycle: int, x: int) -> None:
    if tv.is_shown and control != m.control:
        beam.draw_to(m, tv, x)
    m.control = control
    objects.shape_ball(m, x)
    if m.is_mirrored != control & objects.MIRRORED:
        m.has_pending = 1
        if _in_line(cycle) <= _LAST_MIRROR_CYCLE:
            m.is_mirrored = control & objects.MIRRORED
            objects.shape_playfield(m, x)


@compiled
def _lock_missile(m: Machine, player: int, is_locked: int, x: int) -> None:
    if m.is_locked[player] and not is_locked:
        middle = 4 << objects.SCALES[m.sizes[player] & 7]
        m.positions[MISSILE + player] = objects.wrap(m.positions[PLAYER + player] + middle)
        objects.place(m, MISSILE + player, x)
    m.is_locked[player] = is_locked
    objects.shape_missile(m, player, x)


@inlined
def _set_cells(m: Machine, first: int, count: int, cells: int, x: int) -> None:
    playfield = m.playfield & ~((1 << count) - 1 << first) | cells << first
    if playfield != m.playfield:
        m.playfield = playfield
        objects.shape_playfield(m, x)


@inlined
def _set_graphics(m: Machine, player: int, value: int, x: int) -> None:
    """Each player's register also passes on the delayed graphics of the other."""
    other = 1 - player
    m.graphics[player], m.old_graphics[other] = value, m.graphics[other]
    if not m.is_delayed[player]:
        objects.shape_player(m, player, x)
    if m.is_delayed[other]:
        objects.shape_player(m, other, x)
    if player == 1:
        m.old_graphics[BALL] = m.graphics[BALL]
        if m.is_delayed[BALL]:
            objects.shape_ball(m, x)


@inlined
def _set_colour(m: Machine, tv: Television, index: int, colour: int, x: int) -> None:
    if tv.is_shown and x > m.drawn and colour != m.colours[index]:
        beam.draw_to(m, tv, x)
    m.colours[index] = colour


@inlined
def _set_blank(m: Machine, tv: Television, value: int, cycle: int, x: int) -> None:
    if m.is_blank != value & _ON:
        beam.draw_to(m, tv, x)
        m.is_blank, m.stirred = value & _ON, objects.JUST_STIRRED
    paddles.ground(m, value & _GROUNDS_PADDLES, cycle)


@inlined
def _sync(m: Machine, value: int, cycle: int) -> None:
    if value & _ON:
        m.sync_end = cycle + LINE_CYCLES
    elif cycle >= m.sync_end:
        m.sync_end = records.NEVER
        _end_frame(m)


@inlined
def _set_register(register: int, m: Machine, tv: Television, value: int, cycle: int) -> None:
    x = beam.advance(m, tv, CYCLE_CLOCKS * cycle + _delay(register, cycle))
    if beam.depends_on_shapes(m):
        beam.draw_to(m, tv, x)
    if GRP0 <= register <= GRP1:
        _set_graphics(m, register - GRP0, value, x)
    elif register == PF0:
        _set_cells(m, 0, 4, value >> 4, x)
    elif register == PF1:
        _set_cells(m, 4, 8, to_int(objects.REVERSED[value & 255]), x)
    elif register == PF2:
        _set_cells(m, 12, 8, value, x)
    elif COLUP0 <= register <= COLUBK:
        _set_colour(m, tv, register - COLUP0, value & 0xFE, x)
    elif ENAM0 <= register <= ENAM1:
        m.graphics[MISSILE + register - ENAM0] = value & _ON
        objects.shape_missile(m, register - ENAM0, x)
    elif register == ENABL:
        m.graphics[BALL] = value & _ON
        objects.shape_ball(m, x)
    elif HMP0 <= register <= HMBL:
        m.motions[register - HMP0] = value >> 4
    elif register == HMOVE:
        _move(m, tv, cycle, x)
    elif register == HMCLR:
        for thing in range(NUM_MOVING):
            m.motions[thing] = 0
    elif NUSIZ0 <= register <= NUSIZ1:
        _set_size(m, register - NUSIZ0, value & _USED_BITS, x)
    elif register == CTRLPF:
        _set_control(m, tv, value & _USED_BITS, cycle, x)
    elif REFP0 <= register <= REFP1:
        m.is_reflected[register - REFP0] = value & _REFLECTED
        objects.shape_player(m, register - REFP0, x)
    elif RESP0 <= register <= RESP1:
        _reset_player(m, tv, register - RESP0, cycle, x)
    elif RESM0 <= register <= RESBL:
        _reset_other(m, register - RESP0, cycle, x)
    elif VDELP0 <= register <= VDELP1:
        m.is_delayed[register - VDELP0] = value & 1
        objects.shape_player(m, register - VDELP0, x)
    elif register == VDELBL:
        m.is_delayed[BALL] = value & 1
        objects.shape_ball(m, x)
    elif RESMP0 <= register <= RESMP1:
        _lock_missile(m, register - RESMP0, value & _ON, x)
    elif register == CXCLR:
        beam.draw_to(m, tv, x)
        m.collisions, m.stirred = 0, objects.JUST_STIRRED
    elif register == VBLANK:
        _set_blank(m, tv, value, cycle, x)
    elif register == VSYNC:
        _sync(m, value, cycle)


_dispatch = compiling.specialised(_set_register, np.arange(64), range(64))


@compiled
def _write_register(m: Machine, tv: Television, register: int, value: int, cycle: int) -> None:
    _dispatch(register & 63, (m, tv, value, cycle))


@inlined
def write(m: Machine, tv: Television, register: int, value: int, cycle: int) -> int:
    """Returns the cycle at which the processor goes on."""
    if cycle >= _LONGEST_FRAME:
        _end_frame(m)
    if register == WSYNC:
        m.beam = max(m.beam, CYCLE_CLOCKS * cycle)
        return cycle + LINE_CYCLES - 1 - _in_line(cycle + LINE_CYCLES - 1)
    _write_register(m, tv, register, value, cycle)
    return cycle


@inlined
def read(m: Machine, tv: Television, register: int, cycle: int) -> int:
    """Returns a register's two collisions, in its top bits."""
    x = beam.advance(m, tv, CYCLE_CLOCKS * cycle)
    if register >= _NUM_COLLISION_REGISTERS:
        return 0
    beam.draw_to(m, tv, x)
    return (m.collisions >> 2 * register & 3) << 6


@compiled
def start_frame(m: Machine, game: Game) -> None:
    """Counts time from the start of the current line."""
    past = m.cycle - _in_line(m.cycle)
    m.cycle -= past
    m.timer_start -= past
    m.charge_start = m.charge_start - past if game.has_paddles else 0
    m.moved_at -= past
    if m.sync_end != records.NEVER:
        m.sync_end -= past
    m.is_mid_frame = 1
    beam.start_picture(m, game)
