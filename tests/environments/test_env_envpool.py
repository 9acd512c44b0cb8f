"""EnvPool against the Gymnasium path. The two draw different mazes from one seed."""

import functools
import importlib.util
import os

import cv2
import gymnasium
import numpy as np
import pytest

import tfa_ext
from tfa_ext.environments import envpool_backend, loading

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("envpool"), reason="it has no wheel for this Python"
)
MAZE = "MiniGrid-Empty-5x5-v0"  # it has no chance in it
BACKEND = os.environ.get("MPLBACKEND")  # before any test has imported EnvPool


def play(env, actions):
    steps = [env.reset(), *map(env.step, actions)]
    return [step._asdict() for step in steps]


@pytest.mark.parametrize("limit", [None, 13])
def test_a_maze_is_the_same_step_for_step(load, limit):
    actions = np.random.default_rng(0).choice(7, (250, 3), p=[0.15, 0.2, 0.45, *[0.05] * 4])
    ours = load(MAZE, 3, 0, backend="envpool", max_episode_steps=limit)
    theirs = load(MAZE, 3, 0, env_kwargs={"max_steps": limit} if limit else None)
    assert ours.time_step_spec() == theirs.time_step_spec()
    assert ours.action_spec() == theirs.action_spec()
    ours, theirs = play(ours, actions), play(theirs, actions)
    for one, other in zip(ours, theirs, strict=True):
        reward = other.pop("reward")
        np.testing.assert_allclose(one.pop("reward"), reward, atol=1e-6)
        # A goal on the last step allowed pays 0.1, and EnvPool reports only the time limit.
        other["discount"] = np.where(np.isclose(reward, 0.1), 1, other["discount"])
        np.testing.assert_equal(one, other)
    last = np.concatenate([step["discount"][step["step_type"] == 2] for step in ours])
    assert set(last) == {0, 1}  # both goals and time limits were met


def test_a_stream_depends_only_on_the_seed_and_the_index(load):
    def views(count, seed, **options):
        env = load("MiniGrid-DoorKey-8x8-v0", count, seed, backend="envpool", **options)
        steps = play(env, np.ones((4, count), np.int32))
        return np.stack([step["observation"]["image"] for step in steps], 1)

    whole = views(5, 3)
    np.testing.assert_array_equal(whole[2:], views(3, 3, first_index=2, num_threads=1))
    assert (whole != views(5, 4)).any() and (whole != whole[0]).any()


def solvable_share(make):
    """Of 12 mazes, from their pictures: the agent and the goal must be on one side of the walls."""
    solvable = []
    with make(render_mode="rgb_array") as env:
        for seed in range(12):
            env.reset(seed=seed)
            tiles = env.render().reshape(25, 32, 25, 32, 3).swapaxes(1, 2)[:, :, 2:-2, 2:-2]
            is_wall = (tiles.min((2, 3, 4)) > 90) & (np.ptp(tiles, axis=(2, 3, 4)) < 5)
            sides = cv2.connectedComponents(np.uint8(~is_wall), connectivity=4)[1]
            red, green, _ = np.moveaxis(tiles[:, :, 14, 14] > 240, 2, 0)
            solvable.append(sides[red & ~green].item() == sides[green & ~red].item())
    return np.mean(solvable)


def test_it_still_draws_rooms_that_cannot_be_left():
    """This fails once EnvPool is mended, and the refusal can then go."""
    name = "MiniGrid-MultiRoom-N2-S4-v0"
    assert solvable_share(envpool_backend.Task(name, {})) < 1
    assert solvable_share(functools.partial(gymnasium.make, f"minigrid:{name}")) == 1


def test_continuous_actions_and_doom(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom leaves its settings in the working directory
    step = load("Pendulum-v1", 2, 0, backend="envpool").step(np.float32([[9], [-9]]))
    np.testing.assert_allclose(np.square(step.observation[:, :2]).sum(1), 1, atol=1e-5)
    np.ones((300, 300)) @ np.ones((300, 300))  # starts OpenBLAS's threads, which a fork must stop
    screens = load("MyWayHome-v1", 2, 0, backend="envpool").reset().observation
    assert screens.shape == (2, 84, 84, 4) and screens[..., 3].std() > 5


def test_the_users_plots_keep_their_backend(load):
    load(MAZE, 1, 0, backend="envpool")
    assert "envpool" not in os.environ.get("MPLCONFIGDIR", "")
    assert os.environ.get("MPLBACKEND") == BACKEND


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("MiniGrid-Emty-5x5-v0", {}, MAZE),
        ("MiniGrid-MultiRoom-N6-v0", {}, "no way to the goal"),
        ("Pong-v5", {}, "'gymnasium' for Atari"),
        (MAZE, {"env_kwargs": {"colour": 1}}, "some of EnvPool's settings"),
        (MAZE, {"wrappers": ["gymnasium.Wrapper"]}, "wrappers"),
    ],
)
def test_what_it_cannot_do_is_refused(load, name, options, words):
    with pytest.raises(tfa_ext.ConfigError, match=words):
        load(name, backend="envpool", **options)


def test_only_a_run_that_would_gain_is_told_and_once(capsys):
    for _ in range(2):
        tfa_ext.train_eval(env_name=MAZE, use_rnd=False, dry_run=True)
    assert capsys.readouterr().err.count("backend='envpool'") == 1
    assert not loading.inspect_environment(MAZE, backend="envpool").gains_from_envpool
    for name in ("CartPole-v1", "MiniGrid-MultiRoom-N6-v0"):
        assert not loading.inspect_environment(name).gains_from_envpool
