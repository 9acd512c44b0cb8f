"""The set of features that an episode has seen, at one bit each."""

from typing import Any

import numpy as np


def blank(size: int, *fields: Any) -> np.ndarray:
    """One episode's memory of `size` features. Its `tally` and `fields` are the bonus's own."""
    return np.zeros((), [("tally", np.int64), *fields, ("seen", np.uint8, (-(-size // 8),))])


def mark(memory: np.ndarray, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Marks `[n, k]` features as seen in n `rows` of the memory. Returns which were new."""
    # NumPy indexes one run of bytes faster than it does records. Each of those ends with its bits.
    seen, start = memory.view(np.uint8), memory.itemsize - memory["seen"].shape[1]
    places = (features >> 3).astype(np.intp) + (start + memory.itemsize * rows)[:, None]
    bits = np.left_shift(np.uint8(1), features.astype(np.uint8) & 7)
    is_new = seen.take(places) & bits == 0
    np.bitwise_or.at(seen, places[is_new], bits[is_new])
    return is_new


def note(memory: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Marks every row's features. Returns the row and the number of each new one, once."""
    rows, columns = mark(memory, np.arange(len(memory)), features).nonzero()
    size = 8 * memory["seen"].shape[1]
    return np.divmod(np.unique(rows * size + features[rows, columns]), size)
