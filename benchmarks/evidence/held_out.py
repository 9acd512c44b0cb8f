"""Three tasks that reward only their goal, written after the bonus's settings were fixed."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

from evidence.sparse import slide


def _cells(*rows):
    return np.array([list(row) for row in rows])


class Rover(gymnasium.Env):
    """A vehicle that can only steer and drive must get round a long wall to its dock."""

    observation_space = spaces.Box(-100, 100, (4,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    _walls = (
        _cells(
            "#########",
            "#...#...#",
            "#...#...#",
            "#..##..##",
            "#..#....#",
            "#..#....#",
            "#.....#.#",
            "#.....#.#",
            "#########",
        )
        == "#"
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._heading = [1.5, 3.0], self.np_random.uniform(-math.pi, math.pi)
        return self._observe(), {}

    def step(self, action):
        throttle, steering = action.tolist()
        self._heading += 0.6 * steering
        move = [0.4 * throttle * f(self._heading) for f in (math.sin, math.cos)]
        self._place = slide(self._walls, self._place, move)
        is_docked = self._place[0] < 2 and self._place[1] > 7
        return self._observe(), float(is_docked), is_docked, False, {"is_success": is_docked}

    def _observe(self):
        heading = (math.sin(self._heading), math.cos(self._heading))
        return np.array([10 * self._place[0], 10 * self._place[1], *heading], np.float32)


class Switches(gymnasium.Env):
    """Seen as 64 x 64 pixels, two switches in far corners open the gate before the exit."""

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(5)
    _moves = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))
    _plan = _cells(
        "...#....",
        "#.##.##.",
        "...#.#..",
        ".#...#.#",
        ".####..#",
        "...#.##.",
        "##.#....",
        "...##.#.",
    )
    _switches, _gate, _exit = ((0, 0), (4, 5)), (6, 2), (7, 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._off = (3, 3), set(self._switches)
        return self._observe(), {}

    def step(self, action):
        row, column = np.clip(np.add(self._place, self._moves[action]), 0, 7).tolist()
        if self._plan[row, column] != "#" and not ((row, column) == self._gate and self._off):
            self._place = row, column
        self._off.discard(self._place)
        is_out = self._place == self._exit
        return self._observe(), float(is_out), is_out, False, {"is_success": is_out}

    def _observe(self):
        cells = np.where((self._plan == "#")[..., None], (70, 50, 30), (190, 190, 170))
        for switch in self._switches:
            cells[switch] = (200, 0, 0) if switch in self._off else (0, 230, 0)
        if self._off:
            cells[self._gate] = (120, 120, 120)
        image = cells.astype(np.uint8).repeat(8, 0).repeat(8, 1)
        top, left = (8 * each + 1 for each in self._place)
        image[top : top + 6, left : left + 6] = (0, 0, 160)
        return image


class Courier(gymnasium.Env):
    """Fetches a parcel from one wing and takes it to the other, among fields that mean nothing."""

    observation_space = spaces.Dict(
        {
            "battery": spaces.Box(0, 100, (1,), np.float32),
            "carrying": spaces.Discrete(2),
            "customer": spaces.Discrete(20),
            "position": spaces.Box(0, 13, (2,), np.float32),
            "radio": spaces.Box(0, 1, (8,), np.float32),
            "wind": spaces.Box(-np.inf, np.inf, (3,), np.float32),
        }
    )
    action_space = spaces.Discrete(4)
    _moves, _parcel, _address = ((0, 1), (1, 0), (0, -1), (-1, 0)), [1, 1], [5, 9]
    _walls = (
        _cells(
            "#############",
            "#.#.......#.#",
            "#.#.##.##.#.#",
            "#.#.#...#...#",
            "#...#...###.#",
            "###.#...#...#",
            "#############",
        )
        == "#"
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._carries, self._battery = [5, 6], False, 100.0
        self._customer, self._wind = self.np_random.integers(20), self.np_random.normal(size=3)
        return self._observe(), {}

    def step(self, action):
        self._place = slide(self._walls, self._place, self._moves[action])
        self._carries |= self._place == self._parcel
        self._battery -= 0.4
        self._wind = 0.9 * self._wind + 0.4 * self.np_random.normal(size=3)
        is_done = self._carries and self._place == self._address
        return self._observe(), float(is_done), is_done, False, {"is_success": is_done}

    def _observe(self):
        return {
            "battery": np.array([self._battery], np.float32),
            "carrying": int(self._carries),
            "customer": self._customer,
            "position": np.array(self._place, np.float32),
            "radio": self.np_random.random(8, np.float32),
            "wind": self._wind.astype(np.float32),
        }


gymnasium.register("Rover-v0", Rover, max_episode_steps=300)
gymnasium.register("Switches-v0", Switches, max_episode_steps=150)
gymnasium.register("Courier-v0", Courier, max_episode_steps=200)
