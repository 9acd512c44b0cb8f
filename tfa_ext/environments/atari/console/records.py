"""The three records that compiled code works on.

`m`, a `MACHINE`, is all that decides one console's future, so a saved state is a copy of its words.
`tv`, a `TELEVISION`, holds what that console has drawn. `game`, a `GAME`, is shared by a batch, and
never changes.
"""

from typing import Any, TypeAlias

import numpy as np

Machine: TypeAlias = Any  # Numba's records, or NumPy's in the simulator
Television: TypeAlias = Any
Game: TypeAlias = Any

WIDTH, HEIGHT = 160, 210  # of the picture, in pixels
LINE_WORDS = 3  # a line of one object is a mask of 160 bits
PITCH = 64 * LINE_WORDS  # bytes from one line of a picture to the next
PICTURE_BYTES = HEIGHT * PITCH
COMB_PARTS = 5  # of 32 pixels each
RAM_BYTES = 128
LARGEST_ROM = 16384
PAGE_BYTES = 1024
NUM_PAGES = 16  # the processor has 13 address lines, and FE cartridges act as if on a 14th
LONGEST_SCRIPT = 512  # frames
LONGEST_FORMULAS = 128  # operations
NUM_TIMERS = 2**14
NEVER = 1 << 40  # as a time

PLAYER, MISSILE, BALL, PLAYFIELD = 0, 2, 4, 5  # objects; there are two each of the first two
NUM_MOVING, NUM_OBJECTS = 5, 6
NOOP, UP, DOWN, LEFT, RIGHT, FIRE, RESET, SELECT = 0, 1, 2, 4, 8, 16, 32, 64  # bits of `m.controls`


def _words(**shapes: int | tuple[int, ...]) -> list[tuple]:
    return [(name, np.int64, () if shape == 1 else shape) for name, shape in shapes.items()]


def _record(fields: Any) -> np.dtype:
    """Unless a record is said to be aligned, a GPU reads its words byte by byte."""
    return np.dtype((np.record, np.dtype(fields, align=True)))


_PROCESSOR = _words(
    a=1,
    x=1,
    y=1,
    result=1,  # the last one: zero if its low byte is, and negative if bit 7 or 8 is set
    carry=1,
    overflow=1,
    modes=1,  # the decimal and interrupt bits of the status
    stack=1,
    pc=1,
    cycle=1,  # since the start of the frame's first line
    budget=1,  # instructions that are left for this frame
    fault=1,
    pages=NUM_PAGES,  # where each page of the address space starts in `game.code`
    window_start=1,  # addresses around the program counter that are in one piece of `game.code`
    window_size=1,
    window_shift=1,  # from those addresses to their words
)
_VIDEO = _words(
    beam=1,  # the colour clock that the picture has reached
    line_end=1,  # the colour clock at which the current line ends
    line_start=1,  # where the current line starts in `tv.pictures`
    drawn=1,  # pixels of the current line that are finished
    stirred=1,  # lines that may yet show a new collision
    masks=(NUM_OBJECTS, LINE_WORDS),  # each object's pixels in a line in which nothing changes
    line=(NUM_OBJECTS, LINE_WORDS),  # and in the current line
    shapes=NUM_MOVING,  # the pixels of one copy
    combs=(NUM_MOVING, COMB_PARTS),  # a bit at the first pixel of each copy
    positions=NUM_MOVING,
    motions=NUM_MOVING,
    graphics=NUM_MOVING,  # GRPx, ENAMx and ENABL
    old_graphics=NUM_MOVING,
    is_delayed=NUM_MOVING,
    sizes=2,
    is_reflected=2,
    is_locked=2,  # whether a missile is hidden in its player
    skips_first=2,  # whether a player was placed on this line, so that its first copy is not shown
    colours=4,
    playfield=1,
    control=1,
    is_mirrored=1,
    has_pending=1,  # whether a register takes effect at the end of the line
    is_blank=1,
    shows_bars=1,  # ALE leaves them out of a few games
    has_bar=1,  # whether HMOVE blanks the first pixels of the next line to be drawn
    moved_at=1,  # the cycle of the last HMOVE
    collisions=1,
    sync_end=1,  # the cycle from which the end of VSYNC ends the frame
    is_mid_frame=1,
    picture=1,  # which of the two is being drawn
)
_PORTS = _words(
    timer=1,
    timer_shift=1,
    timer_start=1,
    timer_lag=1,  # cycles from its expiry to its first reading after that, or 0
    direction=1,  # of the joysticks' lines; it can be read back, and does nothing else
    controls=1,
    resistance=1,  # of the player's paddle
    is_grounded=1,
    charge_start=1,
)
_EPISODE = _words(
    held=1,  # the controls of the last frame, which a sticky action repeats
    score=1,
    lives=1,
    memo=1,
    reward=1,
    frames=1,
    frames_left=1,  # of this step
    script_at=1,
    is_first=1,
    is_terminated=1,
    is_truncated=1,
    must_start=1,
    num_starts=1,
    stamp=1,  # names the game, so that no other game's state is loaded
    random=1,
)
_HARDWARE = [*_PROCESSOR, *_VIDEO, *_PORTS]
_fields = np.dtype([*_HARDWARE, ("ram", np.uint8, RAM_BYTES), *_EPISODE])

HARDWARE_WORDS = np.dtype(_HARDWARE).itemsize // 8  # what a reset clears
RAM_WORDS = RAM_BYTES // 8
STATE_WORDS = _fields.itemsize // 8
MACHINE = _record({**dict(_fields.fields or {}), "words": (np.dtype((np.int64, STATE_WORDS)), 0)})
"""`words` lies over all other fields."""

_television = [
    # Two are drawn in turn, so a short frame leaves old lines. The third is a copy of a frame that
    # ran out of its budget, since the next frame goes on in the same picture.
    ("pictures", np.uint8, 3 * PICTURE_BYTES),
    ("palette", np.uint8, 256),  # what is drawn for each colour
    *_words(
        is_shown=1,  # whether this frame is drawn
        older=1,  # which picture holds the frame before
        owed=2,  # how far into each picture hidden frames would have drawn
        undo=STATE_WORDS,
        values=LONGEST_FORMULAS,
    ),
]
_padding = ("padding", np.uint8, 64 - np.dtype(_television).itemsize % 64)  # to a cache line
TELEVISION = _record([*_television, _padding])

GAME = _record(
    [
        ("code", np.int32, LARGEST_ROM + PAGE_BYTES),
        *_words(
            banking=1,
            first_line=1,
            port=1,  # which joystick or paddle is the player's
            has_paddles=1,
            actions=18,
            frame_skip=1,
            stickiness=1,  # a probability, times 2**32
            noop_max=1,
            presses_fire=1,
            max_frames=1,
            shows_all=1,
            first_lives=1,
            first_memo=1,
            formulas=(LONGEST_FORMULAS, 4),
            num_formulas=1,
            outputs=5,
            start=STATE_WORDS,  # an episode starts from these words, and then plays the script
            start_words=1,
            script_length=1,
            needs_lookup=1,  # whether pictures hold colours, and not yet grey levels
            row_firsts=HEIGHT,
            row_taps=HEIGHT,
            column_firsts=WIDTH,
            column_taps=1,
        ),
        ("row_weights", np.uint16, (HEIGHT, HEIGHT)),
        ("column_weights", np.uint16, (WIDTH, WIDTH)),
        ("start_pictures", np.uint8, 2 * PICTURE_BYTES),
        ("script", np.uint8, LONGEST_SCRIPT),
        ("timers", np.uint8, NUM_TIMERS),
        ("levels", np.uint8, (3, 256)),
    ]
)


def zeros(count: int, dtype: np.dtype) -> np.ndarray:
    """Returns records that start on a cache line."""
    raw = np.zeros(count * dtype.itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + count * dtype.itemsize].view(dtype)
