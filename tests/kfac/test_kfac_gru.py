"""Our GRU against Keras's cell, and its step against a dense solve."""

import numpy as np
import tensorflow as tf
import tf_keras

from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.networks.gru import Gru

SEQUENCES, STEPS, FEATURES, UNITS = 5, 4, 2, 3


def test_each_matrix_gets_the_kronecker_product_of_its_steps():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return tf.constant(rng.normal(0.2, 1, shape), tf.float32)

    x, state = normal(SEQUENCES, STEPS, FEATURES), normal(SEQUENCES, UNITS)
    mix, starts = normal(SEQUENCES, STEPS, UNITS), tf.constant(rng.random((SEQUENCES, STEPS)) < 0.3)
    gru, rows = Gru(UNITS), tf.reshape(x, [-1, FEATURES])
    gru(rows, state, starts)
    gru.bias.assign(normal(2, 3 * UNITS))

    # Keras's cell with a bias of its own for each row, whose gradient is that row's derivative.
    inputs, derivatives, outputs = [], [], []
    for b in range(SEQUENCES):
        cell, h = tf_keras.layers.GRUCell(UNITS), state[b : b + 1]
        cell.build([1, FEATURES])
        cell.set_weights(gru.get_weights())
        biases, total = [tf.identity(gru.bias) + 0.0 for _ in range(STEPS)], 0.0
        with tf.GradientTape() as tape:
            tape.watch(biases)
            for t in range(STEPS):
                cell.__dict__["bias"], h = biases[t], 0 * h if starts[b, t] else h
                inputs.append((np.append(x[b, t], 1), np.append(h, 1)))
                h = cell.call(x[b : b + 1, t], h)[0]
                outputs.append(h[0])
                total += tf.reduce_sum(h * mix[b, t])
        derivatives += tape.gradient(total, biases)
    np.testing.assert_allclose(gru(rows, state, starts)[0], outputs, atol=1e-5)

    options = {"damping": 0.05, "kl_clip": 1e9, "momentum": 0.0, "inverse_period": 1}
    kfac = Kfac(gru, learning_rate=1.0, **options)
    assert "fallback" not in kfac.describe()
    sums = tf.function(kfac.factor_sums)(
        lambda: tf.reduce_sum(gru(rows, state, starts)[0] * tf.reshape(mix, [-1, UNITS]), 1)
    )
    kfac.update_factors(sums)
    kfac.refresh_inverses()
    before, gradients = gru.get_weights(), [normal(*w.shape) for w in gru.weights]
    kfac.apply_gradients(zip(gradients, gru.weights, strict=True))
    steps = [old - new for old, new in zip(before, gru.get_weights(), strict=True)]
    for part in (0, 1):
        a, g = np.array([each[part] for each in inputs]), np.array(derivatives)[:, part]
        fisher = np.kron(a.T @ a / len(a), g.T @ g / len(a))
        gradient = np.append(gradients[part], gradients[2][part])
        expected = np.linalg.solve(fisher + 0.05 * np.eye(len(fisher)), gradient)
        np.testing.assert_allclose(np.append(steps[part], steps[2][part]), expected, atol=2e-3)
