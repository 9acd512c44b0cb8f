"""Small tasks that test one ability each: deep exploration, memory, and foresight from pixels."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfa_ext import errors

_Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]
_FRAME_SIDE = 240  # pixels, roughly


class DeepSea(gymnasium.Env):
    """The Deep Sea of Osband et al. 2020.

    A diver starts at the top left of a `size` by `size` grid, and sinks one row at each step while
    moving left or right. Moving right costs `0.01 / size`. Moving right from the bottom right cell
    earns 1, so only one of the `2 ** size` action sequences finds the treasure. Which action means
    right is drawn for each cell from `mapping_seed`, never from the reset seed.

    The observation is the diver's cell, one-hot. After the last step it is all zeros, as in the
    original; the bottom row has been seen on the step before.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(
        self, size: int = 20, mapping_seed: int = 0, render_mode: str | None = None
    ) -> None:
        self._size = _whole_number("size", size, 1)
        rng = np.random.default_rng(_whole_number("mapping_seed", mapping_seed, 0))
        self._right_action = rng.integers(2, size=(self._size, self._size)).tolist()
        self._row = self._column = 0
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 1, (self._size**2,), np.float32)
        self.action_space = spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._observe(), {}

    def step(self, action: int) -> _Step:
        last = self._size - 1
        if action == self._right_action[self._row][self._column]:
            reward = (self._column == last) - 0.01 / self._size
            self._column = min(self._column + 1, last)
        else:
            reward = 0.0
            self._column = max(self._column - 1, 0)
        self._row += 1
        return self._observe(), reward, self._row > last, False, {}

    def render(self) -> Any:
        cells = np.full((self._size, self._size, 3), (20, 24, 36), np.uint8)
        cells[np.tril_indices(self._size)] = (24, 80, 150)
        cells[-1, -1] = (250, 200, 40)
        cells[min(self._row, self._size - 1), self._column] = (255, 255, 255)
        return _enlarge(cells)

    def _observe(self) -> np.ndarray:
        observation = np.zeros(self._size**2, np.float32)
        if self._row < self._size:
            observation[self._row * self._size + self._column] = 1
        return observation


class HiddenCue(gymnasium.Env):
    """Shows one of two cues in the first observation, and asks for it at step `length`.

    The observation is `[cue is 0, cue is 1, answer now]`. The last action earns 1 if it names the
    cue and -1 if not. Earlier actions do nothing, so a policy without memory averages 0.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, length: int = 8, render_mode: str | None = None) -> None:
        self._length = _whole_number("length", length, 2)
        self._cue = self._time = 0
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 1, (3,), np.float32)
        self.action_space = spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        return self._observe(), {}

    def step(self, action: int) -> _Step:
        self._time += 1
        terminated = self._time == self._length
        reward = (1.0 if action == self._cue else -1.0) if terminated else 0.0
        return self._observe(), reward, terminated, False, {}

    def render(self) -> Any:
        cells = np.full((3, self._length, 3), (20, 24, 36), np.uint8)
        cells[1] = (70, 76, 90)
        cells[1, min(self._time, self._length - 1)] = (255, 255, 255)
        if self._time == 0:
            cells[2 * self._cue, 0] = (250, 200, 40)
        return _enlarge(cells)

    def _observe(self) -> np.ndarray:
        observation = np.zeros(3, np.float32)
        observation[self._cue] = self._time == 0
        observation[2] = self._time == self._length - 1
        return observation


class BouncingBall(gymnasium.Env):
    """A ball falls through 10 by 10 pixels and bounces off the walls. A paddle must catch it.

    The ball starts in any column, and drifts by up to two columns a row. The paddle is two pixels
    wide, starts in the middle, and moves left, not at all, or right. A catch earns 1 and a miss -1.
    The observation is that grey image, where a dimmer pixel shows where the ball just was.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}
    _SIDE = 10

    def __init__(self, render_mode: str | None = None) -> None:
        self._row = self._column = self._before = self._drift = self._paddle = 0
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 255, (self._SIDE, self._SIDE, 1), np.uint8)
        self.action_space = spaces.Discrete(3)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._column, self._drift = self.np_random.integers([0, -2], [self._SIDE, 3]).tolist()
        self._row, self._paddle = 0, self._SIDE // 2 - 1
        return self._observe(), {}

    def step(self, action: int) -> _Step:
        last = self._SIDE - 1
        self._paddle = min(max(self._paddle + int(action) - 1, 0), last - 1)
        self._row, self._before = self._row + 1, self._column
        self._column += self._drift
        if not 0 <= self._column <= last:
            self._column, self._drift = last - abs(last - abs(self._column)), -self._drift
        has_landed, is_caught = self._row == last, 0 <= self._column - self._paddle <= 1
        return self._observe(), has_landed * (1.0 if is_caught else -1.0), has_landed, False, {}

    def render(self) -> Any:
        return _enlarge(self._observe().repeat(3, axis=2))

    def _observe(self) -> np.ndarray:
        cells = np.zeros((self._SIDE, self._SIDE, 1), np.uint8)
        cells[-1, self._paddle : self._paddle + 2] = 150
        if self._row:
            cells[self._row - 1, self._before] = 80
        cells[self._row, self._column] = 255
        return cells


def register() -> None:
    """Adds the tasks to Gymnasium's registry, unless their ids are taken."""
    for task in (DeepSea, HiddenCue, BouncingBall):
        if f"{task.__name__}-v0" not in gymnasium.registry:
            gymnasium.register(f"{task.__name__}-v0", f"{__name__}:{task.__name__}")


def _whole_number(name: str, value: object, minimum: int) -> int:
    try:
        return errors.check_int(name, value, minimum)
    except errors.ConfigError as error:
        raise errors.ConfigError(str(error), "load_environment.env_kwargs") from None


def _enlarge(cells: np.ndarray) -> np.ndarray:
    zoom = 2 * max(1, _FRAME_SIDE // (2 * cells.shape[1]))  # Video codecs need even sides.
    return cells.repeat(zoom, axis=0).repeat(zoom, axis=1)
