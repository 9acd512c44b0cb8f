"""What enters the factors."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ext.kfac.likelihoods import (
    sampled_categorical_log_likelihood,
    sampled_gaussian_log_likelihood,
)
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.kfac.patches import sample_positions

layers = tf_keras.layers


@pytest.fixture(autouse=True)
def seed():
    tf_keras.utils.set_random_seed(0)


def factors(kfac, log_likelihood_fn):
    kfac.update_factors(kfac.factor_sums(log_likelihood_fn))
    return {name: variable.numpy() for name, variable in kfac.state_variables().items()}


def test_deep_linear_gaussian_model_has_the_exact_fisher():
    """Each input meets labels whose errors have exactly the model's covariance."""
    model = tf_keras.Sequential([layers.Input((4,)), layers.Dense(3), layers.Dense(2)])
    points = np.random.normal(1, 1, (5, 4)).astype("float32")
    x = np.repeat(points, 2, 0)
    labels = model(x) + np.tile(np.sqrt(2) * np.eye(2), (5, 1)).astype("float32")
    state = factors(Kfac(model), lambda: -0.5 * tf.reduce_sum((model(x) - labels) ** 2, 1))
    for index, layer in enumerate(model.layers):
        with tf.GradientTape(persistent=True) as tape:
            outputs = model(points)
        parts = tape.jacobian(outputs, layer.weights, experimental_use_pfor=False)
        jacobian = np.concatenate([part.numpy().reshape(10, -1) for part in parts], 1)
        product = np.kron(state[f"block{index}/input0_0"], state[f"block{index}/output"])
        np.testing.assert_allclose(product, jacobian.T @ jacobian / 5, atol=1e-4)


def test_categorical_helper_gives_the_softmax_fisher():
    model = tf_keras.Sequential([layers.Input((2,)), layers.Dense(3)])
    x = np.tile(np.float32([[1.0, -0.5]]), (40_000, 1))
    state = factors(Kfac(model), lambda: sampled_categorical_log_likelihood(model(x)))
    p = tf.nn.softmax(model(x[:1]))[0].numpy()
    np.testing.assert_allclose(state["block0/output"], np.diag(p) - np.outer(p, p), atol=0.01)


def test_gaussian_helper_gives_the_fisher_of_a_huge_mean_and_a_log_deviation():
    model = tf_keras.Sequential([layers.Input((2,)), layers.Dense(2)])
    log_std = tf.Variable(np.log([0.5, 2.0]), dtype=tf.float32)
    x = np.full((40_000, 2), 1e9, "float32")
    state = factors(
        Kfac([model, log_std]), lambda: sampled_gaussian_log_likelihood(model(x), tf.exp(log_std))
    )
    np.testing.assert_allclose(np.diag(state["block0/output"]), [4, 0.25], rtol=0.05)
    np.testing.assert_allclose(state["block1/diagonal"], [2, 2], rtol=0.05)


def test_small_free_variable_has_the_exact_diagonal():
    scale = tf.Variable(np.random.normal(size=(2, 3)), dtype=tf.float32)
    x = np.random.normal(size=(5, 2, 3)).astype("float32")
    kfac = Kfac([scale], learning_rate=1.0, momentum=0.0, kl_clip=1e9, damping=0.1)
    state = factors(kfac, lambda: tf.reduce_sum(tf.sin(scale * x), [1, 2]))
    before = scale.numpy()
    expected = np.mean((x * np.cos(before * x)) ** 2, 0)
    np.testing.assert_allclose(state["block0/diagonal"], expected, rtol=1e-5)
    kfac.refresh_inverses()
    kfac.apply_gradients([(x[0], scale)])
    np.testing.assert_allclose(before - scale, x[0] / (expected + 0.1), rtol=1e-4)


def test_fallback_diagonal_is_unbiased():
    mean = tf.Variable(tf.zeros([5000]))
    state = factors(Kfac([mean]), lambda: sampled_gaussian_log_likelihood(mean + tf.zeros([9, 1])))
    assert state["block0/diagonal"].mean() == pytest.approx(1, abs=0.07)


class Chunks:
    """A convolution, a wide layer and both kinds of diagonal, traced for any batch size."""

    def __init__(self, dtype=None):
        self.model = tf_keras.Sequential(
            [
                layers.Input((6, 7, 2)),
                layers.Conv2D(3, 2, padding="same", activation="relu", dtype=dtype),
                layers.Flatten(),
                layers.Dense(4, activation="tanh", dtype=dtype),
                layers.LayerNormalization(),
            ]
        )
        self.scale = tf.Variable([1.0, 2.0, 0.5, 1.5])
        self.kfac = Kfac([self.model, self.scale], max_factor_width=50)
        specs = [tf.TensorSpec([None, *shape]) for shape in [(6, 7, 2), (4,), ()]]
        self.sums = tf.function(self._sums, [*specs, tf.TensorSpec([None], tf.int32)])

    def _sums(self, x, noise, weights, seeds):
        def log_likelihood():
            return tf.reduce_sum(self.model(x) * self.scale * noise, 1)

        return self.kfac.factor_sums(log_likelihood, weights, seeds)


@pytest.fixture(scope="module")
def chunks():
    return Chunks()


def batch():
    rng = np.random.default_rng(0)
    floats = [rng.normal(size=(11, 6, 7, 2)), rng.normal(size=(11, 4)), np.ones(11)]
    seeds = rng.integers(-(2**31), 2**31, 11, dtype="int32")
    return [*(array.astype("float32") for array in floats), seeds]


def assert_same(left, right):
    assert left.keys() == right.keys()
    for name in left:
        np.testing.assert_allclose(left[name], right[name], rtol=1e-3, atol=1e-3, err_msg=name)


def test_chunks_add_up_to_the_whole(chunks):
    data = batch()
    parts = [chunks.sums(*(a[rows] for a in data)) for rows in np.split(np.arange(11), [1, 4])]
    assert_same(tf.nest.map_structure(lambda *xs: sum(xs), *parts), chunks.sums(*data))


def test_rows_of_weight_zero_do_not_enter(chunks):
    x, noise, weights, seeds = data = batch()
    kept = np.array([0, 2, 3, 7, 10])
    expected = chunks.sums(*(a[kept] for a in data))
    weights[np.setdiff1d(np.arange(11), kept)] = 0
    x[weights == 0] = 1e6
    assert_same(chunks.sums(x, noise, weights, seeds), expected)


def test_sums_have_static_shapes_and_write_nothing(chunks):
    function = chunks.sums.get_concrete_function()
    assert all(t.shape.is_fully_defined() and t.dtype == tf.float32 for t in function.outputs)
    assert not [op for op in function.graph.get_operations() if op.type.startswith("Assign")]
    assert all("call" not in vars(layer) for layer in chunks.model.layers)


def test_empty_sums_are_ignored(chunks):
    x, noise, weights, seeds = batch()
    chunks.kfac.update_factors(chunks.sums(x, noise, 0 * weights, seeds))
    assert not any(
        variable.numpy().any()
        for name, variable in chunks.kfac.state_variables().items()
        if name != "learning_rate_scale"
    )


def test_bfloat16_layers_give_float32_factors(chunks):
    mixed = Chunks(tf_keras.mixed_precision.Policy("mixed_bfloat16"))
    mixed.model.set_weights(chunks.model.get_weights())
    sums, expected = mixed.sums(*batch()), chunks.sums(*batch())
    for name, value in sums.items():
        assert value.dtype == tf.float32
        assert np.linalg.norm(value - expected[name]) < 0.1 * np.linalg.norm(expected[name])


def test_average_is_a_plain_mean_and_then_decays():
    model = tf_keras.Sequential([layers.Input((1,)), layers.Dense(1, use_bias=False)])
    kfac, seen = Kfac(model, factor_decay=0.75), []
    for value in [1.0, 2.0, 3.0, 4.0, 5.0]:
        state = factors(kfac, lambda value=value: model(tf.fill([3, 1], value))[:, 0])
        seen.append(state["block0/input0_0"].item())
    np.testing.assert_allclose(seen, [1, 2.5, 14 / 3, 7.5, 0.75 * 7.5 + 0.25 * 25], rtol=1e-6)


def test_positions_are_uniform_for_consecutive_seeds():
    positions = sample_positions(tf.range(20_000), 49, 4).numpy()
    np.testing.assert_allclose(np.bincount(positions.ravel()), 80_000 / 49, rtol=0.1)
    assert abs(np.corrcoef(positions.T)[0, 1]) < 0.03
