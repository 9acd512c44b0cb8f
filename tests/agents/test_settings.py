"""Settings whose effect no learning test would show, and ACKTR's loss."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import LAST, make_agent, random_rollout, state_of
from test_returns import slow_episodic

import tfa_ext
from tfa_ext import AcktrAgent, RndPpoAgent

SMALL = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(5,), shared=True)


def make(agent_class=AcktrAgent, **options):
    agent = make_agent(agent_class, network=SMALL, normalize_observations=False, **options)
    agent.executor.suits_xla = False
    return agent


@pytest.mark.parametrize(("transform", "slow"), [("none", lambda x: x), ("sign", np.sign)])
def test_acktrs_loss_is_a2cs_on_the_transformed_rewards(transform, slow):
    options = {"gamma": 0.9, "entropy_coefficient": 0.3, "value_coefficient": 0.7}
    agent = make(reward_transform=transform, **options)
    experience = random_rollout(agent, 3, 7)
    for variable in agent.network.trainable_weights:
        variable.assign_add(tf.random.normal(variable.shape, stddev=0.3))
    old = experience.policy_info["values"].numpy()[..., 0]
    transformed = experience._replace(reward=tf.constant(slow(experience.reward)))
    advantage = slow_episodic(transformed, old, 0.9, 1.0)
    (logits, values), _ = agent.network(experience.observation[:, :-1])
    logs = tf.nn.log_softmax(logits).numpy()
    taken = np.take_along_axis(logs, experience.action[:, :-1, None].numpy(), -1)[..., 0]
    errors = values.numpy()[..., 0] - advantage - old[:, :-1]
    expected = -advantage * taken + 0.7 * errors**2 + 0.3 * (np.exp(logs) * logs).sum(-1)
    real = experience.step_type.numpy()[:, :-1] != LAST
    assert float(agent.loss(experience).loss) == pytest.approx(expected[real].mean(), rel=1e-4)


@pytest.mark.parametrize(("anneal", "share"), [(True, 0.25), (False, 1.0)])
def test_annealing_shrinks_a_step_by_the_budget_spent(anneal, share):
    steps = []
    for progress in (0.0, 0.75):
        agent = make(optimizer=tf_keras.optimizers.SGD(0.1), anneal_learning_rate=anneal)
        before = state_of(agent)["network/0"]
        agent.update(random_rollout(agent, 3, 7), progress)
        steps.append(state_of(agent)["network/0"] - before)
    assert steps[0].any()
    np.testing.assert_allclose(steps[1], share * steps[0], atol=1e-6)


def test_target_kl_lowers_the_rate_until_the_kl_obeys():
    kfac = functools.partial(tfa_ext.Kfac, inverse_period=1, momentum=0.0, kl_clip=1e3)
    agent, rates = make(optimizer=kfac, target_kl=1e-5), [0.25]
    for seed in range(25):
        metrics = agent.update(random_rollout(agent, 8, 8, seed))
        assert metrics["learning_rate"] == pytest.approx(rates[-1], rel=1e-4)
        factor = 1 / 1.5 if metrics["kl"] > 2e-5 else 1.5 if metrics["kl"] < 5e-6 else 1
        rates.append(min(0.25, rates[-1] * factor))
    assert rates[-1] < 0.05 and metrics["kl"] < 2e-4


@pytest.mark.parametrize(("noise", "deviation"), [(1e-3, 5e-4), (30.0, 1.0)])
def test_advantages_that_are_only_noise_are_not_scaled_up(noise, deviation):
    """Every step pays 1 and the critic knows it, up to `noise`."""
    agent = make(RndPpoAgent, use_rnd=False, gamma=0.0)
    experience = random_rollout(agent, 4, 9)
    real = experience.step_type.numpy()[:, :-1] != LAST
    errors = np.random.default_rng(0).normal(size=(4, 10))
    errors *= noise / errors[:, :-1][real].std()
    info = experience.policy_info | {"values": tf.constant(1 + errors[..., None], tf.float32)}
    experience = experience._replace(reward=tf.ones([4, 10]), policy_info=info)
    targets, _ = agent._make_targets(experience, None, None)
    assert targets.advantages.numpy()[:, :-1][real].std() == pytest.approx(deviation, rel=1e-3)
