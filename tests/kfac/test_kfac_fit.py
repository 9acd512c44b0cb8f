"""`Kfac` under `model.compile` and `model.fit`."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from commands import Python

from tfa_ext import ConfigError, Kfac
from tfa_ext.kfac.keras_losses import likelihood_of

STORED = Path(__file__).with_name("stored_model")
layers, losses = tf_keras.layers, tf_keras.losses
X = np.random.default_rng(0).normal(size=(256, 3)).astype("float32")
CLASSES = (X[:, 0] > 0).astype(int) + (X[:, 1] > 0)


def dense(*stack):
    tf_keras.utils.set_random_seed(0)
    return tf_keras.Sequential([layers.Input([3]), *stack])


def state_of(model):
    return {name: v.numpy() for name, v in model.optimizer.kfac.state_variables().items()}


def test_a_classifier_learns_with_callbacks_metrics_weights_and_saving(tmp_path):
    model = dense(layers.Dropout(0.02), layers.Dense(3, "softmax"))
    kfac = Kfac(model, kl_clip=0.05, inverse_period=1, learning_rate=0.5)
    model.compile(optimizer=kfac, loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    # Most rows are mislabelled, and have no weight.
    x, y = np.tile(X, (3, 1)), np.concatenate([CLASSES, 2 - CLASSES, 2 - CLASSES])
    halving = tf_keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 / (1 + epoch // 3))
    history = model.fit(
        x,
        y,
        100,
        4,
        0,
        [halving],
        validation_data=(X, CLASSES),
        sample_weight=1.0 * (np.arange(768) < 256),
    ).history
    assert history["val_accuracy"][-1] > 0.7 > history["accuracy"][-1]
    assert kfac.learning_rate_scale.numpy() == 0.5 and model.optimizer.iterations == 32

    model.save(tmp_path / "model.keras")
    loaded = tf_keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(state_of(loaded), state_of(model))
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    loaded.run_eagerly = True
    loaded.train_on_batch(X, CLASSES)
    assert loaded.optimizer.kfac.state_variables()["step"] == 33


def test_a_regressor_takes_the_same_steps_in_any_units_and_does_not_overshoot():
    weights = []
    for unit in (1.0, 1000.0):
        model = dense(layers.Dense(1), layers.Rescaling(unit))
        model.compile(Kfac(model, kl_clip=0.1, inverse_period=1), "mse")
        y = unit * (X @ [2, -1, 0.5] + 0.1 * np.sin(9 * X[:, 0]))
        history = model.fit(X, y, 64, 14, 0).history["loss"]
        assert max(history[4:]) < 0.05 * history[0]
        weights.append(model.get_weights()[0][:, 0])
    np.testing.assert_allclose(weights, [[2, -1, 0.5]] * 2, atol=0.05)


@pytest.mark.parametrize("from_logits", [False, True])
def test_the_fisher_of_a_weighted_binary_loss(from_logits):
    tf_keras.utils.set_random_seed(0)
    rng, copies = np.random.default_rng(0), 20_000
    p, weights = rng.uniform(0.2, 0.8, (5, 3)), rng.random(5)
    logits = tf.constant(np.tile(np.log(p / (1 - p)), (copies, 1)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        output, loss = logits if from_logits else tf.sigmoid(logits), losses.BinaryCrossentropy
        head = likelihood_of(loss(from_logits), 0.5, output, output, np.tile(weights, copies))
        sampled = head.sampled(output)
    squares = tape.gradient(sampled, logits).numpy().reshape(copies, 5, 3) ** 2
    expected = 0.5 * p * (1 - p) * weights[:, None] / weights.mean() / 3
    np.testing.assert_allclose(squares.mean(0), expected, rtol=0.05)


def test_a_step_calls_the_model_once():
    class Counting(layers.Layer):
        def build(self, _):
            self.calls = self.add_weight("calls", (), initializer="zeros", trainable=False)

        def call(self, x):
            self.calls.assign_add(1)
            if tf.reduce_sum(x) > 1e9:  # needs AutoGraph, as it gets under other optimisers
                x = -x
            return x

    model = dense(Counting(), layers.BatchNormalization(momentum=0.7), layers.Dense(1))
    model.compile(Kfac(model, inverse_period=1), "mse")
    model.fit(X, X[:, 0], 200, 1, 0, shuffle=False)
    assert model.layers[0].calls == 2
    expected = 0.7 * 0.3 * X[:200].mean(0) + 0.3 * X[200:].mean(0)
    np.testing.assert_allclose(model.layers[1].moving_mean, expected, atol=1e-6)


def test_a_stateful_layer_ends_a_step_as_under_sgd():
    x, states = X[:8].reshape(4, 2, 3), []
    for optimizer in (Kfac, lambda _: "sgd"):
        tf_keras.utils.set_random_seed(0)
        rnn = layers.SimpleRNN(2, stateful=True)
        model = tf_keras.Sequential([layers.Input(batch_shape=x.shape), rnn])
        model.compile(optimizer(model), "mse", run_eagerly=True)
        model.train_on_batch(x, X[:4, :2])
        states.append(rnn.states[0].numpy())
    np.testing.assert_array_equal(*states)


@pytest.mark.parametrize("by_schedule", [False, True])
def test_a_rate_that_rises_from_zero_keeps_the_step_in_its_region(by_schedule):
    rates = [0.0, 0.0, 0.0, 5.0]
    schedule = tf_keras.optimizers.schedules.PiecewiseConstantDecay([0, 1, 2], rates)
    model = dense(layers.Dense(1))
    given = schedule if by_schedule else 0.1
    kfac = Kfac(model, scaling="natural", learning_rate=given, momentum=0.5)
    model.compile(kfac, "mse", run_eagerly=True)
    before, y = model(X), X @ np.float32([[2], [-1], [0.5]])
    for rate in rates:
        if not by_schedule:
            model.optimizer.learning_rate = rate
        model.train_on_batch(X, y)
        assert model.optimizer.learning_rate == rate
    kl = 0.5 * np.mean((model(X) - before) ** 2) / np.mean((before - y) ** 2)
    assert kl == pytest.approx(0.5**2 * kfac.target_kl, rel=0.3)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("name", ["model.keras", "model.h5", "folder"])
def test_a_model_saved_at_rate_zero_loads_and_goes_on(name, tmp_path):
    model = dense(layers.Dense(1))
    model.compile(Kfac(model, damping=0.3), "mse", run_eagerly=True)
    model.train_on_batch(X, X[:, 0])
    model.optimizer.learning_rate = 0.0
    model.save(tmp_path / name)
    loaded = tf_keras.models.load_model(tmp_path / name)
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    if name != "folder":
        np.testing.assert_equal(state_of(loaded), state_of(model))
    loaded.run_eagerly = True
    first, second = (loaded.train_on_batch(X, X[:, 0]) for _ in range(2))
    loaded.optimizer.learning_rate = 0.25
    assert [loaded.train_on_batch(X, X[:, 0]) for _ in range(2)][-1] < first == second


def test_a_stored_model_opens_whole_and_goes_on():
    """Beside it are its data, its predictions and its optimiser's state, from its release."""
    model = tf_keras.models.load_model(STORED / "model.keras")
    then = dict(np.load(STORED / "expected.npz"))
    x, y, predictions = (then.pop(name) for name in ("x", "y", "predictions"))
    np.testing.assert_allclose(model(x), predictions, atol=1e-6)
    np.testing.assert_equal({f"kfac/{k}": v for k, v in state_of(model).items()}, then)
    settings = {"learning_rate": 0.25, "kl_clip": 0.03, "damping": 0.02, "momentum": 0.6}
    assert settings.items() < model.optimizer.get_config().items()
    model.run_eagerly = True
    history = model.fit(x, y, 48, 3, 0).history
    assert history["loss"][-1] < history["loss"][0] and "accuracy" in history
    assert model.optimizer.iterations == state_of(model)["replanned/factor_updates"] == 9


@pytest.mark.parametrize(
    "lines",
    [
        "model = tf_keras.Sequential([tf_keras.layers.Dense(3, 'softmax', input_shape=[5])])\n"
        "model.compile(tfa_ext.Kfac(model), 'sparse_categorical_crossentropy')",
        f"model = tf_keras.models.load_model({str(STORED / 'model.keras')!r})",
    ],
    ids=["compile", "load"],
)
def test_it_may_be_the_first_use_of_the_package_in_a_process(lines, tmp_path):
    program = f"""
import tfa_ext, numpy, tf_keras
{lines}
model.run_eagerly = True
before = model.get_weights()[-1]
model.train_on_batch(numpy.eye(5), numpy.zeros(5))
assert model.get_weights()[-1][0] != before[0]
"""
    Python(tmp_path, "-c", program).finish(0)


def test_keras_itself_is_left_alone():
    model, other = dense(layers.Dense(1)), dense(layers.Dense(1))
    model.compile(Kfac(model), "mse")
    for method in (other.compile, other.train_step, other._get_optimizer):
        assert method.__code__.co_filename.startswith(str(Path(tf_keras.__file__).parent))


def test_a_train_step_of_ones_own_is_used():
    class Negating(tf_keras.Sequential):
        def train_step(self, data):
            return self.optimizer.train_step((data[0], -data[1]))

    class Delegating(tf_keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    def train(kind, y):
        tf_keras.utils.set_random_seed(0)
        model = kind([layers.Input([3]), layers.Dense(1)])
        model.compile(Kfac(model), "mse", run_eagerly=True)
        model.train_on_batch(X, y)
        return model.get_weights()

    np.testing.assert_equal(train(Negating, -X[:, 0]), train(tf_keras.Sequential, X[:, 0]))
    with pytest.raises(ConfigError, match=r"self.optimizer.train_step\(data\)"):
        train(Delegating, X[:, 0])


def test_what_cannot_work_is_refused():
    model, other = dense(layers.Dense(1)), dense(layers.Dense(1))
    kfac = Kfac(other)
    other.layers[0].trainable = False
    with pytest.raises(ConfigError, match="new Kfac"):
        other.compile(kfac, "mse")
    with pytest.raises(ConfigError, match="jit_compile"):
        model.compile(Kfac(model), "mse", jit_compile=True)
    model.compile(Kfac(model, scaling="natural"), "hinge", run_eagerly=True)
    with pytest.raises(ConfigError, match="likelihood behind the loss hinge"):
        model.train_on_batch(X, X[:, 0])
    with pytest.raises(ConfigError, match="no labels"):
        model.train_on_batch(X)
    model.compile("sgd", "hinge", run_eagerly=True)
    assert model.train_on_batch(X, X[:, 0]) > 0
