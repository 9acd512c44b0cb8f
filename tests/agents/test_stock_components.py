"""The agents among TF-Agents' own networks, savers and Learner.

`test_notebooks.py` has them learn under a stock driver and buffer.
"""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import (
    CONTINUOUS,
    DISCRETE,
    IMAGE,
    VECTOR,
    assert_same_update,
    compiles,
    make_agent,
    random_rollout,
    state_of,
)
from tf_agents.networks import (
    actor_distribution_network,
    actor_distribution_rnn_network,
    value_network,
    value_rnn_network,
)
from tf_agents.policies import policy_saver
from tf_agents.train import learner
from tf_agents.trajectories import time_step as ts
from tf_agents.utils import common

import tfa_ext
from tfa_ext import AcktrAgent, RndPpoAgent

pytestmark = pytest.mark.usefixtures("_without_xla")
both_agents = pytest.mark.parametrize("agent_class", [RndPpoAgent, AcktrAgent])


@both_agents
def test_trains_under_learner_with_unknown_sizes(agent_class, tmp_path):
    """One graph takes two shapes, and makes the updates that a twin makes on known sizes."""
    small = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(8,), shared=True)
    agent, twin = (make_agent(agent_class, action=CONTINUOUS, network=small) for _ in range(2))
    before = state_of(agent)
    rollouts = [random_rollout(agent, *shape) for shape in ((4, 6), (7, 9))]
    spec = tf.nest.map_structure(
        lambda leaf: tf.TensorSpec([None, None, *leaf.shape[2:]], leaf.dtype), rollouts[0]
    )
    dataset = tf.data.Dataset.from_generator(lambda: rollouts, output_signature=spec)
    stock = learner.Learner(str(tmp_path), agent.train_step_counter, agent)
    assert np.isfinite(stock.run(2, iter(dataset.map(lambda x: (x, ())))).loss)
    assert agent.train_step_counter == 2
    compiles(twin, False)
    for rollout in rollouts:
        twin.update(rollout)
    assert_same_update(before, state_of(twin), state_of(agent), tolerance=0.02)


def test_stock_checkpointer_and_policy_saver(tmp_path):
    agent = make_agent(RndPpoAgent)
    experience = random_rollout(agent, 4, 6)
    agent.train(experience)
    common.Checkpointer(str(tmp_path / "ckpt"), agent=agent).save(1)
    other = make_agent(RndPpoAgent, seed=1)
    common.Checkpointer(str(tmp_path / "ckpt"), agent=other)
    for name, value in state_of(other).items():
        if not name.startswith("bonus/rarity"):  # the paper's bonus only logs what it counts
            np.testing.assert_array_equal(value, state_of(agent)[name], err_msg=name)

    step = tfa_ext.load_environment("Pendulum-v1", 9, seed=0).reset()
    for name, policy in (("collect", agent.collect_policy), ("greedy", agent.policy)):
        policy_saver.PolicySaver(policy).save(str(tmp_path / name))
    loaded = tf.saved_model.load(str(tmp_path / "greedy"))
    np.testing.assert_array_equal(loaded.action(step).action, agent.policy.action(step).action)


@pytest.mark.parametrize(
    ("agent_class", "observation", "action", "recurrent"),
    [
        (RndPpoAgent, IMAGE, DISCRETE, False),
        (RndPpoAgent, VECTOR, DISCRETE, True),
        (AcktrAgent, VECTOR, CONTINUOUS, False),
    ],
)
def test_stock_networks_train(agent_class, observation, action, recurrent):
    if recurrent:
        sizes = {"input_fc_layer_params": (8,), "lstm_size": (8,), "output_fc_layer_params": None}
        actor = actor_distribution_rnn_network.ActorDistributionRnnNetwork
        critic = value_rnn_network.ValueRnnNetwork
    else:
        sizes = {"fc_layer_params": (8,), "activation_fn": tf.tanh}
        if observation is IMAGE:
            sizes["conv_layer_params"] = [(4, 8, 8)]
            sizes["preprocessing_layers"] = tf_keras.layers.Rescaling(1 / 255)
        actor = actor_distribution_network.ActorDistributionNetwork
        critic = value_network.ValueNetwork
    pair = tfa_ext.NetworkPair(
        functools.partial(actor, **sizes), functools.partial(critic, **sizes)
    )
    agent = make_agent(agent_class, observation, action, network=pair)
    before = [weight.numpy() for weight in agent.network.trainable_weights]
    experience = random_rollout(agent, 4, 6)
    assert abs(agent.loss(experience).extra["kl"]) < 1e-5  # training sees what collection saw
    tf.function(agent.train)(experience)
    for weight, initial in zip(agent.network.trainable_weights, before, strict=True):
        assert (weight.numpy() != initial).any(), weight.name


def test_each_copy_of_a_saved_collect_policy_draws_noise_of_its_own(tmp_path):
    policy, draws = make_agent(tfa_ext.RndPpoAgent, use_rnd=False).collect_policy, set()
    tf.random.set_seed(None)
    saver = policy_saver.PolicySaver(policy)
    saver.save(str(tmp_path / "policy"))
    for _ in range(2):
        copy = tf.saved_model.load(str(tmp_path / "policy"))
        draws.add(tuple(copy.action(ts.restart(tf.zeros([64, 3]), 64)).action.numpy()))
    assert len(draws) == 2
