"""Standardised pixels, and fields of unequal sizes."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import IMAGE, VECTOR, make_agent, random_rollout, state_of
from tf_agents.specs import BoundedTensorSpec

import tfa_ext
from tfa_ext.acting.frames import StackedFrames
from tfa_ext.networks import convolution, encoder

pytestmark = pytest.mark.usefixtures("_without_xla")
DENSE = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(8,), conv_layers=())


@pytest.mark.parametrize("agent_class", [tfa_ext.RndPpoAgent, tfa_ext.AcktrAgent])
def test_the_network_sees_pooled_pixels_standardised_with_a_floor(agent_class):
    pixels = tfa_ext.StandardizedPixels(pool=2, frames=3, floor=6.0)
    options = {"use_rnd": False} if agent_class is tfa_ext.RndPpoAgent else {}
    agent = make_agent(agent_class, IMAGE, network=DENSE, pixels=pixels, chunk_size=4, **options)
    rollout = random_rollout(agent, 3, 6)
    frames = rollout.observation.numpy()
    frames[:, :, :2] = 100 + frames[:, :, :2] % 2  # noise of one grey level
    agent.model.observe(rollout._replace(observation=tf.constant(frames)))
    frames[0, 0, :2, :2] = 255

    pooled = frames[..., 1:].reshape(3, 7, 18, 2, 19, 2, 3).mean((3, 5))
    past = pooled.copy()
    past[0, 0, 0, 0] = (100 + rollout.observation[0, 0, :2, :2, 1:] % 2).numpy().mean((0, 1))
    past = past[:, :-1].reshape(18, 18, 19, 3)
    expected = np.clip((pooled - past.mean(0)) / (past.std(0) + 6), -5, 5)
    seen = agent.normalizer(tf.constant(frames)).numpy()
    np.testing.assert_allclose(seen, expected, atol=1e-4)
    assert seen[0, 0, 0, 0, 0] == 5 and abs(seen[1:, :, 0]).max() < 0.15
    assert "normalizer/0/variance" in agent.state_variables()


def test_frames_stored_once_give_the_loss_and_the_moments_of_whole_stacks():
    pixels = tfa_ext.StandardizedPixels(pool=2, frames=3)
    options = {"use_rnd": False, "num_epochs": 1, "num_minibatches": 1}
    agent = make_agent(tfa_ext.RndPpoAgent, IMAGE, network=DENSE, pixels=pixels, **options)
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(9, *IMAGE.shape[:2], 1), dtype=np.uint8)
    index = rng.integers(9, size=(3, 7, 4), dtype=np.int32)
    stacks = np.moveaxis(frames[index][..., 0], 2, -1)
    whole = random_rollout(agent, 3, 6)._replace(observation=tf.constant(stacks))
    stored = whole._replace(observation=StackedFrames(frames, index))

    agent.model.observe(stored)
    pooled = stacks[:, :-1, ..., 1:].reshape(18, 18, 2, 19, 2, 3).mean((0, 2, 4))
    np.testing.assert_allclose(agent.state_variables()["normalizer/0/mean"], pooled)
    agent.update(whole)  # the first sets the rewards' baseline
    loss = float(agent.loss(whole).loss)
    assert float(agent.update(stored)["loss"]) == pytest.approx(loss, rel=1e-5)


def test_each_scene_loses_its_own_background():
    pixels = tfa_ext.StandardizedPixels(frames=2, floor=5.1, scenes=3)
    options = {"use_rnd": False, "network": DENSE, "pixels": pixels, "chunk_size": 5}
    agent = make_agent(tfa_ext.RndPpoAgent, IMAGE, **options)
    rng, rollout = np.random.default_rng(0), random_rollout(agent, 3, 6)
    walls = rng.integers(240, size=(3, *IMAGE.shape[:2], 1)) // np.reshape([1, 2, 5], (3, 1, 1, 1))
    rooms = rng.integers(3, size=(3, 7))
    frames = (walls[rooms] + rng.integers(9, size=(3, 7, *IMAGE.shape))).astype(np.uint8)
    for _ in range(40):  # each of the first three finds a scene
        agent.model.observe(rollout._replace(observation=tf.constant(frames)))

    state, trained_on = state_of(agent), frames[:, :-1, ..., -1]
    means = np.stack([trained_on[rooms[:, :-1] == room].mean(0) for room in range(3)])
    found = state["normalizer/scenes_0/backgrounds"].reshape(means.shape)
    order = [abs(found - mean).mean((1, 2)).argmin() for mean in means]
    np.testing.assert_allclose(found[order], means, atol=0.1)
    left = frames[..., 2:] - 0.98 * found[order][rooms][..., None]
    deviation = np.sqrt(state["normalizer/0/variance"])
    expected = (left - state["normalizer/0/mean"]) / (deviation + 5.1)
    np.testing.assert_allclose(agent.normalizer(tf.constant(frames)), expected, atol=1e-4)
    assert deviation.max() < 5, "the walls, which differ by up to 240, are not in the moments"

    frames[0, 0] = 255  # with no room for a fourth scene, it joins the nearest
    agent.model.observe(rollout._replace(observation=tf.constant(frames)))
    counts = state_of(agent)["normalizer/scenes_0/counts"] - state["normalizer/scenes_0/counts"]
    rooms[0, 0] = 0
    assert counts[order].tolist() == np.bincount(rooms[:, :-1].ravel()).tolist()


@pytest.mark.parametrize(
    ("observation", "options", "words"),
    [
        (IMAGE, {"pool": 4}, "divides both"),
        (IMAGE, {"pool": "most"}, "or 'auto'"),
        (VECTOR, {}, "no image"),
    ],
)
def test_pixels_that_do_not_fit_are_refused(observation, options, words):
    with pytest.raises(tfa_ext.ConfigError, match=words):
        make_agent(tfa_ext.AcktrAgent, observation, pixels=tfa_ext.StandardizedPixels(**options))


def test_a_balanced_cue_weighs_as_much_as_hundreds_of_cells():
    spec = {"cells": tf.TensorSpec([300]), "cue": BoundedTensorSpec([], tf.int64, 0, 3)}
    layer = encoder.Encoder(spec, (), tf.nn.relu, balance=True)
    features = layer({"cells": tf.ones([1, 300]), "cue": tf.constant([2], tf.int64)}).numpy()[0]
    assert np.square(features[:300]).sum() == pytest.approx(1, rel=1e-5)
    assert features[300:].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("batch", [1, 3])
def test_our_convolution_is_keras_own_and_never_runs_on_one_picture(batch):
    x = tf.random.stateless_normal([batch, 9, 7, 3], [1, 2])
    ours, stock = convolution.Conv2D(5, 3, 2), tf_keras.layers.Conv2D(5, 3, 2)
    graph = tf.function(ours, autograph=False).get_concrete_function(x).graph
    (op,) = [op for op in graph.get_operations() if op.type == "Conv2D"]
    assert op.inputs[0].shape[0] == max(batch, 2)
    stock.build(x.shape)
    stock.set_weights(ours.get_weights())

    def with_gradients(layer):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(layer(x))
        return y, *tape.gradient(y, [x, *layer.weights])

    for one, other in zip(with_gradients(ours), with_gradients(stock), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
