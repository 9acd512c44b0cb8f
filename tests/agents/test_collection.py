"""The rollout must hold exactly what the environment showed, with each frame stored once."""

import fault_envs  # noqa: F401
import numpy as np
import pytest
import tensorflow as tf

import tfa_ext
from tfa_ext.acting import frames, storage
from tfa_ext.acting.actor import Actor
from tfa_ext.acting.collector import Collector
from tfa_ext.state import size_in_bytes


class Recorded:
    def __init__(self, env):
        self._env, self.batch_size, self.steps = env, env.batch_size, []

    def reset(self):
        self.steps.append(self._env.reset())
        return self.steps[-1]

    def step(self, action):
        self.steps.append(self._env.step(action))
        return self.steps[-1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Pictures-v0", {"env_kwargs": {"shape": (40, 44, 3), "episode_length": 5}}),
        (
            "Pictures-v0",
            {
                "env_kwargs": {"shape": (40, 44, 3), "episode_length": 2},
                "preprocessing": tfa_ext.Preprocessing(grayscale=False, frame_stack=3),
            },
        ),
        ("CartPole-v1", {"preprocessing": tfa_ext.Preprocessing(frame_stack=2)}),
        ("PongNoFrameskip-v4", {"max_episode_steps": 6}),
    ],
)
def test_rollouts_replay_the_environment(name, options):
    raw = tfa_ext.load_environment(name, 3, 0, **options)
    agent = tfa_ext.RndPpoAgent(raw.time_step_spec(), raw.action_spec(), use_rnd=False)
    env, length, episodes = Recorded(raw), 13, []
    collector = Collector(env, agent.collect_data_spec, length)
    actor = Actor(agent.collect_policy, 3, use_xla=False)
    for rollout in range(3):
        experience, ended = collector.collect(actor)
        episodes += ended
        seen = tf.nest.map_structure(lambda *x: np.stack(x, 1), *env.steps[rollout * length :])
        stored = frames.gather_rows(experience.observation, tf.range(3 * (length + 1)))
        np.testing.assert_array_equal(
            stored.numpy().reshape(seen.observation.shape), seen.observation
        )
        for t in (0, 6, length):
            column = tfa_ext.Bonus.observations(experience, t)
            np.testing.assert_array_equal(column, seen.observation[:, t], strict=True)
        np.testing.assert_array_equal(experience.step_type, seen.step_type)
        np.testing.assert_array_equal(experience.next_step_type[:, :-1], seen.step_type[:, 1:])
        np.testing.assert_array_equal(experience.reward[:, :-1], seen.reward[:, 1:])
        np.testing.assert_array_equal(experience.discount[:, :-1], seen.discount[:, 1:])

    expected, totals = [], np.zeros((3, 2))
    for step in env.steps:
        totals += np.stack([step.reward, ~step.is_first()], 1)
        for b in np.flatnonzero(step.is_last()):
            expected.append(tuple(totals[b]))
            totals[b] = 0
    assert [each[:2] for each in episodes] == expected != []
    held = size_in_bytes(tf.nest.flatten(experience, expand_composites=True))
    assert held == pytest.approx(
        storage.rollout_bytes(agent.collect_data_spec, 3, length), rel=0.03
    )
    raw.close()
