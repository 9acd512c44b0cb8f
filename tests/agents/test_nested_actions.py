"""The distribution of `Dict` and `Tuple` actions, against its parts."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from rollouts import make_agent, random_rollout, state_of
from tf_agents.specs import BoundedArraySpec

import tfa_ext
from tfa_ext.networks.distributions import distribution_for

pytestmark = pytest.mark.usefixtures("_without_xla")
SPEC = {
    "a": BoundedArraySpec((2,), np.float32, -1, 3),
    "b": (BoundedArraySpec((), np.int32, 4, 6), BoundedArraySpec((), np.float32, 0, 1)),
    "c": BoundedArraySpec((2,), np.int64, 0, [1, 3]),
}


def test_its_maths_are_the_sums_of_its_parts():
    ours, rng = distribution_for(SPEC), np.random.default_rng(0)
    old, new = (tf.constant(rng.normal(size=(7, 15)), tf.float32) for _ in range(2))
    action = ours.sample(old, tf.constant([1, 2], tf.int64))

    def parts(x):
        choices = [tfp.distributions.Categorical(own) for own in tf.split(x[:, :9], [3, 2, 4], 1)]
        return [
            *choices,
            *(tfp.distributions.Normal(x[:, i], tf.exp(x[:, i + 3])) for i in (9, 10, 11)),
        ]

    values = [action["b"][0] - 4, *tf.unstack(action["c"], axis=1)]
    values += [*tf.unstack(action["a"], axis=1), action["b"][1]]
    log_prob = sum(part.log_prob(x) for part, x in zip(parts(new), values, strict=True))
    kl = sum(x.kl_divergence(y) for x, y in zip(parts(old), parts(new), strict=True))
    np.testing.assert_allclose(ours.log_prob(new, action), log_prob, rtol=1e-4)
    np.testing.assert_allclose(ours.kl(old, new), kl, rtol=1e-4)
    np.testing.assert_allclose(ours.entropy(new), sum(x.entropy() for x in parts(new)), rtol=1e-4)
    stock = zip(*map(tf.nest.flatten, (ours.to_tfp(new), action)), strict=True)
    np.testing.assert_allclose(sum(x.log_prob(y) for x, y in stock), log_prob, rtol=1e-4)
    for spec, part in zip(tf.nest.flatten(SPEC), tf.nest.flatten(ours.mode(new)), strict=True):
        assert all(map(spec.check_array, part.numpy()))


def test_a_stock_actors_distributions_become_its_parameters():
    ours = distribution_for(
        {"x": SPEC["a"], "y": BoundedArraySpec((), np.int32, 0, 2), "z": SPEC["a"]}
    )
    parameters = tf.constant(np.random.default_rng(0).normal(size=(4, 11)), tf.float32)
    np.testing.assert_allclose(ours.from_tfp(ours.to_tfp(parameters)), parameters, atol=1e-5)


def test_an_agent_with_a_bonus_and_imitation_trains_on_them():
    agent = make_agent(
        tfa_ext.RndPpoAgent,
        action=SPEC,
        bonus=tfa_ext.RndBonus(new_parts=True, breadth=0.1),
        imitation=tfa_ext.SelfImitation(clip_length=3, batch_size=8),
        num_epochs=1,
    )
    before = state_of(agent)
    assert np.isfinite(agent.train(random_rollout(agent, 4, 9)).loss)
    assert all(
        (x != before[k]).any() for k, x in state_of(agent).items() if k.startswith("network")
    )


def test_the_replay_agents_refuse_them():
    with pytest.raises(tfa_ext.ConfigError, match="Dict or a Tuple"):
        make_agent(tfa_ext.DqnAgent, action={"c": SPEC["b"][0]})
