"""Settings whose effect no learning test would show, and ACKTR's loss."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import LAST, compiles, make_agent, random_rollout, state_of, update
from test_returns import slow_episodic

import tfa_ext
from tfa_ext import AcktrAgent, RndPpoAgent

SMALL = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(5,), shared=True)


def make(agent_class=AcktrAgent, **options):
    agent = make_agent(agent_class, network=SMALL, normalize_observations=False, **options)
    compiles(agent, False)
    return agent


@pytest.mark.parametrize(("transform", "slow"), [("none", lambda x: x), ("sign", np.sign)])
def test_acktrs_loss_is_a2cs_on_the_transformed_rewards(transform, slow):
    options = {"gamma": 0.9, "entropy_coefficient": 0.3, "value_coefficient": 0.7}
    options |= {"gae_lambda": 1.0, "normalize_advantages": False, "critic_epochs": 0}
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
        update(agent, random_rollout(agent, 3, 7), progress)
        steps.append(state_of(agent)["network/0"] - before)
    assert steps[0].any()
    np.testing.assert_allclose(steps[1], share * steps[0], atol=1e-6)


def test_kl_clip_sizes_the_step():
    kfac = functools.partial(tfa_ext.Kfac, inverse_period=1, momentum=0.0, kl_clip=2e-4)
    agent = make(optimizer=kfac)
    updates = [update(agent, random_rollout(agent, 16, 16, seed)) for seed in range(9)]
    assert [each["target_kl"] for each in updates] == pytest.approx([1e-4] * 9)
    assert 5e-5 < np.median([each["kl"] for each in updates]) < 2e-4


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
    targets, _ = agent._targets(experience, None, None)
    assert targets.advantages.numpy()[:, :-1][real].std() == pytest.approx(deviation, rel=1e-3)


def test_value_clipping_takes_the_worse_of_two_errors_for_each_head():
    agent = make(RndPpoAgent, value_clipping=0.15, gamma=0.9, gae_lambda=0.7, use_rnd=False)
    experience = random_rollout(agent, 3, 7)
    for variable in agent.network.trainable_weights:
        variable.assign_add(tf.random.normal(variable.shape, stddev=0.1))
    old = experience.policy_info["values"].numpy()[..., 0]
    returns = slow_episodic(experience, old, 0.9, 0.7) + old[:, :-1]
    new = agent.network(experience.observation[:, :-1])[0][1].numpy()[..., 0]
    real = experience.step_type.numpy()[:, :-1] != LAST
    plain = ((new - returns) ** 2)[real]
    held = ((np.clip(new, old[:, :-1] - 0.15, old[:, :-1] + 0.15) - returns) ** 2)[real]
    assert (held > plain + 1e-3).any() and (held < plain - 1e-3).any()
    value_loss = float(agent.loss(experience).extra["value_loss"])
    assert value_loss == pytest.approx(np.maximum(plain, held).mean(), rel=1e-4)


@pytest.mark.parametrize("driver", ["python", "graph", "xla"])
def test_ppo_stops_before_the_first_step_past_its_target_kl(driver):
    def ppo(**options):
        sgd = tf_keras.optimizers.SGD(0.1)
        return make(RndPpoAgent, optimizer=sgd, use_rnd=False, num_minibatches=1, **options)

    # The slow answer: one step at a time on the whole rollout, measuring the KL after each.
    slow, kls, states = ppo(num_epochs=1), [], []
    experience = random_rollout(slow, 4, 9)
    for _ in range(4):
        update(slow, experience)
        kls.append(float(slow.loss(experience).extra["kl"]))
        states.append(state_of(slow))
    assert kls == sorted(kls)
    agent = ppo(num_epochs=9, target_kl=(kls[1] + kls[2]) / 2)
    compiles(agent, driver == "xla")
    if driver == "graph":
        metrics = tf.function(agent.train)(experience).extra
    else:
        metrics = update(agent, experience)
    assert metrics["gradient_steps"] == 3
    np.testing.assert_allclose(state_of(agent)["network/0"], states[2]["network/0"], atol=1e-6)


def test_a_schedule_trains_as_its_value_of_the_moment_does():
    def a2c(coefficient, **options):
        bonus = tfa_ext.FirstVisitBonus(coefficient=coefficient)
        return make(optimizer=tf_keras.optimizers.SGD(0.1), bonus=bonus, **options)

    schedules = {"entropy_schedule": [(0.2, 1), (0.6, 3)], "bonus_schedule": [(0, 1), (0.4, 0.25)]}
    scheduled = a2c(2.0, entropy_coefficient=0.2, **schedules)
    constant = a2c(0.5, entropy_coefficient=0.5)
    rollout = random_rollout(constant, 3, 7)
    metrics, _ = (update(each, rollout, 0.5) for each in (scheduled, constant))
    assert metrics["entropy_coefficient"] == pytest.approx(0.5)
    assert metrics["bonus_coefficient"] == pytest.approx(0.5)
    with pytest.raises(tfa_ext.ConfigError, match="knows no budget"):
        scheduled.train(random_rollout(a2c(1.0), 3, 7))
    assert state_of(scheduled).keys() == state_of(constant).keys()
    for name, value in state_of(constant).items():
        np.testing.assert_allclose(state_of(scheduled)[name], value, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "points", [0.1, "linear", [], [0, 1], [(0, 1), (1000, 0)], [(0.5, 1), (0.5, 0)], [(0, -1)]]
)
def test_a_schedule_that_is_none_is_refused_with_an_example(points):
    with pytest.raises(tfa_ext.ConfigError, match=r"entropy_schedule = .* such as \[\(0, 1\)"):
        make(entropy_schedule=points)


@pytest.mark.parametrize(
    ("algorithm", "bindings"),
    [
        ("acktr", ["AcktrAgent.bonus_schedule = [(0, 1), (1, 0)]"]),
        ("dqn", ["DqnAgent.value_range = (0, 100)"]),
        ("rnd", ["RndBonus.new_parts = False", "RndBonus.power = 1"]),
        (
            "dqn",
            ["DqnAgent.bonus = @FirstVisitBonus()", "FirstVisitBonus.extrinsic_coefficient = 3"],
        ),
    ],
)
def test_a_keyword_that_can_have_no_effect_is_refused(algorithm, bindings):
    with pytest.raises(tfa_ext.ConfigError, match=f"never uses {bindings[-1].split()[0]}"):
        tfa_ext.train_eval(
            algorithm=algorithm, env_name="CartPole-v1", gin_param=bindings, dry_run=True
        )


@pytest.mark.parametrize(
    ("keyword", "value", "wanted"),
    [
        ("num_epochs", 1.5, "a whole number of at least 1"),
        ("gamma", None, "a number of at least 0 and at most 1"),
        ("target_kl", 0, "a number above 0"),
        ("use_rnd", "False", "True or False"),
        ("reward_transform", "clip", "one of 'none', 'sign', 'scale'"),
    ],
)
def test_a_keyword_is_checked_under_its_gin_name(keyword, value, wanted):
    with pytest.raises(tfa_ext.ConfigError, match=f"RndPpoAgent.{keyword} = .* {wanted}"):
        make(RndPpoAgent, **{keyword: value})
