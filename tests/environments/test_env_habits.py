"""Environments written for other libraries, values that do not fit, and the stated limits."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfa_ext

BYTES = spaces.Box(0, 255, (4,), np.uint8)


class Fixed(gymnasium.Env):
    def __init__(self, space, value=None, actions=None):
        self.observation_space, self.action_space = space, actions or spaces.Discrete(3)
        self._value = value

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._value, {}

    def step(self, action):
        self.t += 1
        return self._value, 0.0, False, False, {}


def in_field(space, value):
    return lambda: Fixed(spaces.Dict(goal=space), {"goal": np.array(value)})


@pytest.mark.parametrize(
    ("space", "value", "problem"),
    [
        (BYTES, [0.2, 0.9, 1, 3], "0.2, but its space has only whole numbers"),
        (BYTES, [0, 1, -1, 3], "-1, which uint8 cannot hold"),
        (BYTES, [0, 1, 2, 300], "300, which uint8 cannot hold"),
        (spaces.Discrete(4), 1.5, "1.5, but its space has only whole numbers"),
        (spaces.MultiDiscrete([5, 2]), [4, 2], "2, outside its observation space"),
        (spaces.MultiBinary((2, 2)), [[0, 1], [2, 0]], "2, outside its observation space"),
        (spaces.Box(0, np.inf, (1,), np.float64), [1e300], "a number too large for float32"),
    ],
)
def test_a_value_that_would_be_destroyed_is_an_error(load, space, value, problem):
    with pytest.raises(tfa_ext.TrainingError, match=rf"observation\['goal'\] holds {problem}"):
        load(in_field(space, value)).reset()


@pytest.mark.parametrize(
    ("space", "value", "notice"),
    [
        (spaces.Box(0, 2**40, (1,), np.int64), [2**30 + 3], "drops their last digits"),
        (spaces.Box(0, 1, (40, 40)), np.full((40, 40), 3, np.float32), "They are clipped"),
        (spaces.Box(0, 255, (40, 40)), np.full((40, 40), 0.4, np.float32), "256 levels"),
    ],
)
def test_a_value_that_loses_detail_is_a_notice(load, capsys, space, value, notice):
    load(in_field(space, value), 2).reset()
    (line,) = capsys.readouterr().err.splitlines()
    assert "observation['goal']" in line and notice in line


def test_a_conversion_that_loses_nothing_is_silent(load, capsys):
    step = load(in_field(BYTES, [0.0, 7.0, 200.0, 255.0])).reset()
    assert step.observation["goal"].tolist() == [[0, 7, 200, 255]]
    assert not capsys.readouterr().err


def masked():
    class Masked(gymnasium.Wrapper):
        def action_masks(self):
            return np.arange(3) != self.unwrapped.t

    return gymnasium.wrappers.TimeLimit(Masked(Fixed(spaces.Discrete(2), 0)), 9)


def test_action_masks_is_called_at_every_step_or_the_run_says_not(load, capsys):
    env = load(masked)
    masks = [env.reset(), env.step(np.array([1]))]
    assert [step.observation["action_mask"][0].tolist() for step in masks] == [[0, 1, 1], [1, 0, 1]]
    load(masked, preprocessing=tfa_ext.Preprocessing(call_action_masks=False))
    assert "action_masks() is not called" in capsys.readouterr().err


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper])
def test_a_factory_that_returns_one_object_is_refused(load, wrap):
    only = Fixed(spaces.Discrete(2), 0)
    with pytest.raises(tfa_ext.ConfigError, match="same"):
        load(lambda: wrap(only), 3).reset()


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_wrappers_with_running_statistics_get_a_warning(load, capsys, name):
    load("CartPole-v1", wrappers=[f"gymnasium.wrappers.{name}", "gymnasium.Wrapper"])
    assert f"{name} keeps running statistics" in capsys.readouterr().err


def test_workers_seed_the_global_generators(load):
    class Global(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.float32([np.random.rand(), random.random()]), {}

    first, again, other = (load(Global, 2, s, num_workers=2).reset().observation for s in (7, 7, 8))
    np.testing.assert_array_equal(first, again)
    assert len({*first.ravel(), *other.ravel()}) == 8


@pytest.mark.parametrize(
    ("seen", "actions", "words"),
    [
        (spaces.Dict({str(i): spaces.Discrete(2) for i in range(257)}), None, "than 256 fields"),
        (spaces.Discrete(2**20 + 1), None, "the limit is 1,048,576"),
        (spaces.MultiDiscrete([2**62, 2**62]), None, "the limit is 1,048,576"),
        (spaces.Discrete(2), spaces.MultiDiscrete([2**20, 2]), "over 1,048,576 choices"),
    ],
)
def test_a_space_past_a_limit_is_refused(load, seen, actions, words):
    with pytest.raises(tfa_ext.ConfigError, match=words):
        load(lambda: Fixed(seen, seen.sample(), actions))


def test_a_frame_stack_past_the_limit_is_refused():
    assert tfa_ext.Preprocessing(frame_stack=256).frame_stack == 256
    with pytest.raises(tfa_ext.ConfigError, match="frame_stack.*at most 256"):
        tfa_ext.train_eval(gin_param="Preprocessing.frame_stack = 10000", dry_run=True)
