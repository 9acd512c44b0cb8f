"""Tells a game's rooms apart by the grey levels of their blocks, for the count."""

import numpy as np
import tensorflow as tf

_MOST_UNLIKE = 0.12  # of the blocks. It tells rooms of thin walls apart, and passes over sprites


class Rooms(tf.Module):
    """Keeps the first frame of up to `count` rooms, each of `size` blocks."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__(name="scenes")
        self.counts = tf.Variable(tf.zeros([count], tf.float64), trainable=False, name="counts")
        self.backgrounds = tf.Variable(tf.zeros([count, size]), trainable=False, name="backgrounds")

    def place(self, frames: np.ndarray, learn: bool) -> tuple[np.ndarray, float]:
        """The nearest room to each of `[N, size]`, and how many are known.

        A frame that is unlike all begins a room, if it can.
        """
        before = known = np.count_nonzero(self.counts.numpy())
        backgrounds = np.rint(self.backgrounds.numpy()).astype(np.uint8)
        nearest, least = np.zeros(len(frames), int), np.full(len(frames), frames.shape[1] + 1)
        for room in range(len(backgrounds)):
            if room == known:
                is_new = least > _MOST_UNLIKE * frames.shape[1]
                if not (learn and is_new.any()):
                    break
                backgrounds[room], known = frames[is_new.argmax()], known + 1
            unlike = np.count_nonzero(frames != backgrounds[room], 1)
            nearest[unlike < least], least = room, np.minimum(unlike, least)
        if known > before:
            self.backgrounds.assign(backgrounds.astype(np.float32))
            self.counts.assign(1.0 * (np.arange(len(backgrounds)) < known))
        return nearest, float(known)

    def state_variables(self) -> dict[str, tf.Variable]:
        return {"counts": self.counts, "backgrounds": self.backgrounds}
