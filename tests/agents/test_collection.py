"""The rollout must hold exactly what the environment showed, with each frame stored once."""

import fault_envs  # noqa: F401
import numpy as np
import pytest
import tensorflow as tf

import tfa_ext
from tfa_ext.acting import frames, storage
from tfa_ext.acting.collector import Collector
from tfa_ext.state import size_in_bytes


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
        (
            "Pong-v4",
            {"max_episode_steps": 6, "preprocessing": tfa_ext.Preprocessing(frame_stack=1)},
        ),
    ],
)
@pytest.mark.parametrize(("sizes", "length"), [((3,), 13), ((1, 2), 1)])
def test_rollouts_replay_the_environment(name, options, sizes, length):
    """`raw` stacks its own frames, and gets the actions that the groups got."""
    raw = tfa_ext.load_environment(name, 3, 0, **options)
    groups = [
        tfa_ext.load_environment(name, size, 0, first_index=first, **options)
        for first, size in zip((0, 1), sizes, strict=False)
    ]
    agent = tfa_ext.RndPpoAgent(raw.time_step_spec(), raw.action_spec(), use_rnd=False)
    collector, steps, episodes = (
        Collector(groups, agent.collect_data_spec, length),
        [raw.reset()],
        [],
    )
    collector.start(agent.collect_policy)
    for rollout in range(39 // length):
        experience, ended = collector.collect()
        episodes += ended
        steps += map(raw.step, experience.action.numpy().T[:-1])
        seen = tf.nest.map_structure(lambda *x: np.stack(x, 1), *steps[rollout * length :])
        values = agent.collect_policy.distribution(seen).info["values"]
        np.testing.assert_allclose(experience.policy_info["values"], values, atol=1e-4)
        stored = frames.gather_rows(experience.observation, tf.range(3 * (length + 1)))
        np.testing.assert_array_equal(
            stored.numpy().reshape(seen.observation.shape), seen.observation
        )
        for t in (0, 1, length):
            column = tfa_ext.Bonus.observations(experience, t)
            np.testing.assert_array_equal(column, seen.observation[:, t], strict=True)
        np.testing.assert_array_equal(experience.step_type, seen.step_type)
        np.testing.assert_array_equal(experience.next_step_type[:, :-1], seen.step_type[:, 1:])
        np.testing.assert_array_equal(experience.reward[:, :-1], seen.reward[:, 1:])
        np.testing.assert_array_equal(experience.discount[:, :-1], seen.discount[:, 1:])

    expected, totals = [], np.zeros((3, 2))
    for step in steps:
        totals += np.stack([step.reward, ~step.is_first()], 1)
        for b in np.flatnonzero(step.is_last()):
            expected.append(tuple(totals[b]))
            totals[b] = 0
    assert [each[:2] for each in episodes] == expected != []
    held = size_in_bytes(tf.nest.flatten(experience, expand_composites=True))
    assert held == pytest.approx(
        storage.rollout_bytes(agent.collect_data_spec, 3, length), rel=0.03
    )
    for env in (raw, *groups):
        env.close()
