"""Tasks for the search over saved states. Name one as `route_envs:Ledge-v0`."""

import random
import threading

import gymnasium
import numpy as np
from gymnasium import spaces

ONWARD, WAIT, FALL = 0, 1, 2


class Ledge(gymnasium.Env):
    """In each cell one action goes on, one waits and the others kill. Only the far end pays.

    Which does what differs from cell to cell. One step onward in ten slips, and stays in place.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, size=30, prize=1.0, cost=0.0, render_mode=None):
        self.size, self.prize, self.cost, self.render_mode = size, prize, cost, render_mode
        self.observation_space = spaces.Box(0, 1, (size + 1,), np.float32)
        self.turns = np.random.default_rng(0).integers(4, size=size + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.observe(), self.info()

    def step(self, action):
        effect = (action - self.turns[self.place]) % 4
        self.place += int(effect == ONWARD and not self.slips())
        is_there = self.place == self.size
        reward = self.prize * is_there - self.cost
        return self.observe(), reward, bool(is_there or effect > WAIT), False, self.info()

    def slips(self):
        return self.np_random.random() < 0.1

    def observe(self):
        return np.eye(self.size + 1, dtype=np.float32)[self.place]

    def info(self):
        return {}


class Drawn(Ledge):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def render(self):
        return np.kron(255 * self.observe()[None, :, None], np.ones((16, 8, 3))).astype(np.uint8)


class Locked(Ledge):
    """Cannot be copied."""

    def __init__(self, **options):
        super().__init__(**options)
        self.lock = threading.Lock()


class WithMethods(Locked):
    def get_state(self):
        return self.place, self.np_random.bit_generator.state

    def set_state(self, state):
        self.place, self.np_random.bit_generator.state = state


class Unrepeatable(Ledge):
    def observe(self):
        return super().observe() * np.float32(random.SystemRandom().random())


class Masked(Ledge):
    """Forbids one deadly action, and raises if it is taken."""

    def step(self, action):
        assert self.info()["action_mask"][action]
        return super().step(action)

    def info(self):
        return {"action_mask": np.roll(np.int8([1, 1, 1, 0]), self.turns[self.place])}


class Nested(Ledge):
    """The action is a choice and the sign of an amount."""

    action_space = spaces.Dict(pair=spaces.Discrete(2), side=spaces.Box(-1, 1, (1,)))

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(2 * action["pair"] + int(action["side"][0] > 0))


class Stairs(Ledge):
    """Every tenth cell pays, and the top is out of one short search's reach."""

    def step(self, action):
        before = self.place
        observation, _, *rest = super().step(action)
        return observation, float(self.place // 10 - before // 10), *rest


for each in (Ledge, Drawn, Locked, WithMethods, Unrepeatable, Masked, Nested, Stairs):
    gymnasium.register(f"{each.__name__}-v0", each, max_episode_steps=400)
