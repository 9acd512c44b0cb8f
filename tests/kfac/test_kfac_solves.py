"""Every structure's step against a dense solve with the explicit Kronecker product."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.kfac.structures import decompose

layers = tf_keras.layers
DAMPING = 0.03


@pytest.fixture(autouse=True, scope="module")
def _all_patches_and_few_directions():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfa_ext.kfac.patches.PER_IMAGE", 99)
        patch.setattr("tfa_ext.kfac.plan._WIDE_OUTPUT_RANK", 3)
        yield


def exact(matrix):
    return matrix


def blocks_of(size):
    def approximate(matrix):
        block = np.arange(len(matrix)) // size
        return matrix * (block[:, None] == block)

    return approximate


def kronecker_of(*dims):
    def approximate(matrix):
        tensor, rank = matrix.reshape(dims + dims), len(dims)
        traces = []
        for axis in range(rank):
            columns = [rank if other == axis else other for other in range(rank)]
            traces.append(np.einsum(tensor, [*range(rank), *columns], [axis, rank]))
        return functools.reduce(np.kron, traces) / np.trace(matrix) ** (rank - 1)

    return approximate


def top_directions(rank):
    def approximate(matrix):
        values, vectors = np.linalg.eigh(matrix)
        values[:-rank] = values[:-rank].mean()
        return vectors * values @ vectors.T

    return approximate


def map_then_vector(matrix):
    result = np.zeros_like(matrix)
    result[:24, :24] = kronecker_of(6, 4)(matrix[:24, :24])
    result[24:, 24:] = matrix[24:, 24:]
    return result


def input_factor(rows, use_bias, approximate):
    covariance = approximate(np.cov(rows.T, bias=True).reshape(rows.shape[1], -1))
    mean = rows.mean(0)
    if use_bias:
        covariance, mean = np.pad(covariance, (0, 1)), np.append(mean, 1)
    return covariance + np.outer(mean, mean)


def check_step(model, inputs, rows, approximate_input, approximate_output, **options):
    """The model is one linear layer, applied to `rows` [N, T, width]."""
    rng = np.random.default_rng(1)
    kfac = Kfac(
        model,
        learning_rate=1.0,
        damping=DAMPING,
        kl_clip=1e9,
        momentum=0.0,
        inverse_period=1,
        **options,
    )
    deltas = rng.normal(0.3, 1, model(inputs).shape).astype("float32")
    sums = kfac.factor_sums(
        lambda: tf.reduce_sum(tf.reshape(model(inputs) * deltas, [len(rows), -1]), 1)
    )
    kfac.update_factors(sums)
    kfac.refresh_inverses()
    variables, outputs = model.trainable_variables, deltas.shape[-1]
    for variable in variables:
        variable.assign(tf.zeros_like(variable))
    gradients = [rng.normal(size=variable.shape).astype("float32") for variable in variables]
    kfac.apply_gradients(zip(gradients, variables, strict=True))

    a = input_factor(rows.reshape(-1, rows.shape[-1]), len(variables) == 2, approximate_input)
    flat = deltas.reshape(-1, outputs).astype("float64")
    fisher = np.kron(a, approximate_output(flat.T @ flat / len(rows)))
    gradient = np.concatenate([g.ravel() for g in gradients])
    expected = np.linalg.solve(fisher + DAMPING * np.eye(len(fisher)), gradient)
    step = -np.concatenate([variable.numpy().ravel() for variable in variables])
    np.testing.assert_allclose(step, expected, atol=1e-3 * np.abs(expected).max())
    return kfac.describe()


def relu_samples(*shape):
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.3, 2, shape[1:])
    return (np.maximum(rng.normal(0.5, 1, shape), 0) * scales).astype("float32")


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(
    ("shape", "outputs", "options", "approximate_input", "approximate_output", "described"),
    [
        ((7,), 3, {}, exact, exact, "output full 3"),
        ((11,), 3, {"max_factor_width": 4}, blocks_of(4), exact, "block-diagonal 3 x 4 + mean"),
        ((3,), 11, {"max_factor_width": 4}, exact, blocks_of(4), "output block-diagonal 3 x 4"),
        ((9,), 7, {"max_factor_width": 5}, blocks_of(5), blocks_of(4), "2 x 5 + mean"),
        ((2, 3, 4), 5, {"max_factor_width": 6}, kronecker_of(6, 4), exact, "Kronecker 6 x 4"),
        ((2, 3, 4), 3, {"max_factor_width": 4}, kronecker_of(2, 3, 4), exact, "2 x 3 x 4"),
        ((2, 3, 4), 7, {"max_factor_width": 8}, kronecker_of(6, 4), top_directions(3), "top 3"),
    ],
)
def test_dense(shape, outputs, options, approximate_input, approximate_output, described, use_bias):
    model = tf_keras.Sequential(
        [layers.Input(shape), layers.Flatten(), layers.Dense(outputs, use_bias=use_bias)]
    )
    x = relu_samples(37, *shape)
    rows = x.reshape(37, 1, -1)
    plan = check_step(model, x, rows, approximate_input, approximate_output, **options)
    assert described in plan


def test_map_joined_with_a_vector():
    inputs = [layers.Input((2, 3, 4)), layers.Input((5,))]
    joined = layers.Concatenate()([layers.Flatten()(inputs[0]), inputs[1]])
    model = tf_keras.Model(inputs, layers.Dense(3)(joined))
    rows = relu_samples(37, 1, 29)
    x = [rows[:, 0, :24].reshape(37, 2, 3, 4), rows[:, 0, 24:]]
    plan = check_step(model, x, rows, map_then_vector, exact, max_factor_width=6)
    assert "Kronecker 6 x 4 + full 5 + mean" in plan


@pytest.mark.parametrize("wrap", [lambda layer: layer, layers.TimeDistributed])
def test_dense_on_sequences(wrap):
    model = tf_keras.Sequential([layers.Input((4, 5)), wrap(layers.Dense(3))])
    x = relu_samples(13, 4, 5)
    check_step(model, x, x, exact, exact)


def test_layer_called_twice():
    inputs, dense = layers.Input((2, 5)), layers.Dense(3)
    model = tf_keras.Model(inputs, tf.stack([dense(inputs[:, 0]), dense(inputs[:, 1])], 1))
    x = relu_samples(13, 2, 5)
    check_step(model, x, x, exact, exact)


def all_patches(x, kernel, strides, dilation, padding):
    """[N, H, W, C] -> [N, T, patch], by loops."""
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    if padding == "same":
        pads = []
        for size, span, stride in zip(x.shape[1:3], spans, strides, strict=True):
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            pads.append((total // 2, total - total // 2))
        x = np.pad(x, [(0, 0), *pads, (0, 0)])
    patches = [
        x[:, i : i + spans[0] : dilation[0], j : j + spans[1] : dilation[1]].reshape(len(x), -1)
        for i in range(0, x.shape[1] - spans[0] + 1, strides[0])
        for j in range(0, x.shape[2] - spans[1] + 1, strides[1])
    ]
    return np.stack(patches, 1)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    steps=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    dilated=st.booleans(),
    padding=st.sampled_from(["valid", "same"]),
    use_bias=st.booleans(),
    size_is_known=st.booleans(),
)
def test_convolution(kernel, steps, dilated, padding, use_bias, size_is_known):
    strides, dilation = ((1, 1), steps) if dilated else (steps, (1, 1))
    conv = layers.Conv2D(3, kernel, strides, padding, dilation_rate=dilation, use_bias=use_bias)
    shape = (7, 8, 2) if size_is_known else (None, None, 2)
    model = tf_keras.Sequential([layers.Input(shape), conv])
    x = relu_samples(5, 7, 8, 2)
    check_step(model, x, all_patches(x, kernel, strides, dilation, padding), exact, exact)


def test_convolution_with_wide_patches():
    model = tf_keras.Sequential([layers.Input((5, 6, 4)), layers.Conv2D(3, (2, 3))])
    x = relu_samples(9, 5, 6, 4)
    rows = all_patches(x, (2, 3), (1, 1), (1, 1), "valid")
    check_step(model, x, rows, kronecker_of(6, 4), exact, max_factor_width=6)


def test_block_diagonal_factor_decomposed_in_several_jobs(monkeypatch):
    monkeypatch.setattr("tfa_ext.kfac.inverses._MAX_JOB_WORK", 2 * 3**3)
    model = tf_keras.Sequential([layers.Input((14,)), layers.Dense(2)])
    x = relu_samples(37, 14)
    check_step(model, x, x[:, None], blocks_of(3), exact, max_factor_width=3)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    width=st.integers(1, 40),
    rank=st.integers(0, 45),
    exponent=st.integers(-12, 15),
    seed=st.integers(0, 99),
)
def test_decomposition_rebuilds_singular_and_extreme_matrices(width, rank, exponent, seed):
    rows = np.random.default_rng(seed).normal(size=(rank, width)) * 10.0**exponent
    matrix = rows.T @ rows
    values, vectors = (part.numpy() for part in decompose(tf.constant(matrix, tf.float32)))
    assert (values >= 0).all()
    np.testing.assert_allclose(
        vectors * values @ vectors.T, matrix, atol=1e-4 * np.abs(matrix).max() + 1e-35
    )


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({"strides": 2}, 0, 0),
        ({"padding": "same"}, 1, 1),
        ({"padding": "causal", "dilation_rate": 2}, 4, 0),
    ],
)
def test_conv1d(options, before, after):
    model = tf_keras.Sequential([layers.Input((7, 2)), layers.Conv1D(4, 3, **options)])
    x = np.random.default_rng(0).normal(0.5, 1, (11, 7, 2)).astype("float32")
    padded = np.pad(x, [(0, 0), (before, after), (0, 0)])
    stride, gap = options.get("strides", 1), options.get("dilation_rate", 1)
    starts = range(0, padded.shape[1] - 2 * gap, stride)
    rows = np.stack([padded[:, t : t + 2 * gap + 1 : gap].reshape(11, -1) for t in starts], 1)
    check_step(model, x, rows, exact, exact)


def test_embedding():
    model = tf_keras.Sequential([layers.Input((5,)), layers.Embedding(7, 3)])
    tokens = np.random.default_rng(0).choice(6, (11, 5), p=np.arange(1, 7) / 21)  # 6 never occurs
    check_step(model, tokens, np.eye(7)[tokens], exact, exact)
