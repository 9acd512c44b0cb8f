"""Pools a console's last two pictures, and shrinks them by averaging over areas.

The arithmetic is in whole numbers, so every processor gives the same bytes.
"""

import numpy as np

from tfa_ext.environments.atari.console.compiling import compiled, inlined
from tfa_ext.environments.atari.console.records import (
    HEIGHT,
    PICTURE_BYTES,
    PITCH,
    WIDTH,
    Game,
    Machine,
    Television,
)

BLENDED_LENGTH = 2 * WIDTH  # the last columns' taps reach past the line, with weights of 0
_AREA = HEIGHT * WIDTH  # the sum of a pixel's weights


def _weights(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first source pixel of each target pixel, and its overlaps [target, taps]."""
    starts = np.arange(target)[:, None] * source
    firsts = starts // target
    edges = (firsts + np.arange(source + 1)) * target
    overlaps = np.diff(np.clip(edges, starts, starts + source))
    return firsts[:, 0], overlaps[:, : np.count_nonzero(overlaps, axis=1).max()]


def install(height: int, width: int, game: Game) -> None:
    """Puts into `game` the weights for observations of this size."""
    firsts, weights = _weights(HEIGHT, height)
    game.row_firsts[:height], game.row_taps[:height] = firsts, np.count_nonzero(weights, axis=1)
    game.row_weights[:height, : weights.shape[1]] = weights
    firsts, weights = _weights(WIDTH, width)
    game.column_firsts[:width], game.column_taps = firsts, weights.shape[1]
    game.column_weights[: weights.shape[1], firsts] = weights.T


@inlined
def _merge(
    tv: Television, game: Game, channel: int, starts: tuple[int, int], keep: int, line: np.ndarray
) -> None:
    """Sets `line` to the maximum of two lines of the pictures, and of itself if `keep` is 255."""
    first, second = tv.pictures[starts[0] :], tv.pictures[starts[1] :]
    if game.needs_lookup:
        levels = game.levels[channel]
        for x in range(WIDTH):
            line[x] = max(levels[first[x]], levels[second[x]], np.uint8(line[x] & keep))
    else:
        for x in range(WIDTH):
            line[x] = max(first[x], second[x], np.uint8(line[x] & keep))


@compiled
def pool(m: Machine, tv: Television, game: Game, pooled: np.ndarray, top: int, end: int) -> None:
    """Updates these lines of `pooled` [C, 210, 160] after a step.

    ALE never captures the frame on which an episode ends. The last observation is the one before
    it, pooled with the step's second-last frame if that was reached.
    """
    newest, older, keep = m.picture, tv.older, 0
    if m.must_start:
        if m.frames_left or game.frame_skip == 1:
            return
        newest, keep = older, 255
    elif m.is_first or game.frame_skip == 1:
        older = newest
    for channel in range(len(pooled)):
        for y in range(top, end):
            starts = newest * PICTURE_BYTES + y * PITCH, older * PICTURE_BYTES + y * PITCH
            _merge(tv, game, channel, starts, keep, pooled[channel, y])


@compiled
def shrink(
    game: Game, plane: np.ndarray, y: int, blended: np.ndarray, sums: np.ndarray, out: np.ndarray
) -> None:
    """Writes the row `y` of one channel of an observation. `blended` and `sums` are scratch.

    Columns are summed from every pixel, and not only from those that are wanted, since a loop
    without gaps becomes vector instructions.
    """
    for x in range(WIDTH):
        blended[x], sums[x] = 0, _AREA // 2
    for tap in range(game.row_taps[y]):
        weight, line = game.row_weights[y, tap], plane[game.row_firsts[y] + tap]
        for x in range(WIDTH):
            blended[x] += weight * line[x]
    for tap in range(game.column_taps):
        weights, shifted = game.column_weights[tap], blended[tap:]
        for x in range(WIDTH):
            sums[x] += np.uint32(weights[x]) * shifted[x]
    for x in range(WIDTH):
        sums[x] = np.uint32(sums[x]) // np.uint32(_AREA)
    for x in range(len(out)):
        out[x] = sums[np.uint64(game.column_firsts[x])]
