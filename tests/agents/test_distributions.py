"""Our flat distributions against TensorFlow Probability's and against counting."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.specs import BoundedArraySpec

import tfa_ext
from tfa_ext.networks.distributions import Categoricals, distribution_for

SEED = tf.constant([1, 2], tf.int64)


def test_uneven_categoricals_with_offsets():
    ours = distribution_for(BoundedArraySpec((2,), np.int32, [-1, 3], [0, 6]))
    old, new = np.random.default_rng(0).normal(size=(2, 5, 6)).astype(np.float32)
    action = ours.sample(new, SEED).numpy()
    parts = [
        [tfp.distributions.Categorical(logits) for logits in np.split(each, [2], -1)]
        for each in (old, new)
    ]
    log_prob = parts[1][0].log_prob(action[:, 0] + 1) + parts[1][1].log_prob(action[:, 1] - 3)
    np.testing.assert_allclose(ours.log_prob(new, action), log_prob, atol=1e-5)
    np.testing.assert_allclose(ours.to_tfp(tf.constant(new)).log_prob(action), log_prob, atol=1e-5)
    np.testing.assert_allclose(ours.entropy(new), sum(p.entropy() for p in parts[1]), atol=1e-5)
    kl = sum(p.kl_divergence(q) for p, q in zip(*parts, strict=True))
    np.testing.assert_allclose(ours.kl(old, new), kl, atol=1e-5)


def test_samples_follow_the_probabilities_and_the_mask():
    ours = distribution_for(BoundedArraySpec((), np.int64, 5, 8))
    logits = Categoricals.forbid(tf.math.log([[0.1, 0.9, 0.3, 0.6]] * 20000), [[1, 0, 1, 1]])
    shares = np.bincount(ours.sample(logits, SEED).numpy() - 5, minlength=4) / 20000
    assert shares[1] == 0
    np.testing.assert_allclose(shares, [0.1, 0, 0.3, 0.6], atol=0.015)
    assert ours.mode(logits)[0] == 8
    assert ours.entropy(logits)[0].numpy() == pytest.approx(0.898, abs=1e-3)


def test_gaussian():
    ours = distribution_for(BoundedArraySpec((3,), np.float32, -1, 1))
    old, new = np.random.default_rng(1).normal(size=(2, 5, 6)).astype(np.float32)
    p, q = (
        tfp.distributions.MultivariateNormalDiag(x[:, :3], np.exp(x[:, 3:])) for x in (old, new)
    )
    action = ours.sample(new, SEED)
    np.testing.assert_allclose(ours.log_prob(new, action), q.log_prob(action), rtol=1e-4)
    np.testing.assert_allclose(ours.entropy(new), q.entropy(), rtol=1e-4)
    np.testing.assert_allclose(ours.kl(old, new), p.kl_divergence(q), rtol=1e-4)
    np.testing.assert_allclose(ours.mode(new), np.clip(new[:, :3], -1, 1))


def test_a_blank_gaussian_covers_the_action_range():
    ours = distribution_for(BoundedArraySpec((2,), np.float32, [100, -np.inf], [300, np.inf]))
    mean, log_std = np.split(ours.from_unit_scale(tf.zeros([1, 4]))[0].numpy(), 2)
    np.testing.assert_allclose([mean, np.exp(log_std)], [[200, 0], [100, 1]], rtol=1e-5)


def test_an_action_without_bounds_or_parts_is_refused():
    for spec in ({}, {"a": tf.TensorSpec((), tf.int32)}):
        with pytest.raises(tfa_ext.ConfigError, match="bounded integer spec"):
            distribution_for(spec)
