"""Holds each action for several steps."""

from typing import Any

import gymnasium


class ActionRepeat(gymnasium.Wrapper):
    """Adds up the rewards of `count` steps, or of those until the episode ends."""

    def __init__(self, env: gymnasium.Env, count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        for _ in range(self._count):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
