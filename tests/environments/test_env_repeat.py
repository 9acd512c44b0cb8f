"""`load_environment.action_repeat` against the plain environment, stepped by hand."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfa_ext


def test_rewards_add_up_and_an_episode_ends_within_a_repeat():
    plain = tfa_ext.load_environment("Pendulum-v1", seed=3)
    held = tfa_ext.load_environment("Pendulum-v1", seed=3, action_repeat=7)
    plain.reset(), held.reset()
    for number, action in enumerate(np.random.default_rng(0).uniform(-2, 2, (29, 1, 1))):
        steps = [plain.step(action) for _ in range(min(7, 200 - 7 * number))]
        step = held.step(action)
        np.testing.assert_array_equal(step.observation, steps[-1].observation)
        assert step.reward == pytest.approx(sum(each.reward for each in steps), 1e-5)
        assert step.is_last() == (number == 28) and step.discount == 1


class Fuel(gymnasium.Env):
    """It scales its push in place, and each engine has fuel for as many steps as its number."""

    action_space = spaces.Dict(
        [("push", spaces.Box(-1, 1, (1,))), ("engine", spaces.MultiDiscrete([2, 5], start=[0, 1]))]
    )

    def __init__(self, place):
        self._place, self._time = place, 0
        in_field = {"action_mask": spaces.MultiBinary(7)} if place == "field" else {}
        self.observation_space = spaces.Dict(time=spaces.Discrete(9), **in_field)
        if place == "method":
            self.action_masks = self._mask

    def reset(self, **options):
        mask = {"action_mask": self._mask()}
        return {"time": self._time} | mask, mask if self._place == "info" else {}

    def step(self, action):
        action["push"] *= 10
        self._time += 1
        observation, info = self.reset()
        return observation, action["push"][0], False, False, info

    def _mask(self):
        return np.int8([1, 1, *(np.arange(1, 6) > self._time)])


@pytest.mark.parametrize("place", ["field", "info", "method"])
def test_each_step_gets_the_same_action_for_as_long_as_it_is_allowed(load, place):
    env = load(lambda: Fuel(place), 3, action_repeat=4)
    env.reset()
    step = env.step({"push": np.full((3, 1), 0.5), "engine": [[0, 1], [1, 3], [0, 5]]})
    assert step.reward.tolist() == [5, 15, 20] and step.observation["time"].tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("name", "action", "words"),
    [("MountainCar-v0", 1, "held for 3 of its steps"), ("PongNoFrameskip-v4", 0, "frame skip 12")],
)
def test_a_time_limit_counts_agent_steps(name, action, words):
    options = {"action_repeat": 3, "max_episode_steps": 5}
    env = tfa_ext.load_environment(
        name, atari_protocol=tfa_ext.AtariProtocol(noop_max=0), **options
    )
    env.reset()
    assert [bool(env.step([action]).is_last()) for _ in range(5)] == [False] * 4 + [True]
    assert words in env.protocol


@pytest.mark.parametrize(
    "options", [{"action_repeat": 0}, {"action_repeat": 2, "backend": "envpool"}]
)
def test_what_cannot_be_repeated_is_refused(options):
    with pytest.raises(tfa_ext.ConfigError, match="action_repeat"):
        tfa_ext.load_environment("CartPole-v1", **options)
