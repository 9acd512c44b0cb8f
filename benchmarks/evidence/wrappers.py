"""Variants of standard tasks."""

from typing import Any

import gymnasium


class RewardOnlyAtGoal(gymnasium.Wrapper):
    """Pays 1 for the step that terminates an episode, and 0 for every other."""

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info
