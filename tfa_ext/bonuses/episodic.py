"""The set of features that an episode has seen, at one bit each."""

import numpy as np


def blank(size: int) -> np.ndarray:
    """One episode's memory of `size` features. Its `tally` is the bonus's own to count with."""
    return np.zeros((), [("tally", np.int64), ("seen", np.uint8, (-(-size // 8),))])


def note(memory: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Marks `[n, k]` features as seen. Returns the row and the number of each that was new."""
    seen = memory["seen"]
    rows, columns = np.nonzero(
        np.take_along_axis(seen, features >> 3, 1) >> (features & 7) & 1 == 0
    )
    size = 8 * seen.shape[1]  # a row can show one feature twice
    rows, new = np.divmod(np.unique(rows * size + features[rows, columns]), size)
    np.bitwise_or.at(seen, (rows, new >> 3), (1 << (new & 7)).astype(np.uint8))
    return rows, new
