"""Tells a game's screens apart by the grey levels of their blocks, for the bonuses that count."""

import numpy as np
import tensorflow as tf

_MOST_UNLIKE = 0.12  # of the blocks. It tells rooms of thin walls apart, and passes over sprites


class Screens(tf.Module):
    """Keeps the first frame of up to `count` screens, each of `size` blocks."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__(name="scenes")
        self.counts = tf.Variable(tf.zeros([count], tf.float64), trainable=False, name="counts")
        self.backgrounds = tf.Variable(tf.zeros([count, size]), trainable=False, name="backgrounds")

    def place(self, frames: np.ndarray, learn: bool = True) -> np.ndarray:
        """The nearest screen to each of `[N, size]`. One unlike all begins a screen, if it can."""
        frames = frames.astype(np.int16)
        while True:
            known = np.count_nonzero(self.counts.numpy())
            backgrounds = np.rint(self.backgrounds.numpy()[: max(known, 1)]).astype(np.int16)
            unlike = np.count_nonzero(frames[:, None] != backgrounds, 2)
            is_new = (unlike.min(1) > _MOST_UNLIKE * frames.shape[1]) | (known == 0)
            if not (learn and is_new.any() and known < self.counts.shape[0]):
                return unlike.argmin(1)
            self.backgrounds[known].assign(frames[is_new.argmax()].astype(np.float32))
            self.counts[known].assign(1.0)

    def state_variables(self) -> dict[str, tf.Variable]:
        return {"counts": self.counts, "backgrounds": self.backgrounds}
