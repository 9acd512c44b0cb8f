"""The trust region, the schedule of decompositions, failures and resuming."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from commands import Python

from tfa_ext.errors import TrainingError
from tfa_ext.kfac.likelihoods import sampled_gaussian_log_likelihood
from tfa_ext.kfac.optimizer import Kfac

layers = tf_keras.layers
X = np.random.default_rng(0).normal(size=(32, 5)).astype("float32")
Y = X[:, :2] * X[:, 2:4]


def mlp():
    tf_keras.utils.set_random_seed(0)
    return tf_keras.Sequential(
        [layers.Input((5,)), layers.Dense(12, "relu"), layers.Dense(7, "tanh"), layers.Dense(2)]
    )


def trainer(model, kfac):
    """Deterministic: the sampled labels' errors are fixed."""

    def train(x=X, y=Y, noise=X[::-1, :2]):
        def losses():
            outputs = model(x)
            return tf.reduce_mean((outputs - y) ** 2), tf.reduce_sum(outputs * noise, 1)

        return kfac.minimize(losses)

    return train


def weights(model):
    return np.concatenate([array.ravel() for array in model.get_weights()])


def test_trust_region_momentum_and_schedule_follow_the_formulas():
    model = tf_keras.Sequential([layers.Input((5,)), layers.Dense(2, use_bias=False)])
    schedule = tf_keras.optimizers.schedules.ExponentialDecay(0.4, 1, 0.5)
    kfac = Kfac(model, learning_rate=schedule, kl_clip=0.002, momentum=0.8, damping=0.05)
    kfac.learning_rate_scale.assign(0.7)
    kfac.update_factors(kfac.factor_sums(lambda: tf.reduce_sum(model(X) * Y, 1)))
    fisher = np.kron(X.T @ X / 32, Y.T @ Y / 32) + 0.05 * np.eye(10)
    expected, momentum = weights(model), 0
    for step, size in enumerate([50, 3, 0.01, 10]):
        gradient, rate = size * X[step : step + 2].ravel(), 0.7 * 0.4 * 0.5**step
        if step == 0:  # no decomposition yet
            direction, scale, kl = gradient, 0.5 / np.linalg.norm(gradient), 0
        else:
            kfac.refresh_inverses()
            direction = np.linalg.solve(fisher, gradient)
            q = rate**2 * direction @ gradient
            scale, kl = min(1, np.sqrt(0.002 / q)), min(q, 0.002) / 2
        stats = kfac.apply_gradients([(gradient.reshape(5, 2), model.weights[0])])
        momentum = 0.8 * momentum + scale * direction
        expected = expected - 0.2 * rate * momentum
        np.testing.assert_allclose(weights(model), expected, atol=1e-6)
        assert float(stats["trust_region_scale"]) == pytest.approx(scale, rel=1e-4)
        assert float(stats["predicted_kl"]) == pytest.approx(kl, rel=1e-4)


def test_predicted_kl_is_the_measured_kl():
    model = tf_keras.Sequential([layers.Input((5,)), layers.Dense(2)])
    kfac, x = Kfac(model, momentum=0.0, damping=1e-4), np.tile(X, (300, 1))
    before = model(x)

    def losses():
        outputs = model(x)
        return tf.reduce_mean((outputs - 9) ** 2), sampled_gaussian_log_likelihood(outputs)

    predicted = float(kfac.minimize(losses)["predicted_kl"])
    measured = 0.5 * np.sum((model(x) - before) ** 2, 1).mean()
    assert predicted == pytest.approx(0.0005) and measured == pytest.approx(0.0005, rel=0.1)


def test_decompositions_are_spread_and_never_older_than_the_period():
    model = mlp()
    kfac = Kfac(model, inverse_period=4)
    train = trainer(model, kfac)
    for step in range(10):
        stats = train()
        assert (kfac.state_variables()["decomposed_at"].numpy() == step + 1).sum() <= 2
        assert stats["inverse_age"] < 4
        assert stats["is_preconditioned"] == (step >= 2)


@pytest.fixture(scope="module")
def compiled():
    model = mlp()
    kfac = Kfac(model, inverse_period=2, kl_clip=0.05, max_factor_width=8)
    variables = [*model.variables, *kfac.state_variables().values()]
    return model, kfac, tf.function(trainer(model, kfac)), [(v, v.numpy()) for v in variables]


@pytest.fixture
def run(compiled):
    *parts, initial = compiled
    for variable, value in initial:
        variable.assign(value)
    model, kfac, train = parts
    return model, kfac, lambda x=X, y=Y: train(tf.constant(x), tf.constant(y))


def test_compiled_learns_and_matches_eager(run):
    model, _, train = run
    twin = mlp()
    train_twin = trainer(twin, Kfac(twin, inverse_period=2, kl_clip=0.05, max_factor_width=8))
    for _ in range(4):
        first, _ = train()["loss"], train_twin()
    np.testing.assert_allclose(weights(model), weights(twin), atol=1e-4)
    assert [train()["loss"] for _ in range(150)][-1] < 0.1 * first


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (0 * X, Y),
        (0 * X + 3, Y),
        (X[:, :1] + 0 * X, Y),
        (1e6 * X, Y),
        (X, 1e12 * Y),
        (1e-20 * X, Y),
    ],
    ids=["zero", "constant", "rank one", "huge inputs", "huge targets", "tiny inputs"],
)
def test_singular_factors_and_wild_scales_train(run, x, y):
    model, _, train = run
    before = weights(model)
    stats = [train(x, y) for _ in range(40)][-1]
    assert np.isfinite(weights(model)).all() and (weights(model) != before).any()
    assert stats["is_preconditioned"] == 1 and stats["skipped_steps"] == 0


def test_occasional_bad_batches_are_skipped_and_counted(run):
    model, kfac, train = run
    for _ in range(12):
        train()
        before = weights(model)
        stats = train(np.nan * X)
        np.testing.assert_array_equal(weights(model), before)
    assert stats["skipped_steps"] == stats["skipped_factor_updates"] == 12
    assert all(np.isfinite(variable).all() for variable in kfac.state_variables().values())


def test_repeated_bad_gradients_stop_compiled_code_with_the_cause(run):
    model, kfac, train = run
    cause = f"the gradient of {model.layers[0].name} is not finite"
    for _ in range(9):
        train(y=np.nan * Y)
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        train(y=np.nan * Y)
    with pytest.raises(TrainingError, match=cause):
        kfac.raise_if_failing()


def test_repeated_bad_factors_name_their_layer():
    model = mlp()
    kfac = Kfac(model)
    sums = kfac.factor_sums(lambda: model(X)[:, 0])
    sums["block1/output"] *= np.inf
    for _ in range(10):
        kfac.raise_if_failing()
        kfac.update_factors(sums)
    with pytest.raises(TrainingError, match=f"Fisher factor of {model.layers[1].name} is not"):
        kfac.raise_if_failing()


def test_bad_learning_rate_is_named(run):
    _, kfac, train = run
    kfac.learning_rate_scale.assign(np.nan)
    with pytest.raises(tf.errors.InvalidArgumentError, match="learning rate is not finite"):
        for _ in range(10):
            train()


def test_failed_decomposition_keeps_the_last_good_one_and_then_stops(run):
    model, kfac, train = run
    for _ in range(3):
        train()
    state = kfac.state_variables()
    good = state["block0/input0_0/vectors"].numpy()
    state["block0/input0_0"].assign(np.nan * good)
    stats = [train() for _ in range(6)][-1]
    np.testing.assert_array_equal(state["block0/input0_0/vectors"], good)
    assert stats["skipped_steps"] == 0 and stats["inverse_age"] >= 6
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be decomposed"):
        for _ in range(20):
            train()


@pytest.mark.parametrize("by_checkpoint", [True, False])
def test_resumed_run_is_identical_and_repeats_no_cold_start(tmp_path, by_checkpoint):
    model, twin = mlp(), mlp()
    kfac, resumed = Kfac(model), Kfac(twin)
    for _ in range(4):
        trainer(model, kfac)()
    if by_checkpoint:
        path = tf.train.Checkpoint(model=model, kfac=kfac).write(str(tmp_path / "state"))
        tf.train.Checkpoint(model=twin, kfac=resumed).read(path).assert_consumed()
    else:
        twin.set_weights(model.get_weights())
        for name, variable in resumed.state_variables().items():
            variable.assign(kfac.state_variables()[name])
    trainer(model, kfac)()
    assert trainer(twin, resumed)()["is_preconditioned"] == 1
    np.testing.assert_array_equal(weights(twin), weights(model))


def test_two_devices_match_one(tmp_path):
    Python(tmp_path, str(Path(__file__).with_name("kfac_two_devices.py"))).finish(0)
