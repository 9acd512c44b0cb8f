"""Two tasks that reward only their goal, on which the default bonus was tuned."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

_ROWS = ("#########", "#...#...#", "###.#.#.#", "#...#.#.#", "#.###.#.#", "#.....#.#", "#########")
_WALLS = np.array([list(row) for row in _ROWS]) == "#"


def slide(walls, place, move):
    """Moves along one axis and then the other, each only if that ends outside the walls."""
    place = list(place)
    for axis, distance in enumerate(move):
        tried = place.copy()
        tried[axis] += distance
        if not walls[int(tried[0]), int(tried[1])]:
            place = tried
    return place


class _Maze(gymnasium.Env):
    def __init__(self, pays=True):
        """Without `pays`, the goal gives no reward and does not end the episode."""
        self._pays = pays


class PointMaze(_Maze):
    """A point follows a winding corridor of 23 cells to its far end."""

    observation_space = spaces.Dict(
        {
            name: spaces.Box(0, 9, (2,), np.float32)
            for name in ("achieved_goal", "desired_goal", "observation")
        }
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    _goal = (5.5, 7.5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place = (1.5 + self.np_random.uniform(-0.2, 0.2, 2)).tolist()
        return self._observe(), {}

    def step(self, action):
        self._place = slide(_WALLS, self._place, [0.5 * each for each in action.tolist()])
        is_there = self._pays and math.dist(self._place, self._goal) < 0.5
        return self._observe(), float(is_there), is_there, False, {"is_success": is_there}

    def _observe(self):
        place, goal = np.array(self._place, np.float32), np.array(self._goal, np.float32)
        return {"achieved_goal": place, "desired_goal": goal, "observation": place}


class PixelKey(_Maze):
    """In the same maze, seen as pixels, a key lies 13 steps from the start, and the door 1."""

    observation_space = spaces.Box(0, 255, (42, 54, 3), np.uint8)
    action_space = spaces.Discrete(4)
    _moves, _door, _key = ((0, 1), (1, 0), (0, -1), (-1, 0)), [1, 1], [5, 5]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._has_key = [1, 2], False
        return self._observe(), {}

    def step(self, action):
        self._place = slide(_WALLS, self._place, self._moves[action])
        self._has_key |= self._place == self._key
        is_out = self._pays and self._has_key and self._place == self._door
        return self._observe(), float(is_out), is_out, False, {"is_success": is_out}

    def _observe(self):
        cells = np.repeat(90 * _WALLS[..., None].astype(np.uint8), 3, 2)
        cells[tuple(self._door)] = (0, 255, 0)
        if not self._has_key:
            cells[tuple(self._key)] = (255, 255, 0)
        cells[tuple(self._place)] = 255
        return cells.repeat(6, 0).repeat(6, 1)


gymnasium.register("PointMaze-v0", PointMaze, max_episode_steps=200)
gymnasium.register("PixelKey-v0", PixelKey, max_episode_steps=120)
