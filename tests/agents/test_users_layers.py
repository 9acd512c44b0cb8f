"""Encoders that users bring, and observations that networks find hard."""

import functools

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import make_agent, random_rollout
from tf_agents.specs import BoundedArraySpec
from tf_agents.trajectories import time_step as ts

import tfa_ext

pytestmark = pytest.mark.usefixtures("_without_xla")
layers = tf_keras.layers
AGENTS = {
    "ActorCriticNetwork": functools.partial(tfa_ext.RndPpoAgent, use_rnd=False),
    "DqnNetwork": functools.partial(tfa_ext.DqnAgent, target_period=1),
    "WorldModel": functools.partial(
        tfa_ext.EfficientZeroAgent, target_period=1, unroll_steps=1, n_steps=2, reanalysis=0.0
    ),
}


def windows(agent, count=8):
    agent._collect_policy = agent.warm_up_policy  # which makes a rollout without searching
    return random_rollout(agent, count, agent.train_sequence_length - 1)


@pytest.mark.parametrize("network", AGENTS)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_keras_3_layer_is_refused(network, is_nested):
    class Outer(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = keras.layers.Dense(5)

        def call(self, x):
            return self.inner(x)

    gin.bind_parameter(f"{network}.encoder_fn", Outer if is_nested else lambda: Outer().inner)
    with pytest.raises(tfa_ext.ConfigError, match="`import keras` gives Keras 3"):
        make_agent(AGENTS[network])


@pytest.mark.parametrize("network", ["DqnNetwork", "WorldModel"])
def test_frozen_and_batch_norm_weights_reach_their_places_in_the_target(network):
    def encoder():
        parts = [layers.Dense(3, trainable=False), layers.BatchNormalization(), layers.Dense(3)]
        made.append(tf_keras.Sequential(parts))
        return made[-1]

    made = []
    gin.bind_parameter(f"{network}.encoder_fn", encoder)
    agent = make_agent(AGENTS[network])
    frozen = made[0].layers[0].kernel.numpy()
    agent.train(windows(agent))
    agent.initialize()
    np.testing.assert_array_equal(made[0].layers[0].kernel, frozen)
    assert made[0].layers[1].moving_variance.numpy().tolist() != [1, 1, 1]
    for ours, theirs in zip(made[0].layers, made[1].layers, strict=True):
        np.testing.assert_equal(theirs.get_weights(), ours.get_weights())


def test_an_encoder_that_the_target_would_share_is_refused():
    shared = layers.Dense(3)
    gin.bind_parameter("DqnNetwork.encoder_fn", lambda: shared)
    with pytest.raises(tfa_ext.ConfigError, match="a new layer in each call"):
        make_agent(tfa_ext.DqnAgent)


@pytest.mark.parametrize("constant", [5.5, 0.0, -4000.0])
def test_a_field_that_never_varied_counts_in_its_own_size(constant):
    agent = make_agent(tfa_ext.RndPpoAgent)
    rollout = random_rollout(agent, 4, 20)
    seen = rollout.observation.numpy() * np.float32([1e-3, 1, 0]) + np.float32([0, 0, constant])
    rollout = rollout._replace(observation=tf.constant(seen))
    agent.model.observe(rollout)
    agent.bonus.warm_up(rollout)
    moved = seen[:, :-1].reshape(-1, 3) + np.float32([0, 0, 0.002 * max(1, abs(constant))])
    given = agent.model.inputs(moved).numpy()
    np.testing.assert_allclose(given[:, 2], 0.002, rtol=0.01)
    np.testing.assert_allclose(given[:, :2].std(0), 1, rtol=0.01)
    assert (agent.bonus.normalizer([moved])[0].numpy()[:, 2] == 5).all()  # to a bonus it is news


@pytest.mark.parametrize("layer_norm", [False, True])
def test_dqn_learns_from_an_observation_that_never_changes(layer_norm):
    gin.bind_parameter("DqnNetwork.layer_norm", layer_norm)
    agent = make_agent(tfa_ext.DqnAgent)
    steps = windows(agent)
    before = [layer.bias.numpy() for layer in agent.network._dense]
    agent.train(steps._replace(observation=tf.ones_like(steps.observation)))
    for layer, bias in zip(agent.network._dense, before, strict=True):
        assert (layer.bias.numpy() != bias).any()


@pytest.mark.parametrize(
    ("network", "options", "setting"),
    [
        ("DqnNetwork", {"head": "categorical"}, "DqnAgent.value_range"),
        ("WorldModel", {}, "WorldModel.support"),
    ],
)
def test_returns_beyond_the_range_stop_training_unless_they_may_be_clipped(
    network, options, setting
):
    agent = make_agent(AGENTS[network], **options)
    steps = windows(agent)
    agent.train(steps)
    steps = steps._replace(reward=1e4 * steps.reward)
    with pytest.raises(tfa_ext.TrainingError, match=f"beyond {setting}"):
        agent.train(steps)
    agent.model.settings.clip_returns = True
    assert agent.train(steps).extra["clipped_values"] > 0.5


def test_a_masked_search_needs_no_op_that_tensorflow_lite_lacks():
    seen = {
        "action_mask": BoundedArraySpec((3,), np.uint8, 0, 1),
        "x": BoundedArraySpec((2,), np.float32, -1, 1),
    }
    agent = make_agent(AGENTS["WorldModel"], seen, num_simulations=2)
    given = {"action_mask": tf.constant([[0, 0, 1]], tf.uint8), "x": tf.ones([1, 2])}
    act = tf.function(lambda x: agent.policy.action(ts.restart(x, 1)).action)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [act.get_concrete_function(given)], agent.network
    )
    assert converter.convert() and act(given) == 2
