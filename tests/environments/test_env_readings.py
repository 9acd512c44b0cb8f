"""What conversion would erase is kept or refused, and `Preprocessing.read_as` says which."""

import ast
import re

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfa_ext
from tfa_ext.environments import loading
from tfa_ext.run_folder import migrations
from tfa_ext.run_folder.raw_frames import RawFrames

ANY = spaces.Box(-np.inf, np.inf, (2,), np.float64)
MAP = spaces.Box(0, 1, (40, 40), np.float32)


def showing(space, at):
    """An environment whose observation at step `t` is `at(t)`."""

    class Shows(gymnasium.Env):
        observation_space, action_space = space, spaces.Discrete(3)

        def reset(self, **options):
            self._time = 0
            return at(0), {}

        def step(self, action):
            self._time += 1
            return at(self._time), 0.0, False, False, {}

    return Shows


def seen(make, **preprocessing):
    wanted = tfa_ext.Preprocessing(**preprocessing)
    with tfa_ext.load_environment(make, 1, 0, preprocessing=wanted) as env:
        return [step.observation for step in [env.reset(), *(env.step([0]) for _ in range(12))]]


def advice(make):
    """The value of `read_as` that the refusal suggests."""
    with pytest.raises((tfa_ext.ConfigError, tfa_ext.TrainingError)) as caught:
        seen(make)
    return ast.literal_eval(re.search(r"read_as = ({.*?})", str(caught.value))[1])


def clock(t):
    return np.array([1.7e9 + t, 0.01 * t])


def faint(t):
    density = np.zeros((40, 40), np.float32)
    density[0, 0], density[t + 1, 5] = 1, 0.001
    return density


@pytest.mark.parametrize(
    ("space", "at"),
    [
        (ANY, clock),
        (ANY, lambda t: np.array([0, -5.4e6 + 0.01 * t])),
        (spaces.Box(0, 2**62, (2,), np.int64), lambda t: np.array([2**60 + 1001 * t, 3])),
        (MAP, faint),
        (MAP, lambda t: faint(t) / 2 + 0.25),
    ],
)
def test_changes_that_would_vanish_are_refused_with_a_setting_that_keeps_them(space, at):
    make = showing(space, at)
    kept = np.float64(seen(make, read_as=advice(make))).reshape(13, -1)
    truth = np.array([at(t) for t in range(13)]).reshape(13, -1)
    np.testing.assert_allclose(kept - kept[0], truth - truth[0], atol=1e-6)


@pytest.mark.parametrize(
    "at", [lambda t: [1e9 * (t + 1.1), 2e9], lambda t: [0.4 + 1e-12 * t, 1e5 + 2e-11 * (t % 2)]]
)
def test_large_changes_and_a_simulators_noise_are_only_rounded(at):
    np.testing.assert_array_equal(seen(showing(ANY, at)), np.float32([[at(t)] for t in range(13)]))


@pytest.mark.parametrize(
    ("space", "at", "reading"),
    [
        (MAP, faint, "numbers"),
        (spaces.Box(clock(0), clock(99), dtype=np.float64), clock, [1.7e9, 0]),
        (MAP, lambda t: np.linspace(0, 1, 1600).reshape(40, 40), None),
        (ANY, clock, None),
    ],
)
def test_a_reading_is_found_where_the_space_or_the_first_value_shows_it(space, at, reading):
    info = loading.inspect_environment(showing(space, at))
    assert info.layout.better_readings.get("observation") == reading


def test_a_new_run_takes_such_a_reading_and_so_does_its_saved_policy(capsys):
    make = showing(spaces.Box(clock(0), clock(99), dtype=np.float64), clock)
    tfa_ext.train_eval(env_name=make, use_rnd=False, dry_run=True)
    assert "less its origin" in capsys.readouterr().out
    wanted = tfa_ext.Preprocessing(read_as={"observation": [1.7e9, 0]})
    raw = RawFrames(loading.inspect_environment(make, preprocessing=wanted))
    assert raw.does_anything and raw.specs[0].dtype == tf.float64
    converted, _ = raw.before(lambda x, state: (x, state))(tf.constant([clock(3)]), [])
    np.testing.assert_allclose(converted, [[3, 0.03]], rtol=1e-6)


def test_a_field_like_a_mask_must_be_said_to_be_one_or_not():
    space = spaces.Dict(mask=spaces.MultiBinary(3), x=spaces.Discrete(2))
    make = showing(space, lambda t: {"mask": np.int8([1, 0, 1]), "x": 0})
    masked = seen(make, read_as=advice(make))[0]
    np.testing.assert_equal(masked, {"action_mask": [[1, 0, 1]], "x": [0]})
    assert seen(make, read_as={"mask": "numbers"})[0].keys() == {"mask", "x"}
    assert seen(make, read_as={"mask": "nothing"})[0].keys() == {"x"}


def test_text_that_varies_must_be_left_out_by_name():
    space = spaces.Dict(said=spaces.Tuple([spaces.Text(9)]), x=spaces.Discrete(2))
    make = showing(space, lambda t: {"said": ("left" if t < 5 else "right",), "x": 0})
    assert advice(make) == {"said/0": "nothing"}
    assert seen(make, read_as=advice(make))[-1].keys() == {"x"}


@pytest.mark.parametrize("maze", ["KeyCorridorS3R1", "UnlockPickup", "ObstructedMaze-1Dl"])
def test_a_mission_that_tells_nothing_new_is_left_out(load, maze):
    assert load(f"MiniGrid-{maze}-v0", 8, 0).reset().observation.keys() == {"image", "direction"}


def test_a_mission_that_names_the_goal_is_refused(load):
    with pytest.raises(tfa_ext.TrainingError, match="'mission'. is text that varies"):
        load("MiniGrid-GoToDoor-5x5-v0", 8, 0).reset()


def test_a_large_map_of_codes_is_categories():
    codes = np.random.default_rng(0).integers(3, size=(48, 48), dtype=np.uint8)
    tight, loose = (
        showing(spaces.Box(0, high, codes.shape, np.uint8), lambda t: codes) for high in (2, 255)
    )
    first = seen(tight, grid_categories=(3,))[0]
    assert first.dtype == np.int64 and (first[0, ..., 0] == codes).all()
    with pytest.raises(tfa_ext.ConfigError, match="taken for an image"):
        seen(loose, grid_categories=(3,))
    assert (seen(loose, grid_categories=(3,), read_as={"*": "numbers"})[0] == first).all()


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        ({"gaol": "nothing"}, "keys among .*'goal'"),
        ({"goal": "image"}, "at least 36 pixels"),
        ({"goal": [1, 2, 3]}, r"numbers of shape \(2,\)"),
        ({"goal": [1, "far"]}, "origin is one number"),
        ({"x": 5}, "only for a Box"),
        ({"goal": "action_mask", "x": "action_mask"}, "one field as the mask"),
    ],
)
def test_a_reading_that_does_not_fit_is_refused(readings, words):
    make = showing(spaces.Dict(goal=ANY, x=spaces.Discrete(2)), lambda t: {"goal": [0, 0], "x": 0})
    with pytest.raises(tfa_ext.ConfigError, match=words):
        seen(make, read_as=readings)


def test_a_stored_runs_switches_become_readings():
    upgraded = migrations.upgrade_settings({"Preprocessing.size": "None"}, 1)
    assert upgraded.keys() == {f"Preprocessing.{x}" for x in ("size", "grid_categories", "read_as")}
    assert upgraded["Preprocessing.grid_categories"] == "()"
    readings = {"*": "frame", "VectorEnv": "numbers", "action_masks()": "nothing"}
    assert upgraded["Preprocessing.read_as"] == repr(readings)


def test_what_is_called_an_image_is_clipped():
    too_bright = showing(MAP, lambda t: np.full((40, 40), 3.0))
    assert (seen(too_bright, read_as={"observation": "image"})[-1] == 255).all()
