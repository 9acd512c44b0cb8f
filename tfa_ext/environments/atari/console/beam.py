"""Turns the objects' masks into collisions and pixels, late and a line at a time.

An object that changes in mid-line only splices its new mask into `m.line`. The line is finished
when the beam has left it, or earlier if a colour changes or collisions are read. Frames that nobody
sees are tested for collisions, but not coloured.
"""

from tfa_ext.environments.atari.console import compiling, objects, records
from tfa_ext.environments.atari.console.compiling import compiled, inlined, to_int
from tfa_ext.environments.atari.console.objects import BEFORE
from tfa_ext.environments.atari.console.records import (
    BALL,
    LINE_WORDS,
    MISSILE,
    PICTURE_BYTES,
    PITCH,
    PLAYER,
    PLAYFIELD,
    WIDTH,
    Game,
    Machine,
    Television,
)

LINE_CLOCKS = 228  # colour clocks, of which the last 160 are pixels
_BAR_WIDTH = 8
_SCORE_MODE, _PLAYFIELD_IN_FRONT = 2, 4  # bits of CTRLPF
_INK, _PAPER = 2, 3  # in `m.colours`, after those of the players
_BLACK = 0
_SPARE = 2  # the third picture


@inlined
def _bit(both: int, index: int) -> int:
    return to_int(both != 0) << index


@inlined
def _collide(m: Machine, word: int, span: int) -> None:
    """`m.collisions` has two bits for each of the eight registers, in their order."""
    p0, p1 = m.line[PLAYER, word] & span, m.line[PLAYER + 1, word] & span
    m0, m1 = m.line[MISSILE, word] & span, m.line[MISSILE + 1, word] & span
    ball, field = m.line[BALL, word] & span, m.line[PLAYFIELD, word]
    first, second = p0 | m0, p1 | m1
    if p0 & m0 | p1 & m1 | first & second | (first | second) & (ball | field) | ball & field:
        m.collisions |= (
            (_bit(m0 & p0, 0) | _bit(m0 & p1, 1) | _bit(m1 & p1, 2) | _bit(m1 & p0, 3))
            | (_bit(p0 & ball, 4) | _bit(p0 & field, 5) | _bit(p1 & ball, 6) | _bit(p1 & field, 7))
            | (_bit(m0 & ball, 8) | _bit(m0 & field, 9) | _bit(m1 & ball, 10))
            | (_bit(m1 & field, 11) | _bit(ball & field, 13))
            | (_bit(m0 & m1, 14) | _bit(p0 & p1, 15))
        )


@inlined
def depends_on_shapes(m: Machine) -> bool:
    """Whether the playfield is both in front and in score mode.

    ALE then shows it in score mode only while every other object is off.
    """
    return m.control & (_PLAYFIELD_IN_FRONT | _SCORE_MODE) == _PLAYFIELD_IN_FRONT | _SCORE_MODE


@inlined
def _is_playfield_in_front(m: Machine) -> bool:
    if depends_on_shapes(m):
        return m.shapes[0] | m.shapes[1] | m.shapes[2] | m.shapes[3] | m.shapes[4] != 0
    return m.control & _PLAYFIELD_IN_FRONT != 0


@inlined
def _paint(m: Machine, tv: Television, word: int, span: int, is_in_front: bool) -> None:
    first = m.line[PLAYER, word] | m.line[MISSILE, word]
    second = m.line[PLAYER + 1, word] | m.line[MISSILE + 1, word]
    field = m.line[PLAYFIELD, word]
    ink = field | m.line[BALL, word]
    if is_in_front:
        first, second = first & ~ink, second & ~ink
    elif m.control & _SCORE_MODE:  # each half of the playfield counts as a player
        first, second = first | field & BEFORE[WIDTH // 2, word], second | field
    start = m.line_start + compiling.WORD_BITS * word
    paper_level, ink_level = tv.palette[m.colours[_PAPER] & 255], tv.palette[m.colours[_INK] & 255]
    first_level, second_level = tv.palette[m.colours[0] & 255], tv.palette[m.colours[1] & 255]
    compiling.fill(tv.pictures, start, span, paper_level)
    compiling.fill(tv.pictures, start, span & ink, ink_level)
    compiling.fill(tv.pictures, start, span & second, second_level)
    compiling.fill(tv.pictures, start, span & first, first_level)


@inlined
def _draw(m: Machine, tv: Television, start: int, end: int) -> None:
    if not m.is_blank:
        for word in range(LINE_WORDS):
            _collide(m, word, BEFORE[end, word] & ~BEFORE[start, word])
    if tv.is_shown:
        is_in_front = _is_playfield_in_front(m)
        for word in range(LINE_WORDS):
            span = BEFORE[end, word] & ~BEFORE[start, word]
            if m.is_blank:
                compiling.fill(tv.pictures, m.line_start + compiling.WORD_BITS * word, span, _BLACK)
            else:
                _paint(m, tv, word, span, is_in_front)
        if m.has_bar and start < _BAR_WIDTH:
            compiling.fill(tv.pictures, m.line_start, BEFORE[_BAR_WIDTH, 0], _BLACK)


@compiled
def draw_to(m: Machine, tv: Television, x: int) -> None:
    """Finishes the pixels of the current line that are before `x`."""
    if x > m.drawn:
        _draw(m, tv, m.drawn & 255, x & 255)
        if m.drawn < _BAR_WIDTH <= x:
            m.has_bar = 0
        m.drawn = x


@inlined
def _clear_splices(m: Machine) -> None:
    for thing in range(records.NUM_OBJECTS):
        for word in range(LINE_WORDS):
            m.line[thing, word] = m.masks[thing, word]


@compiled
def _finish_lines(m: Machine, tv: Television) -> None:
    while m.beam > m.line_end:
        if m.drawn:
            draw_to(m, tv, WIDTH)
            m.drawn = 0
        else:
            if m.stirred or tv.is_shown:
                _draw(m, tv, 0, WIDTH)
            m.has_bar = 0
        if m.stirred == objects.JUST_STIRRED:
            _clear_splices(m)
        m.stirred >>= 1
        m.line_start += PITCH
        m.line_end += LINE_CLOCKS
        if m.line_start == (m.picture + 1) * PICTURE_BYTES:
            m.line_end = records.NEVER
        elif m.has_pending:
            objects.apply_pending(m)


@inlined
def advance(m: Machine, tv: Television, clock: int) -> int:
    """Moves the beam on to `clock`, and returns the pixel from which a change now shows."""
    m.beam = max(m.beam, clock)
    if m.beam > m.line_end:
        _finish_lines(m, tv)
    return max(m.beam - m.line_end + WIDTH, 0)


@inlined
def start_picture(m: Machine, game: Game) -> None:
    """Turns to the other picture. Above and below it nothing is drawn, and nothing collides."""
    m.picture ^= 1
    m.beam, m.drawn, m.stirred = 0, 0, objects.JUST_STIRRED
    m.line_start, m.line_end = m.picture * PICTURE_BYTES, (game.first_line + 1) * LINE_CLOCKS
    _clear_splices(m)


@inlined
def keep_older(m: Machine, tv: Television) -> None:
    """Before a frame, sees to it that the last one can still be pooled with it."""
    tv.older = m.picture
    if m.is_mid_frame:
        tv.older = _SPARE
        newest = tv.pictures[m.picture * PICTURE_BYTES :]
        compiling.copy(newest, tv.pictures[_SPARE * PICTURE_BYTES :], PICTURE_BYTES)


@compiled
def end_picture(m: Machine, tv: Television, is_whole: bool) -> None:
    """Draws up to the beam, and notes what hidden frames have left undrawn."""
    draw_to(m, tv, advance(m, tv, m.beam))
    reach = m.line_start - m.picture * PICTURE_BYTES + m.drawn
    if not (tv.is_shown and is_whole):
        tv.owed[m.picture] = max(tv.owed[m.picture], reach)
    elif reach >= tv.owed[m.picture]:
        tv.owed[m.picture] = 0
