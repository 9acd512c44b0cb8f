"""An environment that stacks its own frames is not stacked again."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from tfa_ext.environments import loading
from tfa_ext.run_folder.raw_frames import RawFrames


class Clock(gymnasium.Env):
    """Every pixel of step t is 10 t."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        self._frame = np.zeros(self.observation_space.shape, np.uint8)
        return self._frame, {}

    def step(self, action):
        self._frame = self._frame + 10
        return self._frame, 0.0, False, False, {}


def settings(shape, count):
    stacking = (gymnasium.wrappers.FrameStackObservation, {"stack_size": count})
    return {"env_kwargs": {"shape": shape}, "wrappers": [stacking] if count else []}


@pytest.mark.parametrize(
    ("shape", "count", "expected"),
    [
        ((40, 48), 3, [20, 30, 40]),  # not three colours
        ((40, 48), 6, [0, 0, 10, 20, 30, 40]),
        ((40, 48, 3), 2, [30, 40]),
        ((3, 40, 48), 2, [30, 40]),
        ((4, 40, 48), 0, [40] * 4),
        ((3, 40, 48), 0, [10, 20, 30, 40]),  # a picture, which we stack
    ],
)
def test_each_frame_is_one_channel(load, shape, count, expected):
    env = load(Clock, **settings(shape, count))
    env.reset()
    *_, step = (env.step([0]) for _ in range(4))
    assert step.observation.shape == (1, 40, 48, len(expected))
    assert step.observation[0, 7, 9].tolist() == expected


def test_the_saved_policy_converts_a_stack_alike():
    info = loading.inspect_environment(Clock, **settings((90, 48, 3), 2))
    raw = np.random.default_rng(0).integers(256, size=(3, 2, 90, 48, 3), dtype=np.uint8)
    converted, _ = RawFrames(info).before(lambda x, state: (x, state))(tf.constant(raw), [])
    np.testing.assert_allclose(np.int64(converted), info.layout.leaves[0].read(raw, []), atol=1)


@pytest.mark.parametrize(("reading", "channels"), [("frame", 16), ("image", 4)])
def test_only_what_is_called_a_frame_is_stacked_again(load, reading, channels):
    as_stored = loading.Preprocessing(read_as={"*": reading})
    env = load(Clock, preprocessing=as_stored, **settings((40, 48), 4))
    assert env.observation_spec().shape == (40, 48, channels)
