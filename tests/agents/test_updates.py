"""What an update computes, for both agents."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import (
    CONTINUOUS,
    DISCRETE,
    IMAGE,
    LAST,
    VECTOR,
    assert_same_update,
    compiles,
    make_agent,
    random_rollout,
    state_of,
    update,
)
from test_returns import slow_continuing, slow_episodic

import tfa_ext
from tfa_ext import AcktrAgent, RndBonus, RndPpoAgent

ONE_RAW_STEP = {"critic_epochs": 0, "reward_transform": "none", "normalize_advantages": False}
SMALL = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(16,))
RECURRENT = functools.partial(SMALL, recurrent=True, shared=True)


def ppo(**options):
    # Plain gradient descent, because Adam would hide an error in the gradient's size.
    options = {"num_epochs": 2, "num_minibatches": 3, "reward_transform": "scale"} | options
    sgd = tf_keras.optimizers.SGD(0.05)
    bonus = RndBonus(feature_size=8) if options.get("use_rnd", True) else None
    return make_agent(RndPpoAgent, optimizer=sgd, bonus=bonus, **options)


def acktr(network=SMALL, **options):
    kfac = functools.partial(tfa_ext.Kfac, inverse_period=1)
    return make_agent(AcktrAgent, optimizer=kfac, network=network, fisher_samples=20, **options)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(ppo, observation=IMAGE, network=SMALL),
        functools.partial(ppo, action=CONTINUOUS, network=RECURRENT, use_rnd=False),
        functools.partial(acktr, observation=IMAGE),
        functools.partial(acktr, action=CONTINUOUS, network=RECURRENT),
    ],
    ids=["ppo-pixels", "ppo-recurrent", "acktr-pixels", "acktr-recurrent"],
)
def test_neither_chunk_size_nor_who_drives_changes_an_update(make):
    """One is a single graph with small chunks. The other is driven from Python, or is XLA."""
    whole, chunked = make(chunk_size=1000), make(chunk_size=4)
    before = state_of(whole)
    experience = random_rollout(whole, 6, 7)
    update(whole, experience)
    tf.function(chunked.train)(experience)
    assert_same_update(before, state_of(whole), state_of(chunked), tolerance=0.01)
    assert whole.train_step_counter == chunked.train_step_counter == 1


def test_the_rnd_ppo_loss_matches_the_paper():
    agent = make_agent(RndPpoAgent, gamma=0.9, gae_lambda=0.8, normalize_advantages=False)
    experience = random_rollout(agent, 3, 7)
    for variable in agent.network.trainable_weights:  # so that some ratios are clipped
        variable.assign_add(tf.random.normal(variable.shape, stddev=0.1))
    agent.bonus.scaler.moments.variance.assign(4.0)
    before = state_of(agent)
    result = agent.loss(experience)
    for name, value in state_of(agent).items():
        np.testing.assert_array_equal(value, before[name])

    real = experience.step_type.numpy()[:, :-1] != LAST
    following = [np.clip(experience.observation.numpy()[:, 1:], -5, 5).reshape(-1, 3)]
    error = (agent.bonus.predictor(following) - agent.bonus.target(following)).numpy()
    bonus = np.pad((error**2).mean(-1).reshape(3, 7) / 2.0, [(0, 0), (0, 1)])
    old = experience.policy_info["values"].numpy()
    extrinsic = slow_episodic(experience, old[..., 0], 0.9, 0.8)
    intrinsic = slow_continuing(
        experience._replace(reward=tf.constant(bonus)), old[..., 1], 0.99, 0.8
    )
    advantage = 2 * extrinsic + intrinsic
    (logits, values), _ = agent.network(experience.observation)
    new_policy = tf.nn.softmax(logits).numpy()[:, :-1]
    old_policy = tf.nn.softmax(experience.policy_info["parameters"]).numpy()[:, :-1]
    ratio = np.take_along_axis(
        new_policy / old_policy, experience.action[:, :-1, None].numpy(), -1
    )[..., 0]
    surrogate = np.minimum(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage)
    squares = (values[:, :-1].numpy() - np.stack([extrinsic, intrinsic], -1) - old[:, :-1]) ** 2
    entropy = -(new_policy * np.log(new_policy)).sum(-1)
    expected = (-surrogate + 0.5 * squares.sum(-1) - 0.001 * entropy)[real].mean()
    assert float(result.loss) == pytest.approx(expected, rel=1e-4)
    assert (
        0
        < float(result.extra["clip_fraction"])
        == pytest.approx((abs(ratio - 1) > 0.2)[real].mean())
    )


def test_the_bonus_works_alone_and_fades_only_where_it_has_trained():
    source = make_agent(RndPpoAgent, use_rnd=False)
    bonus = RndBonus(learning_rate=3e-3, feature_size=16)
    bonus.build(VECTOR)
    target = [weight.numpy() for weight in bonus.target.weights]
    familiar = random_rollout(source, 4, 9)
    first = bonus.score(familiar)
    bonus.train(familiar, first, num_epochs=150)
    after = bonus.score(familiar, learn=False).raw.numpy()
    novel = bonus.score(familiar._replace(observation=familiar.observation - 9), learn=False)
    assert after.mean() < first.raw.numpy().mean() / 20
    assert novel.raw.numpy().mean() > 20 * after.mean()
    assert ((after == 0) == (familiar.step_type.numpy()[:, :-1] == LAST)).all()
    for weight, initial in zip(bonus.target.weights, target, strict=True):
        np.testing.assert_array_equal(weight, initial)


def test_the_bonus_sees_only_the_newest_frame_of_the_next_observation():
    agent = make_agent(RndPpoAgent, IMAGE, network=SMALL, bonus=RndBonus(feature_size=8))
    experience = random_rollout(agent, 1, 4)._replace(step_type=tf.ones([1, 5], tf.int32))
    agent.bonus.warm_up(experience)
    frames = experience.observation.numpy()
    frames[..., :3] = 0
    frames[0, 2, ..., 3] = 9
    scores = [
        agent.bonus.score(each, learn=False).raw.numpy()[0]
        for each in (experience, experience._replace(observation=tf.constant(frames)))
    ]
    assert list(scores[0] != scores[1]) == [False, True, False, False]


def test_plain_ppo_builds_nothing_of_rnd():
    agent = make_agent(RndPpoAgent, use_rnd=False)
    assert agent.bonus is None
    assert agent.collect_policy.info_spec["values"].shape == [1]
    assert not [name for name in agent.state_variables() if "bonus" in name]
    with pytest.raises(tfa_ext.ConfigError, match="leave the bonus out"):
        make_agent(RndPpoAgent, use_rnd=False, bonus=RndBonus())


def test_a_checkpoint_misses_no_variable():
    for agent in (ppo(), acktr(bonus=RndBonus(), reward_transform="scale")):
        stored = {id(variable) for variable in agent.state_variables().values()}
        derived = ("learning_rate", "current_learning_rate")  # set anew for every update
        missed = [v.name for v in agent.variables if id(v) not in stored]
        assert [name for name in missed if not any(word in name for word in derived)] == []


@pytest.mark.usefixtures("_once_without_xla")
def test_boundary_rows_enter_neither_the_gradient_nor_the_factors():
    clean, spoilt = (acktr(normalize_observations=False, critic_epochs=0) for _ in range(2))
    experience = random_rollout(clean, 4, 9)
    boundary = experience.is_boundary()
    assert boundary.numpy()[:, :-1].any()
    random_rollout(spoilt, 4, 9)  # uses up the same random numbers
    clean.train(experience)
    spoilt.train(
        experience._replace(
            observation=tf.where(boundary[..., None], 50.0, experience.observation),
            action=tf.where(boundary, 2 - experience.action, experience.action),
        )
    )
    for name, value in state_of(spoilt).items():
        np.testing.assert_allclose(value, state_of(clean)[name], atol=1e-6, err_msg=name)


@pytest.mark.usefixtures("_once_without_xla")
def test_a_joint_step_stays_near_the_trust_region_whatever_the_rewards():
    kfac = functools.partial(tfa_ext.Kfac, inverse_period=1, momentum=0.0, kl_clip=0.002)
    agent = make_agent(AcktrAgent, network=SMALL, optimizer=kfac, **ONE_RAW_STEP)
    for seed, scale in enumerate([1e3, 1e6, 1e12, 1e3]):
        experience = random_rollout(agent, 16, 16, seed)
        metrics = update(agent, experience._replace(reward=experience.reward * scale))
        assert metrics["predicted_kl"] == pytest.approx(0.001, rel=1e-3)
        assert metrics["target_kl"] == pytest.approx(0.001)
        assert 0.0005 < metrics["kl"] + metrics["value_kl"] < 0.002
    assert all(np.isfinite(value).all() for value in state_of(agent).values())


@pytest.mark.parametrize("agent_class", [RndPpoAgent, AcktrAgent])
def test_gradients_that_overflow_are_skipped_and_then_stop_the_run(agent_class):
    options = {"use_rnd": False} if agent_class is RndPpoAgent else {"reward_transform": "none"}
    agent = make_agent(agent_class, VECTOR, DISCRETE, network=SMALL, **options)
    compiles(agent, False)
    before = state_of(agent)
    experience = random_rollout(agent, 4, 8)
    experience = experience._replace(reward=tf.fill([4, 9], 3e38))
    with pytest.raises(tfa_ext.TrainingError, match="finite"):
        for _ in range(10):
            update(agent, experience)
    for name, value in state_of(agent).items():
        if name.startswith("network"):
            np.testing.assert_array_equal(value, before[name])
