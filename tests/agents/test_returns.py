"""Advantages, the return filter and the moments, against slow NumPy answers."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from rollouts import FIRST, LAST, MID, random_outcomes

from tfa_ext.learning import returns as advantages
from tfa_ext.normalization.moments import Moments
from tfa_ext.normalization.returns import ReturnScaler

quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
shapes = given(seed=st.integers(0, 10**6), batch_size=st.integers(1, 4), length=st.integers(1, 11))


def slow_episodic(experience, values, gamma, lam):
    kind, following = experience.step_type.numpy(), experience.next_step_type.numpy()
    reward, discount = experience.reward.numpy(), experience.discount.numpy()
    result = np.zeros_like(values[:, :-1])
    for b, start in np.ndindex(result.shape):
        for t in range(start, result.shape[1] if kind[b, start] != LAST else start):
            error = reward[b, t] + gamma * discount[b, t] * values[b, t + 1] - values[b, t]
            result[b, start] += (gamma * lam) ** (t - start) * error
            if following[b, t] == LAST:
                break
    return result


def slow_continuing(experience, values, gamma, lam):
    """Deletes the boundary rows, and treats what is left as one endless episode."""
    kind, reward = experience.step_type.numpy(), experience.reward.numpy()
    result = np.zeros_like(values[:, :-1])
    for b in range(len(result)):
        real = [t for t in range(result.shape[1]) if kind[b, t] != LAST]
        kept = values[b, [*real, -1]]
        errors = reward[b, real] + gamma * kept[1:] - kept[:-1]
        for i, t in enumerate(real):
            result[b, t] = sum((gamma * lam) ** k * error for k, error in enumerate(errors[i:]))
    return result


@pytest.mark.parametrize(
    ("fast", "slow"),
    [
        (advantages.episodic_advantages, slow_episodic),
        (advantages.continuing_advantages, slow_continuing),
    ],
)
@quick
@shapes
def test_advantages_match_the_definition(fast, slow, seed, batch_size, length):
    rng = np.random.default_rng(seed)
    experience = random_outcomes(rng, batch_size, length + 1)
    values = rng.normal(size=(batch_size, length + 1)).astype(np.float32)
    gamma, lam = rng.uniform(0.5, 1.0, 2).tolist()
    result = fast(experience, experience.reward[:, :-1], tf.constant(values), gamma, lam)
    real = experience.step_type.numpy()[:, :-1] != LAST
    expected = slow(experience, values, gamma, lam)
    np.testing.assert_allclose(result.numpy()[real], expected[real], atol=1e-5)


@pytest.mark.parametrize(("discount", "expected"), [(1.0, 1 + 0.5 * 6 - 2), (0.0, 1 - 2)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(discount, expected):
    experience = random_outcomes(np.random.default_rng(0), 1, 4)._replace(
        step_type=tf.constant([[MID, LAST, FIRST, MID]]),
        next_step_type=tf.constant([[LAST, FIRST, MID, MID]]),
        discount=tf.constant([[discount, 1.0, 1.0, 1.0]]),
    )
    rewards, values = tf.constant([[1.0, 0.0, 50.0]]), tf.constant([[2.0, 6.0, 70.0, 90.0]])
    result = advantages.episodic_advantages(experience, rewards, values, 0.5, 0.9)
    assert result[0, 0] == expected


@pytest.mark.parametrize("episodic", [False, True])
@quick
@shapes
def test_the_return_filter_runs_along_time_and_across_rollouts(episodic, seed, batch_size, length):
    rng = np.random.default_rng(seed)
    rewards = rng.exponential(size=(batch_size, 2 * length + 1)).astype(np.float32)
    is_real = rng.random(rewards.shape) < 0.8
    scaler = ReturnScaler(0.9)
    for part in (slice(length), slice(length, None)):
        scaler.resize(batch_size)
        scaler.update(tf.constant(rewards[:, part]), tf.constant(is_real[:, part]), episodic)

    seen = []
    for b in range(batch_size):
        running = 0.0
        for reward, real in zip(rewards[b].astype(float), is_real[b], strict=True):
            if real:
                running = 0.9 * running + reward
                seen.append(running)
            elif episodic:
                running = 0.0
        assert scaler.running[b].numpy() == pytest.approx(running)
    deviation = max(np.std(seen), 0.01 * np.mean(seen)) if seen else 1.0
    np.testing.assert_allclose(scaler.scale(rewards), rewards / deviation, rtol=1e-5)


@quick
@given(seed=st.integers(0, 10**6), offset=st.sampled_from([0.0, 200.0, -1e4, 1e6]))
def test_moments_do_not_depend_on_how_the_data_is_cut(seed, offset):
    rng = np.random.default_rng(seed)
    data = (offset + rng.normal(size=(61, 2, 3)) * [0.1, 1, 30]).astype(np.float32)
    included = rng.random(61) < 0.7
    moments = Moments((2, 3))
    for rollout in np.split(np.arange(61), [rng.integers(1, 60)]):
        chunks = np.array_split(rollout, rng.integers(1, 5))
        sums = [moments.sums(data[rows], included[rows]) for rows in chunks]
        moments.merge(tf.nest.map_structure(lambda *terms: sum(terms), *sums))
    kept = data[included].astype(np.float64)
    mean, variance = kept.mean(0), kept.var(0)
    np.testing.assert_allclose(moments.mean, mean, rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(moments.variance, variance, rtol=1e-6)
    expected = np.clip((data - mean.astype(np.float32)) / np.sqrt(variance), -1.5, 1.5)
    np.testing.assert_allclose(moments.standardize(data, 1.5), expected, atol=2e-3)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_timestamps_variance_is_numpys(jit_compile):
    data = 1.7e9 + 128 * np.random.default_rng(0).integers(3, size=2048).astype(np.float32)
    moments = Moments()

    @tf.function(jit_compile=jit_compile, autograph=False)
    def take(values):
        sums = [moments.sums(x, tf.ones_like(x, bool)) for x in tf.split(values, [5, 43, 2000])]
        moments.merge(tf.nest.map_structure(lambda *terms: sum(terms), *sums))

    take(data)
    assert moments.variance.numpy() == pytest.approx(data.astype(np.float64).var(), rel=1e-6)


def test_a_return_that_never_varies_is_not_blown_up():
    scaler = ReturnScaler(0.0)
    scaler.resize(2)
    scaler.update(tf.fill([2, 5], 3.0), tf.ones([2, 5], bool), True)
    assert float(scaler.scale(3.0)) == pytest.approx(100)
