"""A policy that NumPy runs must decide as TensorFlow does, or be left to TensorFlow."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import CONTINUOUS, DISCRETE, VECTOR, make_agent, random_rollout
from tf_agents.specs import BoundedArraySpec
from tf_agents.trajectories import time_step as ts

import tfa_ext
from tfa_ext.acting.actor import Actor

MASKED = {
    "grid": BoundedArraySpec((5, 4, 3), np.uint8, 0, 9),
    "vector": VECTOR,
    "action_mask": BoundedArraySpec((3,), np.int8, 0, 1),
}
CHOICES = BoundedArraySpec((2,), np.int64, [3, -1], [5, 1])


def network(**options):
    return functools.partial(tfa_ext.ActorCriticNetwork, **options)


def shake(agent, rng):
    for variable in agent.network.trainable_weights:
        variable.assign_add(0.2 * rng.normal(size=variable.shape).astype(np.float32))


def first_step(rollout):
    observation = tf.nest.map_structure(lambda x: x[:, 0].numpy(), rollout.observation)
    return ts.restart(observation, rollout.step_type.shape[0])


@pytest.mark.parametrize(
    ("observation", "action", "options"),
    [
        (VECTOR, DISCRETE, {}),
        (VECTOR, CHOICES, {"activation": "relu", "shared": True, "hidden_sizes": (7, 5, 9)}),
        (VECTOR, CONTINUOUS, {"residual_heads": True}),
        (MASKED, DISCRETE, {}),
    ],
)
def test_numpy_follows_the_variables(observation, action, options):
    agent = make_agent(tfa_ext.RndPpoAgent, observation, action, network=network(**options))
    greedy, sampling = (Actor(p, 5) for p in (agent.policy, agent.collect_policy))
    assert greedy.numpy_graph and sampling.numpy_graph
    for seed in range(3):
        rollout = random_rollout(agent, 5, 3, seed)
        agent.model.observe(rollout)  # moves the observation moments
        shake(agent, np.random.default_rng(seed))
        step = first_step(rollout)
        for actor, policy, start in (greedy, agent.policy, 0), (sampling, agent.collect_policy, 1):
            actor.refresh()
            ours = actor.act(step.step_type, tf.nest.flatten(step.observation))
            theirs = tf.nest.flatten(policy.action(step))
            assert [x.dtype for x in ours] == [x.numpy().dtype for x in theirs]
            for one, other in list(zip(ours, theirs, strict=True))[start:]:
                np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("action", [DISCRETE, CONTINUOUS])
def test_numpy_samples_the_distribution_and_never_repeats_a_rollout(action):
    agent = make_agent(tfa_ext.RndPpoAgent, action=action, use_rnd=False)
    shake(agent, np.random.default_rng(0))
    step, actor = first_step(random_rollout(agent, 4, 1)), Actor(agent.collect_policy, 4)
    rollouts = []
    for _ in range(2):
        actor.refresh()
        rollouts.append([actor.act(step.step_type, [step.observation])[0] for _ in range(3000)])
    assert not np.array_equal(*rollouts)
    drawn, wanted = np.concatenate(rollouts), agent.collect_policy.distribution(step).action
    if action is DISCRETE:
        np.testing.assert_allclose(np.eye(3)[drawn].mean(0), wanted.probs_parameter(), atol=0.025)
    else:
        standard = (drawn - wanted.mean().numpy()) / wanted.stddev().numpy()
        np.testing.assert_allclose(standard.mean(0), 0, atol=0.05)
        np.testing.assert_allclose(standard.std(0), 1, atol=0.05)


class Counting(tf_keras.layers.Layer):
    def build(self, shape):
        self.calls = tf.Variable(0.0, trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x


@pytest.mark.parametrize(
    "options",
    [{"activation": "elu"}, {"hidden_sizes": (600, 600)}, {"encoder_fn": Counting}],
    ids=["unknown op", "large", "side effect"],
)
def test_other_policies_stay_with_tensorflow(options):
    agent = make_agent(tfa_ext.RndPpoAgent, use_rnd=False, network=network(**options))
    step, actor = first_step(random_rollout(agent, 4, 1)), Actor(agent.policy, 4)
    assert actor.numpy_graph is None
    np.testing.assert_array_equal(
        actor.act(step.step_type, [step.observation])[0], agent.policy.action(step).action
    )
