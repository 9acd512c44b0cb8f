"""The batch and the vector environment: observations, seeds, threads, states and refusals."""

import gymnasium
import numpy as np
import pytest
from ale_py import vector_env

from tfa_ext import errors
from tfa_ext.environments.atari.console import settings
from tfa_ext.environments.atari.console.batch import Batch
from tfa_ext.environments.atari.console.settings import Settings
from tfa_ext.environments.atari.console.vector_env import ConsoleVectorEnv

SHORT = Settings("ms_pacman", max_episode_frames=50, sticky_action_probability=0.5)


def play(batch, actions):
    """Returns, for each step and row, all that can be seen of it."""
    seen = []
    for each in actions:
        steps = batch.step(each)
        seen.append(np.column_stack([steps.frames.reshape(len(each), -1), batch.ram(), *steps[1:]]))
    return np.array(seen)


def random_actions(steps, rows):
    return np.random.default_rng(0).integers(9, size=(steps, rows))


@pytest.mark.parametrize(
    "game, size, grayscale, skip, cap, fires",
    [
        ("breakout", (84, 84), True, 4, 108_000, True),
        ("montezuma_revenge", (84, 84), True, 4, 100, False),
        ("seaquest", (42, 40), True, 3, 50, True),
        ("ms_pacman", (96, 70), False, 2, 61, True),
        ("pong", (210, 160), True, 1, 70, False),
    ],
)
def test_the_vector_environment_follows_that_of_ale(game, size, grayscale, skip, cap, fires):
    shared = {"num_envs": 1, "stack_num": 3, "grayscale": grayscale, "noop_max": 0}
    rules = {"frame_skip": skip, "max_episode_frames": cap, "fire_on_reset": fires}
    ours = ConsoleVectorEnv(game, **shared, **rules, size=size, sticky_action_probability=0)
    rules = {"frameskip": skip, "max_num_frames_per_episode": cap, "use_fire_reset": fires}
    sizes = {"img_height": size[0], "img_width": size[1]}
    theirs = vector_env.AtariVectorEnv(game, **shared, **rules, **sizes, reward_clipping=False)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    np.testing.assert_allclose(ours.reset()[0].astype(int), theirs.reset()[0], atol=1, rtol=0)
    endings = 0
    for actions in random_actions(300 if game == "breakout" else 90, 1) % ours.action_space[0].n:
        observations, *results, info = ours.step(actions)
        expected, *expected_results, expected_info = theirs.step(actions)
        assert np.abs(observations.astype(int) - expected).max() <= 1
        np.testing.assert_array_equal(results, expected_results)
        assert info["lives"] == expected_info["lives"]
        endings += results[1] | results[2]
    assert endings > 0


def test_a_row_depends_only_on_its_seed_and_actions():
    actions = random_actions(40, 5)
    together = play(Batch(SHORT, range(5), num_threads=3), actions)
    np.testing.assert_array_equal(play(Batch(SHORT, [3]), actions[:, 3:4])[:, 0], together[:, 3])
    assert (play(Batch(SHORT, [4]), actions[:, 3:4])[:, 0] != together[:, 3]).any()


def test_seeding_makes_a_batch_new_again():
    rules, actions = Settings("seaquest", max_episode_frames=30), random_actions(20, 2)
    used, new = Batch(rules, [7, 8]), Batch(rules, [1, 2])
    play(used, actions)
    np.testing.assert_array_equal(used.reset(seeds=[1, 2]).frames, new.reset().frames)
    np.testing.assert_array_equal(play(used, actions), play(new, actions))


def test_sent_steps_write_into_a_rollout():
    batch, other = Batch(SHORT, range(3), num_threads=2), Batch(SHORT, range(3))
    rollout = np.zeros((3, 5, 84, 84, 2), np.uint8)
    for t, actions in enumerate(random_actions(5, 3)):
        batch.send(actions, out=rollout[:, t, ..., 1:])
        expected = other.step(actions).frames
        assert np.shares_memory(batch.recv().frames, rollout)
        np.testing.assert_array_equal(rollout[:, t, ..., 1:], expected)
    assert rollout[..., 1].any() and not rollout[..., 0].any()


def test_keeping_screens_changes_no_observation():
    actions, kept = random_actions(30, 1), Settings(**vars(SHORT) | {"keeps_screens": True})
    np.testing.assert_array_equal(play(Batch(kept, [0]), actions), play(Batch(SHORT, [0]), actions))


def test_the_vector_environment_renders_and_takes_wrappers():
    envs = ConsoleVectorEnv("pong", 2, render_mode="rgb_array", max_episode_frames=8)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    first, _ = envs.reset(seed=3)
    infos = [envs.step(envs.action_space.sample())[-1] for _ in range(2)]
    assert infos[-1]["episode"]["l"].tolist() == [2, 2]
    assert [(each.shape, each.any()) for each in envs.render()] == [((210, 160, 3), True)] * 2
    np.testing.assert_array_equal(envs.reset(seed=[3, 4])[0], first)
    envs.close()


@pytest.mark.parametrize("with_screens, steps", [(False, 8), (True, 30)])
def test_a_saved_state_repeats_in_another_batch(with_screens, steps):
    """With screens it does so even if its first step ends the episode."""
    batch, other, actions = Batch(SHORT, [0]), Batch(SHORT, [5, 6]), random_actions(steps, 1)
    play(batch, random_actions(13 if with_screens else 3, 1))
    other.load([0, 1], batch.save(0, with_screens=with_screens))
    expected = play(batch, actions)
    assert expected[0, 0, -1] == with_screens
    np.testing.assert_array_equal(play(other, actions.repeat(2, 1)), expected.repeat(2, 1))


def test_rows_are_copied_with_or_without_their_randomness():
    batch, actions = Batch(Settings("freeway"), range(4)), random_actions(40, 1).repeat(4, 1) % 3
    batch.reset()
    before = batch.save()
    batch.copy([0, 1], [1, 0])
    np.testing.assert_array_equal(batch.save(), before[[1, 0, 2, 3]])
    batch.copy(0, 1)
    batch.copy(0, slice(2, 4), with_random=False)
    assert (batch.ram() == batch.ram(0)).all()
    seen = play(batch, actions)
    assert [(seen[:, row] == seen[:, 0]).all() for row in range(4)] == [True, True, False, False]


def test_one_row_restarts():
    batch = Batch(SHORT, range(3))
    batch.reset()
    batch.restart(1)
    assert batch.step(np.zeros(3, int)).is_first.tolist() == [False, True, False]


def test_only_what_is_shown_equal_is_offered():
    assert settings.why_not_offered("pong", (210, 160), {}) is None
    assert "not among the 57" in settings.why_not_offered("tetris")
    assert "enlarge" in settings.why_not_offered("pong", (84, 161))
    assert "mode" in settings.why_not_offered("pong", other_kwargs={"mode": 1})


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"game": "ALE/Pong-v5"}, "Use ALE for it, or choose one of alien"),
        ({"frame_skip": 0}, "frame_skip = 0"),
        ({"noop_max": 2**31}, "at most"),
        ({"sticky_action_probability": 1.5}, "at most 1"),
        ({"size": 84}, "a height and a width"),
        ({"size": (300, 84)}, "enlarge"),
        ({"grayscale": "False"}, "True or False"),
        ({"num_threads": 0}, "num_threads = 0"),
        ({"backend": "tpu"}, "'cpu', 'cuda'"),
        ({"backend": "cuda"}, "stack_num = 4"),
        ({"render_mode": "human"}, "rgb_array"),
    ],
)
def test_a_wrong_setting_is_refused(wrong, message):
    with pytest.raises(errors.ConfigError, match=message):
        ConsoleVectorEnv(**{"game": "pong", "num_envs": 1} | wrong)


def test_wrong_arguments_are_refused():
    batch, zeros = Batch(SHORT, [0, 1]), np.zeros(2, int)
    read_only = np.broadcast_to(np.uint8(0), batch.shape)
    kept = Batch(Settings("ms_pacman", keeps_screens=True), [0])
    for message, call in {
        "from 0 to 8, got .0 9": lambda: batch.step(np.array([0, 9])),
        "from 0 to 8, got .-1": lambda: batch.step(np.array([-1, 0])),
        "got float64": lambda: batch.step(np.zeros(2)),
        r"shape \(3,\)": lambda: batch.step(np.zeros(3, int)),
        "of float64": lambda: batch.step(zeros, np.zeros(batch.shape)),
        r"\(2, 84, 84\)\.": lambda: batch.step(zeros, np.zeros((2, 84, 84), np.uint8)),
        "writable": lambda: batch.step(zeros, read_only),
        "2 seeds": lambda: batch.reset(seeds=[0]),
        "at least 0": lambda: Batch(SHORT, [-1]),
        "a seed for each row": lambda: Batch(SHORT, []),
        "not of ms_pacman": lambda: batch.load(0, Batch(Settings("pong"), [0]).save()),
        "not states": lambda: batch.load(0, batch.save(0)[:, 1:]),
        "2 states for 1 rows": lambda: batch.load(0, batch.save()),
        "keeps_screens": lambda: batch.load(0, kept.save(with_screens=True)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(IndexError):
        batch.save(2)
    assert batch.reset().is_first.all()


def test_calls_out_of_order_are_refused():
    batch = Batch(SHORT, [0])
    with pytest.raises(RuntimeError, match="Call send"):
        batch.recv()
    with pytest.raises(RuntimeError, match="keeps_screens=True"):
        batch.screen(0)
    batch.send(np.array([0]))
    with pytest.raises(RuntimeError, match="Call recv"):
        batch.save()
    batch.close()
    with pytest.raises(RuntimeError, match="closed"):
        batch.reset()
    with pytest.raises(gymnasium.error.ResetNeeded):
        ConsoleVectorEnv("pong", 1).step(np.array([0]))
