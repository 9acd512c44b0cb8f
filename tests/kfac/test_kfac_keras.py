"""What `Kfac` has in common with every Keras optimiser, and files of earlier releases."""

import numpy as np
import pytest
import store_models
import tensorflow as tf
import tf_keras

from tfa_ext import ConfigError, Kfac

STORED = store_models.FORMAT_3
layers, schedules = tf_keras.layers, tf_keras.optimizers.schedules
RNG = np.random.default_rng(0)
X, Y = RNG.normal(1, (1, 2, 0.5), (21, 3)).astype("f4"), RNG.normal(0, 3, (21, 2)).astype("f4")
each_scaling = pytest.mark.parametrize("scaling", ["adam", "natural"])


def compiled(scaling, is_eager=True, dtype="float32", is_sparse=False, **options):
    tf_keras.utils.set_random_seed(0)
    dense = layers.Dense(2, bias_initializer="ones", dtype=dtype)
    model = tf_keras.Sequential([layers.Input([3], dtype=dtype, sparse=is_sparse), dense])
    kfac = Kfac(model, scaling=scaling, inverse_period=1, **{"learning_rate": 0.1} | options)
    model.compile(kfac, "mse", run_eagerly=is_eager)
    return model


def weights(model):
    """With the bias as their last row."""
    return np.vstack(model.get_weights())


def step(model, x=X):
    tf.random.set_seed(0)
    model.train_on_batch(x, Y)
    return weights(model)


@each_scaling
@pytest.mark.parametrize(
    ("option", "clip"),
    [
        ("clipvalue", lambda parts: [np.clip(x, -0.4, 0.4) for x in parts]),
        ("clipnorm", lambda parts: [x * min(1, 0.4 / np.linalg.norm(x)) for x in parts]),
        ("global_clipnorm", lambda xs: [0.4 * x / np.linalg.norm(np.vstack(xs)) for x in xs]),
    ],
)
def test_the_rule_gets_the_clipped_gradient_of_the_compiled_loss(scaling, option, clip):
    model, seen = compiled(scaling, **{option: 0.4}), []
    rule = model.optimizer.kfac._rule
    apply, rule.apply = rule.apply, lambda gradients: seen.extend(gradients) or apply(gradients)
    errors = X @ weights(model)[:3] + weights(model)[3] - Y
    step(model)
    expected = np.vstack(clip([2 * X.T @ errors / Y.size, 2 * errors.sum(0) / Y.size]))
    divisor = 2 * np.mean(errors**2) if scaling == "natural" else 1
    np.testing.assert_allclose(np.vstack(seen), expected / divisor, rtol=1e-4)


@each_scaling
def test_weight_decay_is_decoupled_and_spares_what_is_excluded(scaling):
    model = compiled(scaling, weight_decay=0.7)
    model.optimizer.kfac.exclude_from_weight_decay(var_names=["bias"])
    decay = 0.1 * 0.7 * weights(model) * [[1], [1], [1], [0]]
    moved = step(model)
    np.testing.assert_allclose(moved, step(compiled(scaling)) - decay, atol=1e-6)
    np.testing.assert_array_equal(step(model, X * np.nan), moved)


def test_weight_decay_follows_the_rate_in_a_loop_of_ones_own():
    weight = tf.Variable([2.0, -3.0])
    kfac = Kfac([weight], scaling="adam", learning_rate=0.2, weight_decay=0.5)
    minimize = tf.function(lambda: kfac.minimize(lambda: 0 * tf.reduce_sum(weight)))
    minimize()
    kfac.learning_rate = 0.6
    minimize()
    np.testing.assert_allclose(weight, np.multiply([2, -3], 0.9 * 0.7), rtol=1e-6)


@each_scaling
def test_fit_ends_on_the_moving_average(scaling):
    model, plain = compiled(scaling, use_ema=True, ema_momentum=0.6), compiled(scaling)
    for each in (model, plain):
        each.set_weights([2 * x for x in each.get_weights()])
    average = weights(plain)
    for _ in range(3):
        average = 0.6 * average + 0.4 * step(plain)
        np.testing.assert_array_equal(step(model), weights(plain))
    model.optimizer.finalize_variable_values(model.trainable_variables)
    np.testing.assert_allclose(weights(model), average, atol=1e-6)


def test_what_is_set_after_the_step_was_traced_takes_effect():
    traced, eager = compiled("adam", is_eager=False), compiled("adam")
    schedule = schedules.PiecewiseConstantDecay([1], [0.3, 0.0])
    for model in (traced, eager):
        first = step(model)
        model.optimizer.kfac.weight_decay = 0.5
        model.optimizer.use_ema = True
        model.optimizer.learning_rate = schedule
        second = step(model)
        np.testing.assert_array_equal(step(model), second)
        model.optimizer.finalize_variable_values(model.trainable_variables)
        np.testing.assert_allclose(weights(model), second + 0.99**2 * (first - second), atol=1e-6)
    np.testing.assert_allclose(second, weights_of_second_step(), atol=1e-6)
    np.testing.assert_allclose(weights(traced), weights(eager), atol=1e-6)


def weights_of_second_step():
    model = compiled("adam")
    first = step(model)
    return first + 3 * (step(model) - first) - 0.3 * 0.5 * first


@each_scaling
def test_a_saved_model_goes_on_with_all_that_was_set(scaling, tmp_path):
    model = compiled(scaling, weight_decay=0.3, use_ema=True, ema_overwrite_frequency=3)
    step(model)
    model.optimizer.exclude_from_weight_decay([model.weights[0]])
    model.optimizer.clipnorm = 0.5
    model.optimizer.learning_rate = schedules.ExponentialDecay(0.08, 1, 0.5)
    step(model)
    model.save(tmp_path / "model.keras")
    loaded = tf_keras.models.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    np.testing.assert_equal(*([x.numpy() for x in m.optimizer.variables] for m in (loaded, model)))
    loaded.run_eagerly = True
    for _ in range(2):  # a natural step's momentum also follows the last batch's errors
        np.testing.assert_allclose(
            step(loaded), step(model), atol=1e-6 + 2e-3 * (scaling != "adam")
        )


@each_scaling
def test_float64_and_sparse_inputs_take_the_same_steps(scaling):
    x = np.maximum(X, 0)
    cases = [({}, x), ({"dtype": "float64"}, x), ({"is_sparse": True}, tf.sparse.from_dense(x))]
    results = []
    for options, inputs in cases:
        model = compiled(scaling, weight_decay=0.1, **options)
        model.set_weights([Y[:3], Y[3]])
        results.append([step(model, inputs) for _ in range(3)])
    np.testing.assert_allclose(results[1:], results[:1] * 2, atol=1e-4)


def test_what_keras_would_pass_over_is_refused():
    optimizer = compiled("adam", clipnorm=1.0).optimizer
    for name, value, cause in [("clipvalue", 1.0, "one way only"), ("clipnorm", -1, "above 0")]:
        with pytest.raises(ConfigError, match=cause):
            setattr(optimizer, name, value)


@pytest.mark.parametrize(
    "name", [*(f"{x}.keras" for x in store_models.MODELS), "natural_blocks.h5"]
)
def test_a_model_of_format_3_opens_and_goes_on(name, capsys):
    model = tf_keras.models.load_model(STORED / name)
    then = dict(np.load((STORED / name).with_suffix(".npz")))
    np.testing.assert_allclose(model(store_models.X), then.pop("predictions"), atol=1e-6)
    kfac, after = model.optimizer.kfac, then.pop("next")
    assert name.startswith(kfac.scaling) and model.optimizer.iterations == 3
    state = {f"kfac/{key}": x.numpy() for key, x in kfac.state_variables().items()}
    if "blocks" in name:
        assert "estimated anew" in capsys.readouterr().err
        assert (state["kfac/step"], state["kfac/learning_rate_scale"]) == (3, 0.5)
    else:
        np.testing.assert_equal(state, then)
    model.run_eagerly = True
    first = model.train_on_batch(store_models.X, store_models.Y)
    if name == "adam.keras":
        now = np.concatenate([each.ravel() for each in model.get_weights()])
        np.testing.assert_allclose(now, after, atol=1e-6)
    assert model.test_on_batch(store_models.X, store_models.Y) < first


def test_a_checkpoint_with_block_diagonal_factors_restores_all_else(capsys):
    model, then = store_models.make_model(), np.load(STORED / "natural_blocks.npz")
    kfac = Kfac(model, max_factor_width=store_models.WIDTH)
    tf.train.Checkpoint(model=model, kfac=kfac).read(STORED / "natural_blocks").expect_partial()
    np.testing.assert_allclose(model(store_models.X), then["predictions"], atol=1e-6)
    assert "estimated anew" in capsys.readouterr().err
    for name, variable in kfac.state_variables().items():
        if not name.startswith(("block1/input", "decompos")):
            np.testing.assert_array_equal(variable, then[f"kfac/{name}"], err_msg=name)
