"""Observation and action spaces, preprocessing and frame stacks."""

import gymnasium
import hypothesis
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies as st

from tfa_ext import errors, specs
from tfa_ext.environments import loading
from tfa_ext.environments.loading import Preprocessing
from tfa_ext.environments.spaces import stacking


class Shows(gymnasium.Env):
    """Always shows the same observation, and records the actions that it gets."""

    def __init__(self, space, observation=None, action_space=None, info=None):
        self.observation_space, self.action_space = space, action_space or spaces.Discrete(2)
        self._observation = space.sample() if observation is None else observation
        self._info, self.actions = info or {}, []

    def reset(self, *, seed=None, options=None):
        return self._observation, self._info

    def step(self, action):
        self.actions.append(action)
        return self._observation, 0.0, False, False, self._info


def first_observation(space, observation=None, **preprocessing):
    wanted = Preprocessing(**preprocessing)
    with loading.load_environment(lambda: Shows(space, observation), preprocessing=wanted) as env:
        return env.observation_spec(), env.reset().observation


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "high"), [(np.uint8, 255), (np.float32, 1), (np.float64, 255), (np.int64, 255)]
)
def test_every_image_format_gives_the_same_grey_frame(channels_first, dtype, high):
    rgb = np.random.default_rng(0).integers(256, size=(168, 252, 3))
    expected = (rgb @ [0.299, 0.587, 0.114]).reshape(84, 2, 84, 3).mean(axis=(1, 3))
    image = (rgb / (255 / high)).astype(dtype)
    image = image.transpose(2, 0, 1) if channels_first else image
    spec, observation = first_observation(spaces.Box(0, high, image.shape, dtype), image)
    assert specs.is_image(spec) and specs.stack_depth(spec) == 4
    assert (observation.shape, observation.dtype) == ((1, 84, 84, 4), np.uint8)
    assert not observation[..., :3].any()
    np.testing.assert_allclose(observation[0, ..., 3], expected, atol=1)


@pytest.mark.parametrize(
    ("space", "settings", "shape", "dtype"),
    [
        (spaces.Box(0, 255, (64, 200, 3), np.uint8), {}, (64, 84, 4), np.uint8),
        (spaces.Box(0, 1, (100, 100)), {}, (84, 84, 4), np.uint8),
        (spaces.Box(0, 1, (6, 90, 90)), {"frame_stack": 1}, (84, 84, 6), np.uint8),
        (spaces.Box(0, 1, (90, 99, 3)), {"size": None, "grayscale": False}, (90, 99, 12), np.uint8),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), {}, (7, 7, 3), np.uint8),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), {"frame_stack": 2}, (7, 7, 6), np.uint8),
        (spaces.Box(0, 1, (3, 10, 10)), {}, (10, 10, 3), np.float32),
        (spaces.Box(0, 1, (7, 7, 20)), {}, (7, 7, 20), np.float32),
        (spaces.Box(-np.inf, np.inf, (90, 90, 3)), {}, (90, 90, 3), np.float32),
        (spaces.Box(0, 9, (5,), np.int64), {}, (5,), np.float32),
        (spaces.Box(1, 2, (), np.float64), {"frame_stack": 3}, (3,), np.float32),
        (spaces.Discrete(3, start=4), {}, (), np.int64),
        (spaces.Discrete(3, start=4), {"frame_stack": 2}, (2,), np.int64),
        (spaces.MultiDiscrete([2, 5]), {"frame_stack": 2}, (4,), np.int64),
        (spaces.MultiBinary([2, 3]), {}, (2, 3), np.int64),
        (spaces.Box(0, 1, (40, 40)), {"read_as": {"*": "numbers"}}, (40, 40, 1), np.float32),
    ],
)
def test_shapes_and_types(space, settings, shape, dtype):
    spec, observation = first_observation(space, **settings)
    assert (spec.shape, spec.dtype) == (shape, dtype)
    assert spec.check_array(np.asarray(observation[0]))


def test_a_small_float_grid_keeps_its_values():
    grid = np.random.default_rng(0).random((3, 10, 12), np.float32)
    _, observation = first_observation(spaces.Box(0, 1, grid.shape), grid)
    np.testing.assert_array_equal(observation[0], grid.transpose(1, 2, 0))


def test_nests_keep_their_form_but_lose_their_text():
    inner = spaces.Tuple([spaces.Text(4), spaces.Discrete(3, start=-1)])
    vector = spaces.Box(0, 1, (2,))
    picture = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    space = spaces.Dict({"a": inner, "a_1": vector, "b_stack2": vector, "Eye/L": picture})
    spec, observation = first_observation(space)
    (category,) = spec["a"]
    assert (category.minimum, category.maximum) == (-1, 1)
    assert observation["Eye/L"].shape == (1, 40, 40, 4)
    leaves = [category, spec["a_1"], spec["b_stack2"], spec["Eye/L"]]
    assert [specs.stack_depth(leaf) for leaf in leaves] == [1, 1, 1, 4]
    assert len({leaf.name for leaf in leaves}) == 4


@hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
@hypothesis.given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(2, 5))
def test_a_stack_matches_a_list_of_frames(shape, depth):
    rng = np.random.default_rng(0)
    stack, history, results = stacking.FrameStack(depth), [[] for _ in range(shape[0])], []
    for time in range(12):
        frames = rng.integers(1, 256, shape, np.uint8)
        is_first = (rng.random(shape[0]) < 0.2) | (time == 0)
        for row, frame in enumerate(frames):
            history[row] = [*([0 * frame] * depth if is_first[row] else history[row]), frame]
        expected = [np.concatenate(row[-depth:], axis=-1) for row in history]
        results.append((stack.push(frames, is_first), expected))
    for actual, expected in results:  # Checked late, to show that no array is reused.
        np.testing.assert_array_equal(actual, expected)


def test_a_stack_keeps_the_last_step_and_restarts_on_the_first(load):
    kwargs = {"shape": (40, 40, 1), "episode_length": 2}
    env = load("fault_envs:Pictures-v0", seed=0, env_kwargs=kwargs)
    stacks = [env.reset().observation, *(env.step(np.array([0])).observation for _ in range(3))]
    assert [stack.any(axis=(0, 1, 2)).sum() for stack in stacks] == [1, 2, 3, 1]
    np.testing.assert_array_equal(stacks[2][..., :3], stacks[1][..., 1:])


def test_taxis_mask_comes_from_info(load):
    env, taxi = (
        load("Taxi", seed=0),
        gymnasium.make("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"),
    )
    for step in [env.reset(), *(env.step(np.array([action])) for action in (0, 2, 1, 3))]:
        expected = taxi.unwrapped.action_mask(step.observation["observation"][0])
        np.testing.assert_array_equal(step.observation[specs.ACTION_MASK][0], expected)


def test_a_mask_in_parts_is_joined_and_never_stacked(load):
    parts = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    space = spaces.Dict({"x": spaces.Box(0, 1, (1,)), "action_mask": parts})
    shown = {"x": [0.5], "action_mask": (np.array([True, False]), np.array([0, 1, 1]))}
    stacked = Preprocessing(frame_stack=2)
    env = load(lambda: Shows(space, shown, spaces.MultiDiscrete([2, 3])), preprocessing=stacked)
    observation = env.reset().observation
    np.testing.assert_equal(observation, {"x": [[0, 0.5]], "action_mask": [[1, 0, 0, 1, 1]]})
    assert observation["action_mask"].dtype == np.uint8


@pytest.mark.parametrize(
    ("space", "low", "high", "sent", "received"),
    [
        (spaces.Discrete(3, start=-1), -1, 1, -1, -1),
        (spaces.MultiDiscrete([2, 4], start=[1, 0]), [1, 0], [2, 3], [2, 3], [2, 3]),
        (spaces.MultiBinary(2), 0, 1, [1, 0], [1, 0]),
        (spaces.Box(-1, 2, (3,)), -1, 2, [-5, 0.5, 5], [-1, 0.5, 2]),
        (spaces.Box(0, 9, (2,), np.int64), 0, 9, [2.7, 11], [3, 9]),
    ],
)
def test_actions(load, space, low, high, sent, received):
    inner = Shows(spaces.Discrete(2), action_space=space)
    env = load(lambda: inner)
    spec = env.action_spec()
    assert spec.dtype == (np.float32 if isinstance(space, spaces.Box) else np.int32)
    np.testing.assert_equal([spec.minimum, spec.maximum], [low, high])
    env.reset()
    env.step(np.array([sent], spec.dtype))
    np.testing.assert_equal(inner.actions, [received])
    assert inner.actions[0] in space


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Shows(spaces.Sequence(spaces.Discrete(2))), "Sequence.*ObservationWrapper"),
        (lambda: Shows(spaces.Text(3)), "no numbers"),
        (lambda: Shows(spaces.Box(0, 1, (40, 40, 3, 4))), "frames in the first axis"),
        (lambda: Shows(spaces.Discrete(2), None, spaces.Text(2)), "Text.*ActionWrapper"),
        (lambda: Shows(spaces.Discrete(2), info={"action_mask": [1, 1, 1]}), "3 entries"),
    ],
)
def test_an_unsupported_space_is_refused_with_a_fix(make, message):
    with pytest.raises(errors.ConfigError, match=message):
        loading.load_environment(make)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("size", 84), ("size", (0, 84)), ("grayscale", "no"), ("frame_stack", 0)],
        *[("read_as", "x"), ("read_as", {"x": "picture"}), ("read_as", {"*": "nothing"})],
    ],
)
def test_bad_preprocessing_is_refused_by_name(name, value):
    with pytest.raises(errors.ConfigError) as caught:
        Preprocessing(**{name: value})
    assert caught.value.settings == (f"Preprocessing.{name}",)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"goal": (np.array([0, np.inf]), 0)}, r"observation\['goal'\]\[0\] holds an infinity"),
        ({"goal": (np.zeros(2), 7)}, r"observation\['goal'\]\[1\] holds 7, outside"),
        ({"goal": (None, 0)}, "is None"),
        ({"gaol": 0}, "is missing"),
    ],
)
def test_bad_data_names_its_field(observation, message):
    space = spaces.Dict({"goal": spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(2)])})
    with pytest.raises(errors.TrainingError, match=message):
        first_observation(space, observation)
