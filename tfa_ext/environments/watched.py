"""One environment that shows what it took and returned, and whose episodes can each be seeded."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium

from tfa_ext.environments import in_process


class Remembering(gymnasium.Wrapper):
    """Keeps the last reset or step, as the environment has it.

    Attributes:
        observation: The newest, before any preprocessing.
        info: The one that came with it.
        outcome: The action, the reward and the two flags of the last step.
    """

    observation: Any = None
    info: Mapping[str, Any] = {}
    outcome: dict[str, Any]

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**options)
        if isinstance(result, tuple) and len(result) == 2:  # else its caller says what is wrong
            self.observation, self.info = result
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        taken = copy.deepcopy(action)  # an environment may change it in place
        result = self.observation, reward, terminated, truncated, self.info = self.env.step(action)
        flags = {"terminated": bool(terminated), "truncated": bool(truncated)}
        self.outcome = {"action": taken, "reward": reward, **flags}
        return result


class Watched(in_process.InProcess):
    """For a batch of one."""

    env: Remembering

    def seed_next_episode(self, seed: int) -> None:
        self._early_resets, self._unused_seeds = {}, dict.fromkeys(self._indices, seed)

    def _adopt(self, env: gymnasium.Env) -> None:
        self.env = Remembering(env)
        super()._adopt(self.env)
