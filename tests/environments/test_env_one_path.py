"""However an environment is batched, it gives the same transitions and the same refusals."""

import functools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import vector
from own_envs import Generated

import tfa_ext
from tfa_ext.environments import loading

COUNT = 2
REFUSALS = {
    "late mask": "its first had none",
    "nan": "reward holds NaN",
    "text": "text that varies",
    "far": "less than float32 can show",
    "statistics": "keeps running statistics",
}


def make_one(traits):
    env = Generated(traits)
    if "picture" in traits:
        env = gymnasium.wrappers.FrameStackObservation(env, 3)
    return gymnasium.wrappers.NormalizeReward(env) if "statistics" in traits else env


def outcome(make, seed, **settings):
    """The specs and every step, or the refusal. Either of two workers may be first to refuse."""
    actions = np.random.default_rng(seed).integers([2, 3], size=(24, COUNT, 2))
    try:
        with tfa_ext.load_environment(make, COUNT, seed, **settings) as env:
            steps = [env.reset(), *((env.step(action), env.endings) for action in actions)]
            return repr(env.time_step_spec()), steps
    except (tfa_ext.ConfigError, tfa_ext.TrainingError) as error:
        return isinstance(error, ValueError), re.sub(r"Environment \d|= .*|\n.*", "", str(error))


@pytest.mark.parametrize(
    ("kind", "channels"), [(vector.SyncVectorEnv, 3), (vector.AsyncVectorEnv, 4)]
)
@pytest.mark.parametrize("wrap", [lambda batch: batch, vector.VectorWrapper])
def test_a_stored_run_on_a_batch_keeps_its_specs(load, kind, channels, wrap):
    """It had no masks from a method, and took a stack inside an async batch for three colours."""

    def make(num_envs):
        return wrap(kind([lambda: make_one(["method", "picture"])] * num_envs))

    stored = tfa_ext.Preprocessing(read_as={"VectorEnv": "numbers"})
    for loader in (load, loading.load_viewer):
        assert loader(make, preprocessing=stored).observation_spec().shape == (36, 40, channels)


@pytest.mark.parametrize(
    ("seed", "traits"), enumerate([["method"], ["info", "picture"], *([x] for x in REFUSALS)])
)
def test_every_way_of_batching_agrees(seed, traits):
    rng, one = np.random.default_rng(seed), functools.partial(make_one, traits)
    mode = list(vector.AutoresetMode)[rng.integers(3)]
    settings = [{"action_repeat": 2, "max_episode_steps": 1}, {"first_index": 3}, {}][min(seed, 2)]

    def batch(kind):
        return lambda num_envs: kind([one] * num_envs, autoreset_mode=mode)

    plain = outcome(one, seed, **settings)
    refusal = REFUSALS.get(traits[0])
    assert refusal in plain[1] if refusal else "action_mask" in plain[0]
    np.testing.assert_equal(outcome(one, seed, num_workers=1, **settings), plain)
    np.testing.assert_equal(outcome(batch(vector.SyncVectorEnv), seed, **settings), plain)
    np.testing.assert_equal(outcome(batch(vector.AsyncVectorEnv), seed, **settings), plain)

    # Inside a vector wrapper the batch stays whole, and its rows have other seeds.
    for kind in (vector.SyncVectorEnv, vector.AsyncVectorEnv):
        whole = batch(lambda *args, kind=kind, **kw: vector.VectorWrapper(kind(*args, **kw)))
        first, again = (outcome(whole, seed, **settings) for _ in range(2))
        np.testing.assert_equal(first, again)
        assert first[0] == plain[0] and (not refusal or refusal in first[1])
