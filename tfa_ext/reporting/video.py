"""Streams an episode to a video file, with any bonus drawn beside the game."""

import array
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tfa_ext.errors import TrainingError
from tfa_ext.reporting.extras import import_extra

_HEIGHT, _PANEL_WIDTH, _MARGIN = 416, 400, 32
_WHITE, _INK, _LINE = 255, (40, 40, 40), (0, 114, 178)
# Or the encoder would gather dozens of frames to look ahead, and grow as a leak does meanwhile.
_FRAME_BY_FRAME = ("-tune", "zerolatency", "-preset", "veryfast")


class Video:
    """Holds one frame at a time, however long the episode is."""

    def __init__(self, path: Path, frames_per_sec: float, bonus_title: str) -> None:
        self._ffmpeg = import_extra("imageio_ffmpeg", "imageio-ffmpeg")
        self._path, self._rate, self._title = path, frames_per_sec, bonus_title
        self._pipe: Any = None
        self._num_frames = 0
        self._bonuses = array.array("d")

    def add(self, screen: np.ndarray, bonus: float | None) -> None:
        width = 16 * max(1, round(screen.shape[1] * _HEIGHT / screen.shape[0] / 16))
        blend = cv2.INTER_AREA if screen.shape[0] > _HEIGHT else cv2.INTER_NEAREST
        frame = cv2.resize(screen, (width, _HEIGHT), interpolation=blend)
        if bonus is not None:
            self._bonuses.append(bonus)
            frame = np.hstack([frame, _plot(np.array(self._bonuses), self._title)])
        try:
            if self._pipe is None:
                size = frame.shape[1::-1]
                self._pipe = self._ffmpeg.write_frames(
                    str(self._path),
                    size,
                    fps=self._rate,
                    quality=7,
                    output_params=[*_FRAME_BY_FRAME],
                )
                self._pipe.send(None)
            self._pipe.send(np.ascontiguousarray(frame))
        except OSError as error:
            self._pipe = None
            raise TrainingError(f"Cannot write the video {self._path}: {error}") from error
        self._num_frames += 1

    def close(self) -> None:
        """Ends the file and reads it back, since the writer does not say whether it failed."""
        pipe, self._pipe = self._pipe, None
        if pipe is None:
            return
        pipe.close()
        problem = f"The video {self._path} was not written whole. Check the room on its disk."
        try:
            stored, _ = self._ffmpeg.count_frames_and_secs(self._path)
        except RuntimeError as error:
            raise TrainingError(problem) from error
        if stored != self._num_frames:
            raise TrainingError(problem)


def _plot(bonuses: np.ndarray, title: str) -> np.ndarray:
    """The whole episode so far, on an axis that holds zero and every bonus."""
    panel = np.full((_HEIGHT, _PANEL_WIDTH, 3), _WHITE, np.uint8)
    left, right, top, bottom = _MARGIN, _PANEL_WIDTH - _MARGIN, 3 * _MARGIN, _HEIGHT - _MARGIN
    x = left + (right - left) * np.arange(len(bonuses)) / max(len(bonuses) - 1, 100)
    lowest = min(bonuses.min(), 0.0)
    y = bottom - (bottom - top) * (bonuses - lowest) / max(bonuses.max() - lowest, 1e-30)
    points = np.stack([x, y], 1).round().astype(np.int32)
    cv2.polylines(panel, [np.array([(left, top), (left, bottom), (right, bottom)])], False, _INK)
    if len(points) <= right - left:
        cv2.polylines(panel, [points], False, _LINE, 2, cv2.LINE_AA)
    else:  # several steps to a pixel, so each column spans theirs and the step before
        starts = np.flatnonzero(np.diff(points[1:, 0], prepend=-1))
        highs, lows = (f.reduceat(f(y[1:], y[:-1]), starts) for f in (np.minimum, np.maximum))
        for column, high, low in zip(points[1:, 0][starts], highs, lows, strict=True):
            panel[round(high) - 1 : round(low) + 2, column - 1 : column + 1] = _LINE
    cv2.circle(panel, points[-1].tolist(), 5, _LINE, -1, cv2.LINE_AA)
    for text, place, size in (
        (f"{title} {bonuses[-1]:.3g}", (left, _MARGIN + 8), 0.7),
        (f"peak {bonuses.max():.3g}", (left, top - 10), 0.5),
        (f"step {len(bonuses) - 1}", (right - 80, bottom + 22), 0.5),
    ):
        cv2.putText(panel, text, place, cv2.FONT_HERSHEY_SIMPLEX, size, _INK, 1, cv2.LINE_AA)
    return panel
