"""Takes a picture of an environment, for a video."""

import gymnasium
import numpy as np

from tfa_ext import errors
from tfa_ext.environments import ids, quiet


def frame_of(env: gymnasium.Env) -> np.ndarray:
    """uint8 `[H, W, 3]`."""
    with quiet.offscreen():
        frame = env.render() if env.render_mode == "rgb_array" else None
    if frame is None:
        raise errors.ConfigError(
            "This environment draws no frames, so it cannot be filmed. It needs a render() "
            "method and the render mode 'rgb_array'.",
            ids.SETTING,
        )
    frame = np.asarray(frame)
    if frame.dtype.kind == "f" and ((frame >= 0) & (frame <= 1)).all():
        frame = np.round(frame * 255)
    if frame.ndim != 3 or frame.shape[2] != 3 or (frame != frame.astype(np.uint8)).any():
        raise errors.ConfigError(
            f"render() returned {frame.dtype} of shape {frame.shape}, which cannot be filmed. "
            "Return [height, width, 3] whole numbers from 0 to 255, or floats from 0 to 1.",
            ids.SETTING,
        )
    return frame.astype(np.uint8)
