"""ACKTR's two trust regions."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from rollouts import CONTINUOUS, make_agent, random_rollout

import tfa_ext
from tfa_ext.learning import critic

pytestmark = pytest.mark.usefixtures("_without_xla")


def moved(agent, rollout):
    """The policy's mean KL and the values' mean squared change, worked out from the start."""
    policy, is_real = agent.collect_policy, ~rollout.is_boundary().numpy()
    is_real[:, -1] = False
    now = policy.forward(rollout.observation, rollout.step_type, ())[:2]
    (new, values), old = (np.asarray(x)[is_real] for x in now), rollout.policy_info
    (mean, log_std), (was, old_log_std) = (
        np.split(x, 2, 1) for x in (new, old["parameters"].numpy()[is_real])
    )
    terms = (np.exp(2 * old_log_std) + (was - mean) ** 2) / np.exp(2 * log_std)
    kl = (log_std - old_log_std + terms / 2 - 0.5).sum(1).mean()
    return kl, np.mean((values - old["values"].numpy()[is_real]) ** 2)


@pytest.mark.parametrize("shared", [False, True])
def test_a_critic_that_is_far_off_leaves_the_policy_its_region(shared):
    network = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(16,), shared=shared)
    agent = make_agent(
        tfa_ext.AcktrAgent,
        action=CONTINUOUS,
        network=network,
        optimizer=functools.partial(tfa_ext.Kfac, inverse_period=1, kl_clip=0.02),
        reward_transform="none",
        normalize_observations=False,
        advantage_floor=0.0,
        gamma=0.1,
    )
    for seed in range(3):
        rollout = random_rollout(agent, 16, 48, seed)
        rollout = rollout._replace(reward=200 + 30 * rollout.action[..., 0])
        metrics = agent.update(rollout)
        kl, change = moved(agent, rollout)
        assert 0.005 < kl < 0.015 and metrics["target_kl"] == np.float32(0.01)
        assert float(metrics["kl"]) == pytest.approx(kl, rel=0.01 if shared else 0.3)
        assert change > 0.01 and metrics["critic_steps"] > 1


def test_the_critic_stops_at_its_own_region_in_any_units():
    steps = []
    for unit in (1.0, 0.01):
        network = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(16,), value_gain=1e-6)
        agent = make_agent(
            tfa_ext.AcktrAgent,
            action=CONTINUOUS,
            network=network,
            reward_transform="none",
            normalize_observations=False,
            gamma=0.0,
            critic_epochs=20,
            critic_learning_rate=3e-3 * unit,
        )
        rollout = random_rollout(agent, 8, 32)
        metrics = agent.update(rollout._replace(reward=tf.fill([8, 33], unit)))
        assert 0.5 * moved(agent, rollout)[1] / unit**2 == pytest.approx(critic.VALUE_KL, rel=0.2)
        steps.append(metrics["critic_steps"])
    assert all(4 < each < 20 * critic.MINIBATCHES for each in steps)
