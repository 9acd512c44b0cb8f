"""`Kfac` under `model.compile` and `model.fit`."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ext import ConfigError, Kfac
from tfa_ext.kfac.keras_losses import likelihood_of

layers, losses = tf_keras.layers, tf_keras.losses
X = np.random.default_rng(0).normal(size=(256, 3)).astype("float32")
CLASSES = (X[:, 0] > 0).astype(int) + (X[:, 1] > 0)


def dense(*stack):
    tf_keras.utils.set_random_seed(0)
    return tf_keras.Sequential([layers.Input([3]), *stack])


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
    np.testing.assert_equal(
        *(
            {k: v.numpy() for k, v in m.optimizer.kfac.state_variables().items()}
            for m in (model, loaded)
        )
    )
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    loaded.train_on_batch(X, CLASSES)
    assert loaded.optimizer.kfac.state_variables()["step"] == 33


def test_a_regressor_takes_the_same_steps_in_any_units():
    weights = []
    for unit in (1.0, 1000.0):
        model = dense(layers.Dense(1), layers.Rescaling(unit))
        model.compile(Kfac(model, kl_clip=0.1, inverse_period=1), "mse")
        model.fit(X, unit * (X @ [2, -1, 0.5] + 0.1 * np.sin(9 * X[:, 0])), 64, 20, 0)
        weights.append(model.get_weights()[0][:, 0])
    np.testing.assert_allclose(weights, [[2, -1, 0.5]] * 2, atol=0.05)


@pytest.mark.parametrize("from_logits", [False, True])
def test_the_kl_of_a_weighted_binary_loss(from_logits):
    rng = np.random.default_rng(0)
    (p, q), weights = rng.uniform(0.1, 0.9, (2, 5, 3)), rng.random(5)
    old, new = (tf.constant(np.log(x / (1 - x)) if from_logits else x, tf.float32) for x in (p, q))
    head = likelihood_of(
        losses.BinaryCrossentropy(from_logits), 0.5, old, old, tf.constant(weights)
    )
    terms = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
    assert float(head.kl(old, new)) == pytest.approx(
        0.5 * np.average(terms.mean(1), 0, weights), 1e-4
    )


def test_what_cannot_work_is_refused():
    model, other = dense(layers.Dense(1)), dense(layers.Dense(1))
    with pytest.raises(ConfigError, match="new Kfac"):
        model.compile(Kfac(other), "mse")
    with pytest.raises(ConfigError, match="jit_compile"):
        model.compile(Kfac(model), "mse", jit_compile=True)
    model.compile(Kfac(model), "hinge", run_eagerly=True)
    with pytest.raises(ConfigError, match="likelihood behind the loss hinge"):
        model.train_on_batch(X, X[:, 0])
    model.compile("sgd", "hinge", run_eagerly=True)
    assert model.train_on_batch(X, X[:, 0]) > 0
