"""The agents in programs that were written for stock PPO."""

import contextlib
import inspect
import itertools

import gin
import numpy as np
import pytest
import stock_loops
import tensorflow as tf
import tf_keras
from rollouts import (
    CONTINUOUS,
    DISCRETE,
    IMAGE,
    LAST,
    VECTOR,
    assert_same_update,
    make_agent,
    random_rollout,
    state_of,
)
from tf_agents.agents.ppo.ppo_agent import PPOAgent
from tf_agents.agents.ppo.ppo_clip_agent import PPOClipAgent
from tf_agents.specs import BoundedArraySpec, tensor_spec
from tf_agents.train.ppo_learner import PPOLearner
from tf_agents.trajectories import time_step as ts

import tfa_ext
from tfa_ext import ConfigError, RndPpoAgent, RndPpoClipAgent

without_xla = pytest.mark.usefixtures("_once_without_xla")
IN_HALVES = {"compute_value_and_advantage_in_train": False, "update_normalizers_in_train": False}


def drop_in(observation=VECTOR, seen=VECTOR, **keywords):
    tf_keras.utils.set_random_seed(0)
    networks = stock_loops.networks(*tensor_spec.from_spec((seen, DISCRETE)), (8,))
    keywords = networks | {"num_epochs": 1, "use_rnd": False} | keywords
    return RndPpoClipAgent(ts.time_step_spec(observation), DISCRETE, **keywords)


def weights_of(agent):
    return np.concatenate([x.numpy().ravel() for x in agent.network.trainable_weights])


def written(folder):
    return b"".join(file.read_bytes() for file in folder.glob("train/events*"))


@pytest.mark.parametrize(
    ("loop", "sizes"),
    [(stock_loops.with_driver, {"envs": 10}), (stock_loops.with_learner, {"length": 512})],
)
def test_the_stock_loops_learn(loop, sizes, tmp_path):
    updates = loop(RndPpoClipAgent, tmp_path, 11, sizes=(32,), rate=3e-3, **sizes)
    with contextlib.closing(updates):  # a random policy scores about 22
        assert any(score > 70 for _, score in itertools.islice(updates, 30))
    assert list(tmp_path.rglob("saved_model.pb"))


def test_rnd_ppo_trains_under_ppo_learner_and_writes_summaries(tmp_path):
    agent = make_agent(RndPpoAgent, use_rnd=False, num_epochs=1, num_minibatches=1)
    dataset = tf.data.Dataset.from_tensors((random_rollout(agent, 4, 6), ())).repeat
    parts = (str(tmp_path), agent.train_step_counter, agent, dataset, dataset, 1)
    with pytest.raises(ValueError, match="compute_value_and_advantage_in_train"):
        PPOLearner(*parts, minibatch_size=4, shuffle_buffer_size=4)
    learner = PPOLearner(*parts, summary_interval=1)
    stock_loops.KEPT.append(learner)
    learner.run()
    learner._generic_learner.train_summary_writer.flush()
    assert b"Losses/policy_loss" in written(tmp_path)
    assert state_of(agent)["normalizer/0/count"] == 4 * 6  # once, not also through the learner


@pytest.mark.parametrize(("use_gae", "use_td_lambda_return"), [(0, 0), (1, 0), (1, 1)])
@without_xla
def test_the_stock_keywords_give_the_textbook_losses(use_gae, use_td_lambda_return):
    agent = drop_in(
        use_gae=bool(use_gae),
        use_td_lambda_return=bool(use_td_lambda_return),
        lambda_value=0.6,
        discount_factor=0.8,
        value_pred_loss_coef=0.3,
        entropy_regularization=0.2,
        policy_l2_reg=0.01,
        value_function_l2_reg=0.03,
        normalize_rewards=False,
        normalize_advantages=False,
    )
    rollout = random_rollout(agent, 3, 7)
    x = tf.nest.map_structure(np.asarray, rollout)
    values, is_real = x.policy_info["values"][..., 0], x.step_type[:, :-1] != LAST

    def advantages(decay):
        result = np.zeros((3, 8))
        for b, t in itertools.product(range(3), reversed(range(7))):
            later = decay * result[b, t + 1] * (x.next_step_type[b, t] != LAST)
            ahead = 0.8 * x.discount[b, t] * (values[b, t + 1] + later)
            result[b, t] = x.reward[b, t] + ahead - values[b, t]
        return result[:, :-1][is_real]

    chances = tf.nn.softmax(x.policy_info["parameters"]).numpy()[:, :-1][is_real]
    actor, critic = (
        sum(np.square(w).sum() for w in net.trainable_weights if w.shape.rank == 2)
        for net in agent.network.members
    )
    expected = [
        -advantages(0.6 if use_gae else 1).mean(),
        0.3 * np.square(advantages(0.6 if use_td_lambda_return else 1)).mean(),
        0.01 * actor + 0.03 * critic,
        0.2 * (chances * np.log(chances)).sum(1).mean(),
    ]
    info = agent.loss(rollout)
    np.testing.assert_allclose([*info.extra[:4], info.loss], [*expected, sum(expected)], 1e-4)


@pytest.mark.parametrize("kind", [tf_keras.optimizers.SGD, tf_keras.optimizers.legacy.SGD])
@without_xla
def test_a_step_is_clipped_and_follows_the_users_learning_rate(kind, tmp_path):
    optimizer = kind(1.0)
    shown = {"debug_summaries": True, "summarize_grads_and_vars": True}
    agent = drop_in(optimizer=optimizer, gradient_clipping=0.01, **shown)
    optimizer.learning_rate.assign(0.5)
    before, writer = weights_of(agent), tf.summary.create_file_writer(str(tmp_path / "train"))
    with writer.as_default():
        agent.train(random_rollout(agent, 3, 7))
    assert np.linalg.norm(weights_of(agent) - before) == pytest.approx(0.005, rel=1e-3)
    for tag in (b"Losses/value_estimation_loss", b"value_predictions", b"Variables/0"):
        assert tag in written(tmp_path)


@without_xla
def test_the_l2_terms_reach_the_gradient_and_the_counter_counts_epochs():
    sgd = tf.compat.v1.train.GradientDescentOptimizer(0.5)
    agent = drop_in(optimizer=sgd, value_pred_loss_coef=0, value_function_l2_reg=0.1, num_epochs=2)
    kernel = agent.network.members[1].trainable_weights[0]
    before = kernel.numpy()
    agent.train(random_rollout(agent, 3, 7))
    np.testing.assert_allclose(kernel, before * 0.9**2, 1e-5)
    assert agent.train_step_counter == 2


@without_xla
def test_shuffled_steps_give_the_update_of_the_whole_rollout():
    whole, halves = (
        drop_in(optimizer=tf_keras.optimizers.SGD(0.1), use_rnd=True, use_gae=True, **keywords)
        for keywords in ({}, IN_HALVES)
    )
    before, rollout = state_of(whole), random_rollout(whole, 3, 7)
    whole.train(rollout)
    order = np.random.default_rng(0).permutation(3 * 8)
    steps = tf.nest.map_structure(
        lambda x: tf.gather(tf.reshape(x, [-1, 1, *x.shape[2:]]), order),
        halves.preprocess_sequence(rollout),
    )
    halves.train(steps)
    after = state_of(halves)
    assert_same_update({k: x for k, x in before.items() if "network" in k}, state_of(whole), after)
    assert (after["bonus/predictor/0"] != before["bonus/predictor/0"]).any()
    assert after["normalizer/0/count"] == 0
    halves.update_observation_normalizer(rollout.observation)
    mean = state_of(halves)["normalizer/0/mean"]
    np.testing.assert_allclose(mean, np.mean(rollout.observation, (0, 1)), 1e-5)


@without_xla
def test_a_splitter_masks_actions_and_hides_the_mask_from_the_networks():
    spec = {"state": VECTOR, "valid": BoundedArraySpec((3,), np.float32, 0, 1)}
    agent = drop_in(spec, observation_and_action_constraint_splitter=lambda x: tuple(x.values()))
    allowed = np.arange(60) % 3
    seen = {"state": tf.random.normal([60, 3]), "valid": tf.one_hot(allowed, 3)}
    agent.update_observation_normalizer(tf.nest.map_structure(lambda x: x[None], seen))
    for policy in (agent.policy, agent.collect_policy):
        np.testing.assert_array_equal(policy.action(ts.restart(seen, 60)).action, allowed)
    assert abs(agent.measure(random_rollout(agent, 3, 7), None, False)["kl"]) < 1e-5


def test_the_constructor_has_every_stock_keyword_with_its_default():
    ours = inspect.signature(RndPpoClipAgent.__init__).parameters
    theirs = inspect.signature(PPOClipAgent.__init__).parameters
    assert list(ours)[:22] == list(theirs)[:22]
    differing = {
        name for name in ours if name in theirs and ours[name].default != theirs[name].default
    }
    assert differing == {"importance_ratio_clipping", "reward_norm_clipping", "name"}
    missing = inspect.signature(PPOAgent.__init__).parameters.keys() - ours.keys()
    assert missing == {"train_step_counter"}  # which RndPpoAgent takes


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"initial_adaptive_kl_beta": 1.0}, "initial_adaptive_kl_beta.*target_kl"),
        ({"importance_ratio_clipping": 0.0}, "importance_ratio_clipping.*above 0"),
        ({"value_net": None}, "value_net"),
        ({"optimizer": "adam"}, "RndPpoClipAgent.optimizer"),
        ({"gamma": 0.9}, "gamma.*discount_factor"),
        ({"observation_and_action_constraint_splitter": lambda x: x}, "splitter.*the mask"),
        (IN_HALVES | {"imitation": tfa_ext.SelfImitation()}, "self-imitation.*whole rollouts"),
        (IN_HALVES | {"use_rnd": True, "bonus": tfa_ext.FirstVisitBonus()}, "this bonus"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keywords, words):
    with pytest.raises(ConfigError, match=words):
        drop_in(**keywords)


def test_gin_sets_the_stock_keywords_and_none_of_ours_is_overridden_unseen():
    gin.parse_config("RndPpoClipAgent.discount_factor = 0.5")
    assert drop_in().model.settings.gamma == 0.5
    gin.parse_config("RndPpoAgent.clip_ratio = 0.1")
    with pytest.raises(ConfigError, match="clip_ratio.*importance_ratio_clipping"):
        drop_in()


@without_xla
def test_new_lengths_need_no_new_graph_and_give_the_same_update():
    """The twin has a graph for each size, and so pads no chunk."""
    gin.parse_config("ActorCriticNetwork.hidden_sizes = (8,)")
    passes = {"num_epochs": 1, "num_minibatches": 2}
    agent, twin = (make_agent(tfa_ext.make_agent, **passes) for _ in range(2))
    before = state_of(agent)
    for length in (5, 11):
        rollout = random_rollout(agent, 4, length, seed=length)
        agent.train(rollout)
        twin.update(rollout)
    ours, theirs = state_of(agent), state_of(twin)
    assert_same_update(before, ours, theirs)
    counted = [name for name in ours if "rarity" in name or name.endswith(("count", "variance"))]
    for name in counted:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-4, err_msg=name)
    traces = agent.executor.trace_count()
    for length in (3, 7, 14):
        agent.train(random_rollout(agent, 4, length))
    assert agent.executor.trace_count() == traces


@pytest.mark.parametrize(
    ("observation", "action", "entropy"),
    [(VECTOR, DISCRETE, 0.005), (VECTOR, CONTINUOUS, 0.0), (IMAGE, DISCRETE, 0.01)],
)
def test_make_agent_reads_the_preset_for_the_specs(observation, action, entropy):
    gin.parse_config("RndPpoAgent.num_epochs = 2")
    before = gin.config_str()
    agent = make_agent(tfa_ext.make_agent, observation, action, gamma=0.5, use_rnd=False)
    settings = agent.model.settings
    assert (settings.entropy_coefficient, settings.num_epochs, settings.gamma) == (entropy, 2, 0.5)
    assert gin.config_str() == before
