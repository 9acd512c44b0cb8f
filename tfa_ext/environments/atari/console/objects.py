"""The video chip's six objects, each as a mask of the pixels that it covers in a line.

Bit `i` of word `w` is pixel `64 * w + i`. A moving object's mask is the product of its shape and a
comb that has a bit where each copy starts. Every function takes the pixel `x` of the current line
from which its change shows.
"""

import numpy as np

from tfa_ext.environments.atari.console.compiling import WORD_BITS, compiled, inlined, to_int
from tfa_ext.environments.atari.console.records import (
    BALL,
    COMB_PARTS,
    LINE_WORDS,
    MISSILE,
    PLAYER,
    PLAYFIELD,
    WIDTH,
    Machine,
)

JUST_STIRRED = 2  # a change bears on the current line, and on the next
MIRRORED = 1  # a bit of CTRLPF


def _stretch(bits: int, scale: int) -> int:
    return sum((2**scale - 1) << scale * index for index in range(8) if bits >> index & 1)


BEFORE = np.array(
    [
        [(2**x - 1 >> WORD_BITS * word) % 2**WORD_BITS for word in range(LINE_WORDS)]
        for x in range(WIDTH + 1)
    ],
    np.uint64,
).view(np.int64)
"""The mask of the pixels before each."""
REVERSED = np.array([int(f"{bits:08b}"[::-1], 2) for bits in range(256)], np.uint8)
_STRETCHED = np.array([[_stretch(bits, 2**n) for bits in range(256)] for n in range(3)], np.uint32)

# By the low three bits of NUSIZ: where copies start, how many there are, and log2 of their scale.
COPY_OFFSETS = np.array(
    [(0, 0, 0), (0, 16, 0), (0, 32, 0), (0, 16, 32), (0, 64, 0), (0, 0, 0), (0, 32, 64), (0, 0, 0)]
)
NUM_COPIES = np.array([1, 2, 2, 3, 2, 1, 3, 1])
SCALES = np.array([0, 0, 0, 0, 0, 1, 0, 2])


@inlined
def wrap(x: int) -> int:
    """Brings back into the line a pixel that is less than a line outside it."""
    return x + WIDTH if x < 0 else x - WIDTH if x >= WIDTH else x


@inlined
def _splice(m: Machine, thing: int, word: int, mask: int, x: int) -> None:
    m.masks[thing, word] = mask
    m.line[thing, word] = mask ^ (mask ^ m.line[thing, word]) & BEFORE[x & 255, word]


@inlined
def _set_mask(m: Machine, thing: int, left: int, middle: int, right: int, x: int) -> None:
    _splice(m, thing, 0, left, x)
    _splice(m, thing, 1, middle, x)
    _splice(m, thing, 2, right, x)
    m.stirred = JUST_STIRRED


@compiled
def _redraw(m: Machine, thing: int, x: int) -> None:
    thing &= 7
    shape, comb = m.shapes[thing], m.combs[thing]
    a, b, c, d, e = (
        shape * comb[0],
        shape * comb[1],
        shape * comb[2],
        shape * comb[3],
        shape * comb[4],
    )
    _set_mask(m, thing, e >> 32 | a | b << 32, b >> 32 | c | d << 32, d >> 32 | e, x)


@compiled
def place(m: Machine, thing: int, x: int) -> None:
    """Follows a change of an object's position, or of its number of copies."""
    thing &= 7
    mode = 0 if thing == BALL else m.sizes[thing & 1] & 7
    start, first = m.positions[thing], 0
    if thing < MISSILE:
        start += to_int(SCALES[mode] > 0)  # a wide player starts a pixel late
        first = m.skips_first[thing]
    for part in range(COMB_PARTS):
        m.combs[thing, part] = 0
    for copy in range(first, NUM_COPIES[mode]):
        pixel = wrap(start + COPY_OFFSETS[mode, copy & 3]) & 255
        m.combs[thing, pixel >> 5] |= 1 << (pixel & 31)
    if m.shapes[thing]:
        _redraw(m, thing, x)


@inlined
def _set_shape(m: Machine, thing: int, shape: int, x: int) -> None:
    if shape != m.shapes[thing]:
        m.shapes[thing] = shape
        _redraw(m, thing, x)


@inlined
def _graphics(m: Machine, thing: int) -> int:
    return m.old_graphics[thing] if m.is_delayed[thing] else m.graphics[thing]


@inlined
def _bar(size: int) -> int:
    """The shape of a missile or the ball, from NUSIZ or CTRLPF."""
    return (1 << (1 << (size >> 4 & 3))) - 1


@inlined
def shape_player(m: Machine, player: int, x: int) -> None:
    bits = _graphics(m, PLAYER + player) & 255
    bits = bits if m.is_reflected[player] else to_int(REVERSED[bits])
    _set_shape(m, PLAYER + player, to_int(_STRETCHED[SCALES[m.sizes[player] & 7] & 3, bits]), x)


@inlined
def shape_missile(m: Machine, player: int, x: int) -> None:
    is_on = m.graphics[MISSILE + player] != 0 and m.is_locked[player] == 0
    _set_shape(m, MISSILE + player, _bar(m.sizes[player]) if is_on else 0, x)


@inlined
def shape_ball(m: Machine, x: int) -> None:
    _set_shape(m, BALL, _bar(m.control) if _graphics(m, BALL) else 0, x)


@inlined
def _reversed_byte(bits: int) -> int:
    return to_int(REVERSED[bits & 255])


@inlined
def _eight_cells(cells: int) -> int:
    return to_int(_STRETCHED[2, cells & 255])


@compiled
def shape_playfield(m: Machine, x: int) -> None:
    """`m.playfield` is the left half's 20 cells of 4 pixels. The right half repeats or mirrors."""
    left = right = m.playfield
    if m.is_mirrored:
        right = _reversed_byte(left) << 12 | _reversed_byte(left >> 8) << 4
        right |= _reversed_byte(left >> 16) >> 4
    cells = left | right << 20
    first = _eight_cells(cells) | _eight_cells(cells >> 8) << 32
    second = _eight_cells(cells >> 16) | _eight_cells(cells >> 24) << 32
    _set_mask(m, PLAYFIELD, first, second, _eight_cells(cells >> 32), x)


@inlined
def show_first_copy(m: Machine, player: int, x: int) -> None:
    if m.skips_first[player]:
        m.skips_first[player] = 0
        place(m, PLAYER + player, x)


@compiled
def apply_pending(m: Machine) -> None:
    """Makes the changes that wait for the end of a line."""
    m.has_pending = 0
    for player in range(2):
        show_first_copy(m, player, 0)
    if m.is_mirrored != m.control & MIRRORED:
        m.is_mirrored = m.control & MIRRORED
        shape_playfield(m, 0)
