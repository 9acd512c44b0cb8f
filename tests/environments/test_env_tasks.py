"""Deep Sea and the hidden cue."""

import itertools

import numpy as np
import pytest
from gymnasium.utils import env_checker

from tfa_ext.environments import tasks


def play(env, actions, seed=0):
    observations, total = [env.reset(seed=seed)[0]], 0.0
    for time, action in enumerate(actions, 1):
        observation, reward, terminated, truncated, _ = env.step(action)
        assert (terminated, truncated) == (time == len(actions), False)
        observations.append(observation)
        total += reward
    return np.array(observations), total


def treasure_route(size, mapping_seed, seed=0):
    env = tasks.DeepSea(size, mapping_seed)
    routes = itertools.product((0, 1), repeat=size)
    totals = {route: play(env, route, seed)[1] for route in routes}
    (best,) = [route for route, total in totals.items() if total > 0]
    assert totals[best] == pytest.approx(0.99)
    assert max(total for route, total in totals.items() if route != best) == 0
    return best


def test_one_route_finds_the_treasure_and_only_the_mapping_seed_moves_it():
    assert treasure_route(6, 0, seed=1) == treasure_route(6, 0, seed=2)
    assert len({treasure_route(6, mapping_seed) for mapping_seed in range(5)}) > 2


def test_the_treasure_route_follows_the_diagonal():
    observations, _ = play(tasks.DeepSea(5), treasure_route(5, 0))
    np.testing.assert_array_equal(observations[:-1], np.eye(25)[::6])
    assert not observations[-1].any()


def test_the_cue_shows_once_and_only_the_last_action_counts():
    env, cues = tasks.HiddenCue(length=3), set()
    for seed, actions in enumerate(itertools.product((0, 1), repeat=3)):
        observations, total = play(env, actions, seed)
        cue = int(observations[0].argmax())
        cues.add(cue)
        np.testing.assert_array_equal(observations, [np.eye(3)[cue], [0] * 3, [0, 0, 1], [0] * 3])
        assert total == (1 if actions[-1] == cue else -1)
    assert cues == {0, 1}


@pytest.mark.parametrize("task", [tasks.DeepSea, tasks.HiddenCue])
def test_gymnasiums_checker_passes(task):
    env = task(render_mode="rgb_array")
    env_checker.check_env(env, skip_render_check=True)
    assert env.render().dtype == np.uint8


def test_the_bouncing_ball_can_always_be_caught_but_seldom_by_standing_still():
    env, still = tasks.BouncingBall(), []
    for seed in range(100):
        env.reset(seed=seed)
        last = [env.step(1) for _ in range(9)][-1]
        still.append(last[1])
        landing, (frame, _) = last[0][-1, :, 0].argmax(), env.reset(seed=seed)
        for _ in range(9):
            paddle = frame[-1, :, 0].argmax()
            frame, reward, has_ended, *_ = env.step(1 + np.sign(landing - paddle))
        assert (reward, has_ended) == (1, True) and env.observation_space.contains(frame)
    assert -0.85 < np.mean(still) < -0.35
