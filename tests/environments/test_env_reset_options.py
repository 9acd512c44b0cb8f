"""`load_environment.reset_options`, however the environments are run."""

import gin
import gymnasium
import numpy as np
import pytest
from tf_agents.environments.test_envs import CountingEnv

import tfa_ext
from tfa_ext.environments import definition, identity
from tfa_ext.training import evaluation
from tfa_ext.training.settings import Settings


class Levels(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(9), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return int(options["levels"].pop()), {}

    def step(self, action):
        return 0, 0.0, True, False, {}


def batch(num_envs):
    return gymnasium.vector.SyncVectorEnv([Levels] * num_envs)


def wrapped_batch(num_envs):
    return gymnasium.wrappers.vector.ClipReward(batch(num_envs), 0, 1)


@pytest.mark.parametrize("env_name", [Levels, batch, wrapped_batch])
def test_every_reset_gets_them_anew(env_name, monkeypatch):
    monkeypatch.setenv("TFA_EXT_SECRET_LEVEL", "7")
    with tfa_ext.load_environment(env_name, 2, reset_options={"levels": ["{secret:LEVEL}"]}) as env:
        steps = [env.reset(), *(env.step(np.zeros(2, np.int32)) for _ in range(2))]
    assert [step.observation.tolist() for step in steps] == [[7, 7], [0, 0], [7, 7]]


def test_an_evaluation_replaces_some_and_they_are_part_of_the_task():
    gin.bind_parameter("load_environment.reset_options", {"low": -0.2, "high": 0.0})
    settings = Settings("unused", env_name="CartPole-v1", eval_env_reset_options={"high": -0.2})
    with tfa_ext.load_environment(**evaluation.environment_of(settings)) as env:
        assert env.reset().observation == pytest.approx(-0.2)
    task = identity.describe(definition.define("CartPole-v1", reset_options={"low": -0.2}))
    assert task["reset_options.low"] == "-0.2"


@pytest.mark.parametrize(
    ("env_name", "options", "message"),
    [
        ("CartPole-v1", [1], "a dict such as"),
        ("ALE/Pong-v5", {"level": 1}, "read no options"),
        (CountingEnv, {"level": 1}, "reset takes none"),
    ],
)
def test_options_that_would_be_ignored_are_refused(env_name, options, message):
    with pytest.raises(tfa_ext.ConfigError, match=message):
        tfa_ext.load_environment(env_name, reset_options=options)
