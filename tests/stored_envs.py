"""The environment of the stored run `training/format_1/board`. Its spaces must never change."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Board(gymnasium.Env):
    """A grid of categories, two vectors of equal size, half-bounded actions and a cue."""

    observation_space = spaces.Dict(
        cells=spaces.MultiDiscrete(np.full((2, 3), 3)),
        cue=spaces.Discrete(3, start=2),
        left=spaces.Box(-1, 1, (2,)),
        right=spaces.Box(0, 9, (2,)),
    )
    action_space = spaces.Box(np.float32([0, -1]), np.float32([np.inf, 1]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        return self._observe(), float(action[1]), self.np_random.random() < 0.2, False, {}

    def _observe(self):
        random = self.np_random
        return {
            "cells": random.integers(3, size=(2, 3)),
            "cue": random.integers(2, 5),
            "left": random.uniform(-1, 1, 2).astype(np.float32),
            "right": random.uniform(0, 9, 2).astype(np.float32),
        }


class Masks(gymnasium.Env):
    """Has sb3-contrib's `action_masks`, which the release that stored its run did not call."""

    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action == 2), self.np_random.random() < 0.2, False, {}

    def action_masks(self):
        return np.array([True, True, False])


gymnasium.register("Board-v0", Board)
gymnasium.register("Masks-v0", Masks)
