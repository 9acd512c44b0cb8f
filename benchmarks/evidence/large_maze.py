"""The large PointMaze of gymnasium-robotics, from one corner to the opposite one."""

import gymnasium
import gymnasium_robotics
from gymnasium_robotics.envs.maze import maps

gymnasium.register_envs(gymnasium_robotics)
_MAP = [list(row) for row in maps.LARGE_MAZE]
_MAP[1][1], _MAP[7][10] = maps.RESET, maps.GOAL
_SPEC = gymnasium.spec("PointMaze_Large-v3")
gymnasium.register(
    "LargeMaze-v0",
    _SPEC.entry_point,
    max_episode_steps=_SPEC.max_episode_steps,
    kwargs=_SPEC.kwargs | {"maze_map": _MAP, "continuing_task": False},
)
