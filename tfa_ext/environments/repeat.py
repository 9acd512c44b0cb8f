"""Holds each action for several steps."""

import copy
from typing import Any

import gymnasium

from tfa_ext import specs
from tfa_ext.environments import source
from tfa_ext.environments.spaces import fields, layout, nested_actions, preprocessing


class ActionRepeat(gymnasium.Wrapper):
    """Adds up the rewards of `count` steps.

    It stops sooner where the episode or its return ends, or where the action becomes masked.
    """

    def __init__(self, env: gymnasium.Env, count: int, wanted: preprocessing.Preprocessing) -> None:
        super().__init__(env)
        self._count, self._actions = count, nested_actions.describe(env.action_space)
        self._mask_path = layout.mask_path(env.observation_space, wanted)
        self._reads_info = not (self._actions.is_continuous or specs.ACTION_MASK in wanted.read_as)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        for _ in range(self._count):
            # An environment may change its action in place.
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total = total + reward
            has_ended = terminated or truncated or info.get(source.ENDS_RETURN)
            if has_ended or self._is_masked(action, observation, info):
                break
        return observation, total, terminated, truncated, info

    def _is_masked(self, action: Any, observation: Any, info: dict[str, Any]) -> bool:
        mask = info.get(specs.ACTION_MASK) if self._reads_info else None
        if self._mask_path:
            [mask] = fields.pick([observation], self._mask_path)
        return mask is not None and not nested_actions.allows(self._actions, mask, action)
