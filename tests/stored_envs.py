"""The environments of the stored runs in `training/format_*`. They must never change."""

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


class Ring(gymnasium.Env):
    """Seven cells in a ring, of which one pays and one ends the episode. Nothing is random."""

    observation_space = spaces.Box(-2, 8, (3,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self._cell = self._time = 0
        return self._observe(), {}

    def step(self, action):
        self._cell, self._time = (self._cell + int(action) + 1) % 7, self._time + 1
        reward = {3: 1.0, 4: -0.25}.get(self._cell, 0.0)
        return self._observe(), reward, self._cell == 6, self._time == 6, {}

    def _observe(self):
        return np.float32([self._cell, np.sin(3 * self._cell), self._time / 2])


class Rooms(Ring):
    """The ring as a picture, on a dark background for its first half and a bright one after."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def _observe(self):
        picture = np.full((36, 36, 1), 30 if self._cell < 4 else 170, np.uint8)
        picture[5 * self._time : 5 * self._time + 6, 5 * self._cell : 5 * self._cell + 6] = 255
        return picture


class Dial(Ring):
    """The ring with a continuous action."""

    action_space = spaces.Box(-1, 1, (2,))

    def step(self, action):
        return super().step(int(action[0] > 0) + int(action[1] > 0))


class Levers(Ring):
    """The ring with a choice and an amount."""

    action_space = spaces.Dict(gear=spaces.Discrete(2), push=spaces.Box(-1, 1, (2,)))

    def step(self, action):
        return super().step(int(action["gear"]) + int(action["push"][1] > 0))


def many_levers(num_envs):
    return gymnasium.vector.SyncVectorEnv([Levers] * num_envs)


gymnasium.register("Levers-v0", vector_entry_point=many_levers)
gymnasium.register("Ring-v0", Ring)
gymnasium.register("Rooms-v0", Rooms)
gymnasium.register("Dial-v0", Dial)
gymnasium.register("Board-v0", Board)
gymnasium.register("Masks-v0", Masks)
