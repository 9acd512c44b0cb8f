"""`load_environment.action_repeat` against the plain environment, stepped by hand."""

import numpy as np
import pytest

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
