"""Keeps the last few frames of each environment in the last axis of one array."""

import numpy as np


class FrameStack:
    """Stacks `[B, ..., C]` frames into `[B, ..., C * depth]`: oldest first, zeros after a reset."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._stack: np.ndarray | None = None

    def push(self, frames: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        """Returns a new array that ends with `frames`. Rows that are `is_first` start afresh."""
        channels = frames.shape[-1]
        stack = np.empty((*frames.shape[:-1], channels * self._depth), frames.dtype)
        if self._stack is None:
            stack.fill(0)
        else:
            # One flat copy ages every pixel by a frame. What spills over from the next pixel lands
            # in the newest frame's place, which is overwritten below.
            stack.reshape(-1)[:-channels] = self._stack.reshape(-1)[channels:]
            stack[is_first] = 0
        if frames.ndim > 3 and channels <= 4:
            for channel in range(channels):  # NumPy is slow over a short innermost axis.
                stack[..., channel - channels] = frames[..., channel]
        else:
            stack[..., -channels:] = frames
        self._stack = stack
        return stack
