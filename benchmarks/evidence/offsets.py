"""Three tasks whose episodes end only at a time limit, with a constant added to each reward."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Sign(gymnasium.Env):
    """Rewards naming the sign of the first of 16 random numbers."""

    observation_space = spaces.Box(-np.inf, np.inf, (16,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(), {}

    def step(self, action):
        reward = float(action == (self._numbers[0] > 0))
        return self._draw(), reward, False, False, {}

    def _draw(self):
        self._numbers = self.np_random.standard_normal(16, np.float32)
        return self._numbers


class Dock(gymnasium.Env):
    """Rewards each step that a point spends near a goal, which is drawn anew for each episode."""

    observation_space = spaces.Box(-2, 2, (6,), np.float32)
    action_space = spaces.Box(-1, 1, (3,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._goal = np.zeros(3), self.np_random.uniform(-0.75, 0.75, 3)
        return self._observe(), {}

    def step(self, action):
        self._place = np.clip(self._place + action / 6, -2, 2)
        is_there = np.linalg.norm(self._place - self._goal) < 0.25
        return self._observe(), float(is_there), False, False, {}

    def _observe(self):
        return np.concatenate([self._place, self._goal], dtype=np.float32)


class Offset(gymnasium.Wrapper):
    """Its `info` has the episode's return without the offset."""

    def __init__(self, env, offset):
        super().__init__(env)
        self._offset = offset

    def reset(self, **keywords):
        self._score = 0.0
        return super().reset(**keywords)

    def step(self, action):
        observation, reward, *ended, _ = super().step(action)
        self._score += reward
        return observation, reward + self._offset, *ended, {"score": self._score}


gymnasium.register("Sign-v0", Sign, max_episode_steps=20)
gymnasium.register("Dock-v0", Dock, max_episode_steps=50)
