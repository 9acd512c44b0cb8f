"""Adam's scaling in K-FAC's eigenbases, against the same written out in NumPy."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import IMAGE, assert_same_update, compiles, make_agent, random_rollout, state_of

import tfa_ext
from tfa_ext import ConfigError, Kfac, TrainingError
from tfa_ext.kfac import adam, tuning

layers = tf_keras.layers
RNG = np.random.default_rng(0)
X, Y = RNG.normal(1, (1, 2, 3), (64, 3)).astype("f4"), RNG.normal(size=(64, 2)).astype("f4")
RATE, PERIOD, DECAY = 0.02, 3, 0.7


def model_of(*stack, shape=(3,)):
    tf_keras.utils.set_random_seed(0)
    return tf_keras.Sequential([layers.Input(shape), *stack])


def slow_steps(weights, batches, from_gradient, nesterov):
    """A linear model's weights, with the bias as their last row. The bases are one full matrix."""
    first = second = np.zeros(weights.size)
    basis, factors, refreshed, counted = np.eye(weights.size), [0, 0], 0, 0
    for done, (x, y) in enumerate(batches):
        if done - refreshed >= np.clip(refreshed, 1, PERIOD):
            units = np.maximum(10 / np.diag(factors[0]) ** 0.5, np.mean(weights**2, 1) ** 0.5)
            units = np.diag(np.minimum(units + from_gradient, 1))
            rows = units @ np.linalg.eigh(units @ factors[0] @ units)[1]
            new = np.kron(rows, np.linalg.eigh(factors[1])[1])
            change = np.linalg.solve(basis, new).T
            first, second, basis, refreshed = change @ first, change**2 @ second, new, done
        errors = 2 * (x @ weights - y) / y.size
        gradient = x.T @ errors
        if done < PERIOD or done % adam.FACTOR_PERIOD == 0:
            counted += 1
            share = 1 - DECAY if from_gradient else max(1 / counted, 1 - DECAY)
            sides = (gradient.T, gradient) if from_gradient else (x / len(x) ** 0.5, errors)
            factors = [
                (1 - share) * old + share * z.T @ z for old, z in zip(factors, sides, strict=True)
            ]
        rotated, count = basis.T @ gradient.ravel(), done + 1
        first, second = 0.9 * first + 0.1 * rotated, 0.99 * second + 0.01 * rotated**2
        size = RATE * min(1, count / 10) * np.sqrt(1 - 0.99**count) / (1 - 0.9**count)
        ahead = 0.9 * first + 0.1 * rotated if nesterov else first
        step = basis @ (ahead / np.sqrt(second + 1e-4 * second.mean()))
        weights = weights - size * step.reshape(weights.shape)
    return weights


@pytest.mark.parametrize(
    ("from_gradient", "nesterov", "units"),
    [(False, True, 1), (True, False, 1), (False, True, (1, 9, 25))],
)
def test_its_steps_are_adams_in_the_full_eigenbasis(from_gradient, nesterov, units):
    batches = [(np.float32(units) * X[i : i + 20 + i], Y[i : i + 20 + i]) for i in range(13)]
    if from_gradient:
        matrix = tf.Variable(RNG.normal(size=(3, 2)), dtype=tf.float32)
        model, read, inputs = matrix, matrix.numpy, batches
        predict = lambda x: x @ matrix  # noqa: E731
    else:
        predict = model = model_of(layers.Dense(2))
        read = lambda: np.vstack(model.get_weights())  # noqa: E731
        inputs = [(np.hstack([x, np.ones((len(x), 1))]), y) for x, y in batches]
    start = read()
    kfac = Kfac(model, learning_rate=RATE, inverse_period=PERIOD, factor_decay=DECAY)
    kfac.settle(tuning.ADAM if nesterov else tuning.FOR_PPO)
    for x, y in batches:
        kfac.minimize(lambda x=x, y=y: tf.reduce_mean((predict(tf.constant(x)) - y) ** 2))
    expected = slow_steps(start.astype("f8"), inputs, from_gradient, nesterov)
    np.testing.assert_allclose(read() - start, expected - start, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize("max_factor_width", [1024, 2])
def test_a_feature_in_large_units_is_learnt(max_factor_width):
    model = model_of(layers.Dense(1, kernel_initializer="zeros"))
    model.compile(Kfac(model, max_factor_width=max_factor_width), "mse", steps_per_execution=400)
    x, y = np.tile(X * np.float32([1, 1, 1e4]), (200, 1)), np.tile(X @ [0.5, -0.3, 0.2], 200)
    assert model.fit(x, y, 32, 3, 0).history["loss"][-1] < 0.01 * y.var()


@pytest.mark.parametrize(
    ("sizes", "rate"), [((8, 2), 0.01), ((900, 64), 0.01), ((300, 256, 5), 0.005)]
)
def test_the_default_rate_falls_with_the_root_of_the_width(sizes, rate):
    model = model_of(*map(layers.Dense, sizes))
    assert Kfac(model, scaling="adam").settings["learning_rate"] == pytest.approx(rate)
    assert Kfac(model, scaling="adam", learning_rate=0.0).settings["learning_rate"] == 0


def test_every_kind_of_block_learns_and_no_matrix_keeps_a_diagonal(capsys):
    tf_keras.utils.set_random_seed(0)
    tokens = layers.Input([6], dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(5, 10)(tokens))
    x = layers.Conv1D(3, 2)(x + layers.MultiHeadAttention(2, 4)(x, x))
    model = tf_keras.Model(tokens, layers.Dense(9)(layers.Dense(7)(layers.Flatten()(x))))
    kfac = Kfac(model, max_factor_width=6, learning_rate=0.02)
    model.compile(kfac, "cosine_similarity")  # which has no likelihood
    x = RNG.integers(5, size=(32, 6))
    losses = model.fit(x, np.eye(9)[2 * x[:, 4]], 32, 50, 0).history["loss"]
    assert losses[-1] < -0.9 and not capsys.readouterr().err
    plan = kfac.describe()
    assert (
        "query/kernel" in plan and "rows block-diagonal 2 x 5, columns block-diagonal 2 x 4" in plan
    )
    assert "Kronecker 5 x 3" in plan and "fallback" not in plan
    assert kfac.state_bytes == sum(
        4 * x.shape.num_elements() for k, x in kfac.state_variables().items() if "block" in k
    )


@pytest.mark.parametrize(
    ("given", "scaling"),
    [
        ({}, "adam"),
        ({"learning_rate": 3e-3, "momentum": 0.8}, "adam"),
        ({"kl_clip": 0.02}, "natural"),
        ({"damping": 0.1}, "natural"),
        ({"learning_rate": 0.5}, "adam"),
        ({"scaling": "natural"}, "natural"),
    ],
)
def test_fit_takes_adams_scaling_unless_the_settings_are_the_natural_gradients(given, scaling):
    model = model_of(layers.Dense(2))
    kfac = Kfac(model, **given)
    model.compile(kfac, "mse")
    assert kfac.scaling == scaling and given.items() <= kfac.settings.items()


@pytest.mark.parametrize("is_restored_first", [False, True])
def test_a_checkpoint_goes_on_exactly(is_restored_first, tmp_path):
    def compiled(path=None):
        model = model_of(layers.Dense(2))
        checkpoint = tf.train.Checkpoint(model=model, kfac=Kfac(model))
        if path and is_restored_first:
            checkpoint.read(path)
        model.compile(checkpoint.kfac, "mse", run_eagerly=True)
        if path and not is_restored_first:
            checkpoint.read(path)
        return checkpoint

    one = compiled()
    one.model.fit(X, Y, 16, verbose=0)
    other = compiled(one.write(str(tmp_path / "ckpt")))
    one.model.save(tmp_path / "model.keras")
    models = (one.model, other.model, tf_keras.models.load_model(tmp_path / "model.keras"))
    for model in models:
        model.run_eagerly = True
        model.fit(X, Y, 16, verbose=0, shuffle=False)
    for model in models[1:]:
        np.testing.assert_equal(model.get_weights(), one.model.get_weights())


def test_what_is_not_finite_is_skipped_and_then_stops_it():
    model = model_of(layers.Dense(2, name="only"))
    kfac, before = Kfac(model, scaling="adam"), model.get_weights()
    with pytest.raises(TrainingError, match="gradient of only is not finite.*learning rate"):
        for _ in range(10):
            kfac.minimize(lambda: tf.reduce_mean(model(X * np.nan)))
    np.testing.assert_equal(model.get_weights(), before)


def test_the_natural_gradients_settings_are_refused():
    model = model_of(layers.Dense(2))
    with pytest.raises(ConfigError, match="Kfac.kl_clip"):
        Kfac(model, scaling="adam", kl_clip=0.1)
    with pytest.raises(ConfigError, match="needs a trust region"):
        Kfac(model, scaling="adam").resize_step({}, 0.0)
    with pytest.raises(ConfigError, match="needs Kfac.scaling = 'adam'"):
        make_agent(tfa_ext.RndPpoAgent, optimizer=functools.partial(Kfac, damping=0.1))
    with pytest.raises(ConfigError, match="needs Kfac.scaling = 'natural'"):
        make_agent(tfa_ext.AcktrAgent, optimizer=functools.partial(Kfac, scaling="adam"))
    with pytest.raises(ConfigError, match="without weight decay"):
        make_agent(tfa_ext.AcktrAgent, optimizer=functools.partial(Kfac, use_ema=True))


@pytest.mark.parametrize("kind", ["dense", "pixels", "recurrent"])
def test_ppo_steps_alike_in_chunks_and_under_xla(kind):
    """Five samples to a chunk leave padding. The second update is in the first one's bases."""
    network = functools.partial(
        tfa_ext.ActorCriticNetwork,
        hidden_sizes=(4,),
        shared=True,
        conv_layers=[(2, 2, 12)],
        recurrent=kind == "recurrent",
    )
    options = {"observation": IMAGE} if kind == "pixels" else {}
    options |= {"optimizer": Kfac, "network": network, "num_epochs": 1, "num_minibatches": 2}
    states, rollout = [], None
    for chunk_size in (None, 5):
        agent = make_agent(tfa_ext.RndPpoAgent, use_rnd=False, chunk_size=chunk_size, **options)
        assert agent.optimizer.suits_xla
        is_on = kind == "dense" and not chunk_size
        compiles(agent, is_on)
        agent.executor.placement = agent.executor.placement.within(chunk_size or 256, is_on)
        before, rollout = state_of(agent), rollout or random_rollout(agent, 6, 14)
        for _ in range(2):
            agent.conclude(agent.update(rollout))
        states.append(state_of(agent))
    assert states[0]["optimizer/adam/refreshed_at"] == 2
    assert_same_update(before, *states, tolerance=0.02)
