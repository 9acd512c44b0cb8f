"""Environments written for other libraries, values that do not fit, and the stated limits."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfa_ext
from tfa_ext.environments import loading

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
    ("space", "value", "problem"),
    [
        (spaces.Box(0, 2**40, (1,), np.int64), [2**30 + 3], "last digits"),
        (spaces.Box(0, 1, (40, 40)), np.full((40, 40), 3, np.float32), "values outside"),
        (spaces.Box(0, 255, (40, 40)), np.full((40, 40), 0.4, np.float32), "too dark"),
    ],
)
def test_a_value_that_would_lose_its_meaning_is_an_error_unless_asked_for(
    load, space, value, problem
):
    with pytest.raises(tfa_ext.TrainingError, match=rf"observation\['goal'\] .*{problem}"):
        load(in_field(space, value), 2).reset()
    as_it_is = tfa_ext.Preprocessing(read_as={"goal": "numbers"})
    seen = load(in_field(space, value), preprocessing=as_it_is).reset().observation["goal"]
    np.testing.assert_array_equal(seen.ravel(), np.float32(value).ravel())


def test_an_image_that_is_only_rounded_is_a_notice(load, capsys):
    load(in_field(spaces.Box(0, 255, (40, 40)), np.full((40, 40), 90.4, np.float32)), 2).reset()
    (line,) = capsys.readouterr().err.splitlines()
    assert "observation['goal']" in line and "256 levels" in line


def test_a_conversion_that_loses_nothing_is_silent(load, capsys):
    step = load(in_field(BYTES, [0.0, 7.0, 200.0, 255.0])).reset()
    assert step.observation["goal"].tolist() == [[0, 7, 200, 255]]
    assert not capsys.readouterr().err


def masked():
    class Masked(gymnasium.Wrapper):
        def action_masks(self):
            return np.arange(3) != self.unwrapped.t

    return gymnasium.wrappers.TimeLimit(Masked(Fixed(spaces.Discrete(2), 0)), 9)


def test_action_masks_is_called_at_every_step_unless_it_is_left_out(load):
    env = load(masked)
    masks = [env.reset(), env.step(np.array([1]))]
    assert [step.observation["action_mask"][0].tolist() for step in masks] == [[0, 1, 1], [1, 0, 1]]
    without = tfa_ext.Preprocessing(read_as={"action_masks()": "nothing"})
    assert load(masked, preprocessing=without).reset().observation.tolist() == [0]


def test_a_state_at_a_time_limit_keeps_its_mask(load):
    env = load(masked, max_episode_steps=2)
    *_, last = env.reset(), env.step(np.array([1])), env.step(np.array([0]))
    assert last.is_last() and last.observation["action_mask"].tolist() == [[1, 1, 0]]


class MaskedAtTimes(Fixed):
    def __init__(self, in_reset, ending):
        super().__init__(spaces.Discrete(2))
        self.in_reset, self.ending = in_reset, ending

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": [1, 0, 0]} if self.in_reset else {}

    def step(self, action):
        return 0, 0.0, *self.ending, {} if self.in_reset else {"action_mask": [1, 0, 0]}


def test_only_a_terminal_state_may_lack_its_mask(load):
    def play(in_reset, ending, load=load):
        env = load(lambda: MaskedAtTimes(in_reset, ending))
        env.reset()
        return env.step(np.array([0]))

    assert play(True, (True, False)).is_last()
    assert play(True, (False, True), loading.load_viewer).is_last()
    with pytest.raises(tfa_ext.TrainingError, match=r"info\['action_mask'\] is missing"):
        play(True, (False, True))
    with pytest.raises(tfa_ext.TrainingError, match="its first had none"):
        play(False, (False, False))


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper])
def test_a_factory_that_returns_one_object_is_refused(load, wrap):
    only = Fixed(spaces.Discrete(2), 0)
    with pytest.raises(tfa_ext.ConfigError, match="same"):
        load(lambda: wrap(only), 3).reset()


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self._mean, self._count = 0.0, 0

    def observation(self, observation):
        self._count += 1
        self._mean += (observation - self._mean) / self._count
        return observation - self._mean


@pytest.mark.parametrize(
    "wrapper",
    [gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward, Centred],
)
def test_running_statistics_are_refused_wherever_the_wrapper_is_put(load, wrapper):
    problem = f"{wrapper.__name__} keeps running statistics"
    with pytest.raises(tfa_ext.ConfigError, match=problem):
        load("CartPole-v1", wrappers=[wrapper, gymnasium.Wrapper])
    with pytest.raises(tfa_ext.ConfigError, match=problem):
        load(lambda: wrapper(gymnasium.make("CartPole-v1")))
    with loading.load_viewer("CartPole-v1", wrappers=[wrapper]) as of_a_stored_run:
        assert of_a_stored_run.reset().is_first()


def test_fixed_statistics_and_those_that_only_report_are_welcome(load, capsys):
    def fixed(env):
        env = gymnasium.wrappers.NormalizeObservation(env)
        env.obs_rms.mean, env.update_running_mean = np.float32([7, 0, 0, 0]), False
        return env

    env = load("CartPole-v1", wrappers=[fixed, gymnasium.wrappers.RecordEpisodeStatistics])
    assert env.reset().observation[0, 0] == pytest.approx(-7, abs=0.1)
    assert not capsys.readouterr().err


def test_one_seed_repeats_every_generator_of_gymnasiums(load):
    class Draws(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, (7,)), spaces.Box(0, 1, (1,))

        def __init__(self):
            self.goals, self.inner = spaces.Dict(x=spaces.Box(0, 1, (1,))), gymnasium.Env()
            self.fixed = [self.np_random.random(), *spaces.Box(0, 1, (1,)).sample()]

        def reset(self, *, seed=None, options=None):  # it does not pass the seed on
            return np.float32([self.inner.np_random.random(), *self.fixed, 0, 0, 0, 0]), {}

        def step(self, action):
            drawn = [self.np_random.random(), self.observation_space.sample()[0]]
            drawn += [*self.action_space.sample(), *self.goals.sample()["x"]]
            return np.float32([0, 0, 0, *drawn]), 0.0, False, False, {}

    class Noisy(gymnasium.RewardWrapper):
        def reward(self, reward):
            return self.action_space.sample()[0]

    def make():
        return Noisy(gymnasium.wrappers.RescaleAction(Draws(), np.float32(-1), np.float32(1)))

    def draws(count, seed, **settings):
        env = load(make, count, seed, **settings)
        first, step = env.reset(), env.step(np.zeros((count, 1)))
        return np.column_stack([first.observation + step.observation, step.reward])

    whole = draws(3, 7)
    np.testing.assert_array_equal(whole, draws(3, 7, num_workers=1))
    np.testing.assert_array_equal(whole[1:], draws(2, 7, first_index=1))
    assert len({*whole.ravel(), *draws(3, 8).ravel()}) == 2 * 3 * 8
    assert spaces.Box(0, 1).sample() != spaces.Box(0, 1).sample()  # others are left to chance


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
