"""Run in a fresh process by test_kfac_steps.py: devices must be set before TensorFlow starts."""

import tfa_ext  # noqa: F401

# isort: split
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ext.errors import ConfigError
from tfa_ext.kfac.optimizer import Kfac

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
rng = np.random.default_rng(0)
X = tf.constant(rng.normal(size=(10, 5, 6, 2)), tf.float32)
NOISE = tf.constant(rng.normal(size=(10, 3)), tf.float32)


def train(strategy, compile_step):
    layers = tf_keras.layers
    with strategy.scope():
        model = tf_keras.Sequential(
            [layers.Input((5, 6, 2)), layers.Conv2D(2, 2), layers.Flatten(), layers.Dense(3)]
        )
        scale = tf.Variable([1.0, 2.0, 3.0])
        kfac = Kfac([model, scale], inverse_period=2, max_factor_width=20)
    assert "Kronecker" in kfac.describe()
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(0, 0.3, array.shape) for array in model.get_weights()])
    variables = [*model.trainable_variables, scale]

    def replica():
        first = tf.distribute.get_replica_context().replica_id_in_sync_group
        rows = tf.range(first, 10, strategy.num_replicas_in_sync)
        x, noise = tf.gather(X, rows), tf.gather(NOISE, rows)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x) * scale - 1) ** 2) / 10
        sums = kfac.factor_sums(lambda: tf.reduce_sum(model(x) * scale * noise, 1), None, rows)
        return tape.gradient(loss, variables), sums

    def step():
        parts = strategy.run(replica)
        gradients, sums = tf.nest.map_structure(lambda t: strategy.reduce("sum", t, None), parts)
        kfac.update_factors(sums)
        kfac.refresh_inverses()
        return kfac.apply_gradients(zip(gradients, variables, strict=True))

    run = compile_step(step)
    for index in range(4):
        if index % 2:  # cross-replica context with and without the scope
            with strategy.scope():
                stats = run()
        else:
            stats = run()
        kfac.raise_if_failing()
    assert stats["is_preconditioned"] == 1
    if strategy.num_replicas_in_sync > 1:
        with pytest.raises(ConfigError, match="strategy.run"):
            strategy.run(kfac.refresh_inverses)
    return [strategy.experimental_local_results(variable) for variable in variables]


one = train(tf.distribute.get_strategy(), lambda step: step)
two = train(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), tf.function)
for (expected,), copies in zip(one, two, strict=True):
    assert len(copies) == 2
    for copy in copies:
        np.testing.assert_allclose(copy.numpy(), expected.numpy(), atol=1e-4)
